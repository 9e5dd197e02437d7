/* The Python types `Program`, which holds offsets, and `Work`, which holds the arrays to run one on. */
#pragma once
#include "../core/exchange.h"
#include "binding.h"

typedef struct {
    PyObject_HEAD
    Round round;
    PyObject *arrays;   /* a tuple, with None for each that is not in host memory */
    Py_buffer *views;   /* pin them */
    Py_ssize_t pinned;
    PyObject *exchange; /* that ran it last, and is tried first; or NULL */
} Work;

extern PyTypeObject *WorkType;

/* For a Program object, None, or any other function of a buffer and a work. The task borrows `program`. */
Task task_of(PyObject *program);

/* exchange.c: makes `work` that of the next round, unless the request is in use. */
bool claim_exchange(PyObject *exchange, Work *);
