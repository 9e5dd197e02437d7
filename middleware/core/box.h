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

/* To take is to copy, and to drain is to add; both then zero the source. Integers are named by their bits.
 * A fill copies one cell of that many bytes all along a run; `program_add` chooses it for a copy. To weigh is as in
 * `weighted.h`. */
// clang-format off
#define OPERATIONS(X) \
    X(COPY) X(TAKE) X(ADD_8) X(ADD_16) X(ADD_32) X(ADD_64) X(ADD_FLOAT) X(ADD_DOUBLE) X(ADD_LONG_DOUBLE) \
    X(DRAIN_FLOAT) X(DRAIN_DOUBLE) X(FILL_4) X(FILL_8) \
    X(ADD_HALF) X(ADD_BFLOAT) X(WEIGH_HALF) X(WEIGH_BFLOAT) \
    X(WEIGH_8) X(WEIGH_16) X(WEIGH_32) X(WEIGH_64) X(WEIGH_FLOAT) X(WEIGH_DOUBLE) X(WEIGH_LONG_DOUBLE)
// clang-format on
#define ENUMERATOR(name) name,
typedef enum { OPERATIONS(ENUMERATOR) } Operation;

/* The memory of one run: the address of each array, and that of the message buffer. */
typedef struct {
    char *const *arrays, *buffer;
} Bases;

typedef struct {
    int base;         /* the number of an array, or BUFFER */
    ptrdiff_t offset; /* negative where an array runs backwards */
} Place;

typedef struct {
    ptrdiff_t length, to, from, with; /* the number of turns, and the strides */
} Loop;

/* Turn k of a loop is `rows[k]` strides along on one side of a move, and k strides along on the other. */
typedef struct {
    const int32_t *rows;      /* or NULL, if no loop is listed */
    const int32_t (*runs)[2]; /* the first turn and the length of each long stretch of consecutive rows, ascending */
    ptrdiff_t run_count;
    bool is_of_target;
} RowList;

typedef struct Box Box;
typedef void Kernel(const Box *, char *to, char *from);
typedef void WeightedKernel(const Box *, char *to, const char *from, const char *with);

struct Box {
    Kernel *kernel;           /* runs the last two loops */
    WeightedKernel *weighted; /* or else this does, which alone uses `with` and the weights */
    Place to, from, with;
    int from_weight, with_weight;
    bool has_twin; /* a second box of the same shape and bases, at these distances, is done in the same pass */
    ptrdiff_t twin_to, twin_from;
    ptrdiff_t run; /* contiguous bytes at the innermost level */
    int depth;     /* at least 2 */
    Loop loops[MOST_LOOPS];
    RowList list; /* of the last loop */
};

Kernel *choose_kernel(const Box *, Operation);
void copy_bytes(char *to, const char *from, size_t bytes); /* `memcpy`, for memory that another core holds */
void run_loops(const Box *, int first_loop, char *to, char *from);
void run_weighted(const Box *, int first_loop, char *to, const char *from, const char *with);

static inline char *address_of(Place place, Bases bases) {
    return (place.base == BUFFER ? bases.buffer : bases.arrays[place.base]) + place.offset;
}

static inline void run_box(const Box *box, Bases bases) {
    char *to = address_of(box->to, bases), *from = address_of(box->from, bases);
    if (box->weighted) return run_weighted(box, 0, to, from, address_of(box->with, bases));
    box->depth == 2 ? box->kernel(box, to, from) : run_loops(box, 0, to, from);
}
