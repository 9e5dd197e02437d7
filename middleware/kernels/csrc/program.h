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

/* To drain is to add, and to take is to copy; both zero the source. */
typedef enum {
    COPY, COPY_ROW, ADD_8, ADD_16, ADD_32, ADD_64, ADD_FLOAT, ADD_DOUBLE, ADD_LONG_DOUBLE, DRAIN_FLOAT, DRAIN_DOUBLE,
    TAKE
} Operation;

/* sweeps.c */
Sweep *choose_sweep(const Box *, Operation);
void run_box(const Box *, char *buffer);

/* streams.c: a sweep for a copy of `bytes` in all, or NULL. Other cores see its stores after `finish_streaming`. */
Sweep *choose_streaming_sweep(const Box *, Py_ssize_t bytes);
void finish_streaming(void);
void stream_bytes(char *to, const char *from, Py_ssize_t bytes); /* finished when it returns */

/* handover.c: `run_program` into shared memory. A Handover starts as zeros. */
typedef struct {
    uint64_t rounds;
    double shortest[2];
    bool streams;
} Handover;
int hand_over(Handover *, PyObject *program, char *slot, Py_ssize_t bytes);

/* lockstep.c */
typedef struct {
    const Box *first, *end;
} Boxes;
typedef struct {
    Boxes boxes;
    char *buffer;
} Job;
bool suits_lockstep(PyObject *program, Py_ssize_t size);
void run_in_lockstep(const Job *, Py_ssize_t count);

/* program.c: `program` is a Program, or any callable that takes the buffer as a memoryview. */
int run_program(PyObject *program, char *buffer, Py_ssize_t size);
Boxes boxes_of(PyObject *program, Py_ssize_t size); /* none, unless it is a Program whose buffer fits in `size` */
