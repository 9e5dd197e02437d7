/* A box is a nest of loops that copies or adds cells. With two loops, and counting in bytes:
 *
 *     for i < loops[0].length, j < loops[1].length:
 *         to[i * loops[0].to + j * loops[1].to] = (or +=) from[i * loops[0].from + j * loops[1].from]
 *
 * where each assignment moves `run` bytes. A box holds no address, so it runs on any memory of the same layout,
 * however that is aligned. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_LOOPS = 24, BUFFER = -1 };

/* To take is to copy, and to drain is to add; both then zero the source. Integers are named by their bits. */
// clang-format off
typedef enum {
    COPY, TAKE, ADD_8, ADD_16, ADD_32, ADD_64, ADD_FLOAT, ADD_DOUBLE, ADD_LONG_DOUBLE, DRAIN_FLOAT, DRAIN_DOUBLE
} Operation;
// clang-format on

/* The memory of one run: the address of each array, and that of the message buffer. */
typedef struct {
    char *const *arrays, *buffer;
} Bases;

typedef struct {
    int base;         /* the number of an array, or BUFFER */
    ptrdiff_t offset; /* negative where an array runs backwards */
} Place;

typedef struct {
    ptrdiff_t length, to, from; /* the number of turns, and the two strides */
} Loop;

typedef struct Box Box;
typedef void Kernel(const Box *, char *to, char *from);

struct Box {
    Kernel *kernel; /* runs the last two loops */
    Place to, from;
    bool has_twin; /* a second box of the same shape and bases, at these distances, is done in the same pass */
    ptrdiff_t twin_to, twin_from;
    ptrdiff_t run; /* contiguous bytes at the innermost level */
    int depth;     /* at least 2 */
    Loop loops[MOST_LOOPS];
};

Kernel *choose_kernel(const Box *, Operation);
void run_loops(const Box *, int first_loop, char *to, char *from);

static inline void run_box(const Box *box, Bases bases) {
    char *to = (box->to.base == BUFFER ? bases.buffer : bases.arrays[box->to.base]) + box->to.offset;
    char *from = (box->from.base == BUFFER ? bases.buffer : bases.arrays[box->from.base]) + box->from.offset;
    box->depth == 2 ? box->kernel(box, to, from) : run_loops(box, 0, to, from);
}
