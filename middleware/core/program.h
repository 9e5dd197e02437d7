/* A program is a list of moves, `to[i] = from[i]` or `to[i] += from[i]`, between arrays and one message buffer.
 * It is built once, as boxes of offsets. Each run names the memory, and any number of threads may run it at once. */
#pragma once
#include "box.h"

/* One end of a move: the cell (i, j, ...) lies `i * stride[0] + j * stride[1] + ...` bytes after `first`. */
typedef struct {
    Place first;
    ptrdiff_t itemsize, depth, length[MOST_LOOPS], stride[MOST_LOOPS];
} End;

/* It starts as zeros, but for `boxes`, where its owner gives it room for one box per move. */
typedef struct {
    Box *boxes;
    ptrdiff_t count, buffer_bytes, moved_bytes;
    bool nontemporal; /* some box needs `nontemporal_fence` */
} Program;

/* A program, and the memory to run it on. */
typedef struct {
    const Program *program;
    Bases bases;
} Job;

/* One end may be NULL, for the next cells of the buffer. No move's target may be a move's source.
 * Gives 0, EINVAL if the ends differ in shape or item size, or EOVERFLOW if there are too many cells. */
int program_add(Program *, Operation, const End *to, const End *from);
void program_run(const Program *, Bases);
