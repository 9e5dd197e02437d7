/* A program copies or adds boxes of cells between arrays and one message buffer. */
#pragma once
#include "core.h"

enum { MOST_LOOPS = 24, FEWEST_BYTES_WITHOUT_GIL = 1 << 16 };

typedef struct {
    Py_ssize_t length, to, from; /* strides in bytes */
} Stride;

typedef struct Box Box;
typedef void Sweep(const Box *, char *to, const char *from);

struct Box {
    Sweep *sweep; /* runs the last two loops */
    intptr_t to, from; /* addresses, or offsets into the buffer */
    bool to_buffer, from_buffer;
    bool has_twin; /* a second box of the same shape, at these distances, is done in the same pass */
    Py_ssize_t twin_to, twin_from;
    Py_ssize_t run; /* contiguous bytes at the innermost level */
    int depth;      /* at least 2 */
    Stride loops[MOST_LOOPS];
};

typedef enum { COPY, COPY_ROW, ADD_8, ADD_16, ADD_32, ADD_64, ADD_FLOAT, ADD_DOUBLE, ADD_LONG_DOUBLE } Operation;

/* sweeps.c */
Sweep *choose_sweep(const Box *, Operation);
void run_box(const Box *, char *buffer);

/* program.c: `program` is a Program, or any callable that takes the buffer as a memoryview. */
int run_program(PyObject *program, char *buffer, Py_ssize_t size);
