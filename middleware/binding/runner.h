/* The Python type `Runner`: one communication, on buffers whose addresses come with each run.
 *
 * The buffers are its inputs, then its outputs. The first few outputs start as copies of the first inputs, unless they
 * are those inputs, and the others as zeros. A call is numbered as it runs, and its derivatives sign their messages
 * with that number, so that an adjoint can never meet that of another call. */
#pragma once
#include "messenger.h"
#include "work.h"

enum { COUNTS = 1 << 12, CALL_NUMBERS = COUNTS * COUNTS }; /* so that a float holds one */

typedef struct {
    PyObject_HEAD
    Py_ssize_t inputs, outputs, in_place;
    Py_ssize_t *output_bytes;
    int is_derivative;

    /* What it has learnt, so that later runs take no Python. */
    Work *work;          /* with no arrays in the slots that `buffers` names; or NULL */
    Py_ssize_t *buffers; /* for each slot of the work, its buffer or -1 */
    uint32_t *count;     /* of the calls on these arrays */
    uint64_t signature;  /* without a call's number */
    PyObject *reduction; /* or else: the tuple (combine, turns, operation, arguments, scratch ndarray, op) */
    char *scratch;
    Messenger *messenger; /* or else this */
    long scope;
    unsigned long only_thread; /* that may call MPI, or 0 for any */
} Runner;

/* Takes the `number` of a derivative's call, and gives that of any other. */
int runner_run(Runner *, char *const *buffers, uint32_t *number);
