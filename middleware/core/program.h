/* A program is a list of moves, `to[i] = from[i]` or `to[i] += from[i]`, between arrays and one message buffer.
 * It is built once, as boxes of offsets. Each run names the memory, and any number of threads may run it at once. */
#pragma once
#include "box.h"

/* It starts as zeros, but for `in_order` and `boxes`, where its owner gives it room for one box per move. */
typedef struct {
    Box *boxes;
    ptrdiff_t count, buffer_bytes, moved_bytes;
    ptrdiff_t whole;  /* that many boxes come last, and are never run in slices */
    int walls;        /* of the others, those that are weighted */
    bool in_order;    /* or else moves of one operation may share a pass, so none may write what another reads */
    bool nontemporal; /* some box needs `nontemporal_fence` */
} Program;

/* A program, and the memory to run it on. */
typedef struct {
    const Program *program;
    Bases bases;
} Job;

/* `move` is a box with only its places and weights, its loops in any order, and the bytes of a cell as its `run`.
 * If it has a `list`, which must outlive the program, that is of its first loop.
 * Gives 0, or EOVERFLOW if there are too many cells. */
int program_add(Program *, Operation, const Box *move);
void program_run(const Program *, Bases);
