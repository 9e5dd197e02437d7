#include "interleave.h"
#include "nontemporal.h"

#include <sys/param.h>

enum { FEWEST_BYTES = 1 << 19, LONGEST_RUN = 256, ROUND_BYTES = 1 << 15, SMALLEST_SLICE = 1 << 11 };
enum { WALL_ROUND_BYTES = 1 << 13 }; /* each of a wall's cells takes a cache line */

static ptrdiff_t bytes_of(const Box *box) {
    ptrdiff_t bytes = box->has_twin ? 2 * box->run : box->run;
    for (int level = 0; level < box->depth; level++) bytes *= box->loops[level].length;
    return bytes;
}

bool suits_interleaving(const Program *program) {
    if (program && program->moved_bytes < FEWEST_BYTES) return false;
    ptrdiff_t bytes = 0;
    for (ptrdiff_t k = 0; program && k < program->count; k++)
        if (program->boxes[k].run <= LONGEST_RUN && !program->boxes[k].list.rows) bytes += bytes_of(&program->boxes[k]);
    return bytes >= FEWEST_BYTES;
}

/* The turns of the box's slowest loop that fall into one of `rounds` rounds. */
static void run_slice(const Box *box, Bases bases, ptrdiff_t round, ptrdiff_t rounds) {
    const int level = box->loops[0].length == 1; /* a box with a single loop has a blank one before it */
    const Loop loop = box->loops[level];
    const ptrdiff_t turns = (loop.length + rounds - 1) / rounds, first = round * turns;
    if (first >= loop.length) return;
    Box slice = *box;
    slice.loops[level].length = MIN(turns, loop.length - first);
    slice.to.offset += first * loop.to;
    slice.from.offset += first * loop.from;
    slice.with.offset += first * loop.with;
    run_box(&slice, bases);
}

void run_interleaved(const Job *jobs, ptrdiff_t count) {
    ptrdiff_t bytes = 0, boxes = 0, round_bytes = ROUND_BYTES;
    for (const Job *job = jobs; job < jobs + count; job++) {
        bytes += job->program->moved_bytes;
        boxes += job->program->count - job->program->whole;
        if (job->program->walls) round_bytes = WALL_ROUND_BYTES;
    }
    const ptrdiff_t rounds = 1 + bytes / MAX(round_bytes, boxes * SMALLEST_SLICE);
    for (ptrdiff_t round = 0; round < rounds; round++)
        for (const Job *job = jobs; job < jobs + count; job++)
            for (ptrdiff_t k = 0; k < job->program->count - job->program->whole; k++)
                run_slice(&job->program->boxes[k], job->bases, round, rounds);
    for (const Job *job = jobs; job < jobs + count; job++)
        for (ptrdiff_t k = job->program->count - job->program->whole; k < job->program->count; k++)
            run_box(&job->program->boxes[k], job->bases);
    nontemporal_fence();
}
