/* The Python types `Program`, which holds offsets, and `Work`, which holds the arrays to run one on. */
#pragma once
#include "../core/exchange.h"
#include "binding.h"

typedef struct Work {
    PyObject_HEAD
    Round round;
    PyObject *arrays; /* a tuple, with None for each that is not in host memory */
    Py_buffer *views; /* pin them */
    Py_ssize_t pinned, first_written, stop_written;
    PyObject *exchange;   /* that ran it last, and is tried first; or NULL */
    PyObject *borrowed;   /* an exchange for its first round only; or NULL */
    struct Work *pattern; /* if this is a copy of that with another array; they share their attributes and exchange */
    bool lacks_array;     /* so it only serves as a pattern */
} Work;

extern PyTypeObject *WorkType;

/* For a Program object, None, or any other function of a buffer and a work. The task borrows `program`. */
Task task_of(PyObject *program);

/* A copy of `pattern` with an array of the same shape, strides and dtype in one slot; or None if that overlaps another.
 */
PyObject *work_on(Work *pattern, int slot, PyObject *array);

/* The blocking call, and the one with an async id. */
PyObject *run_work(Work *);
PyObject *start_work(Work *, PyObject *async_id);

/* exchange.c: makes `work` that of the next round, unless the request is in use. */
bool claim_exchange(PyObject *exchange, Work *);
