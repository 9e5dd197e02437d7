/* Runs several programs a slice at a time. Where they pick alternate cells of one large source, as in going
 * from block to cyclic, the source then comes from memory once and not once per peer. */
#include "program.h"

enum { FEWEST_BYTES = 1 << 19, LONGEST_RUN = 256, ROUND_BYTES = 1 << 15, SMALLEST_SLICE = 1 << 11 };

static Py_ssize_t bytes_of(const Box *box) {
    Py_ssize_t bytes = box->has_twin ? 2 * box->run : box->run;
    for (int level = 0; level < box->depth; level++) bytes *= box->loops[level].length;
    return bytes;
}

bool suits_lockstep(PyObject *program, Py_ssize_t size) {
    const Boxes boxes = boxes_of(program, size);
    Py_ssize_t bytes = 0;
    for (const Box *box = boxes.first; box < boxes.end; box++)
        if (box->run <= LONGEST_RUN) bytes += bytes_of(box);
    return bytes >= FEWEST_BYTES;
}

/* The turns of the box's slowest loop that fall into one of `rounds` rounds. */
static void run_slice(const Box *box, char *buffer, Py_ssize_t round, Py_ssize_t rounds) {
    const int level = box->loops[0].length == 1; /* a box with a single loop has a blank one before it */
    const Stride loop = box->loops[level];
    const Py_ssize_t turns = (loop.length + rounds - 1) / rounds, first = round * turns;
    if (first >= loop.length) return;
    Box slice = *box;
    slice.loops[level].length = Py_MIN(turns, loop.length - first);
    slice.to += first * loop.to;
    slice.from += first * loop.from;
    run_box(&slice, buffer);
}

void run_in_lockstep(const Job *jobs, Py_ssize_t count) {
    Py_ssize_t bytes = 0, boxes = 0;
    for (const Job *job = jobs; job < jobs + count; job++)
        for (const Box *box = job->boxes.first; box < job->boxes.end; box++, boxes++) bytes += bytes_of(box);
    const Py_ssize_t rounds = 1 + bytes / Py_MAX(ROUND_BYTES, boxes * SMALLEST_SLICE);
    PyThreadState *thread = PyEval_SaveThread();
    for (Py_ssize_t round = 0; round < rounds; round++)
        for (const Job *job = jobs; job < jobs + count; job++)
            for (const Box *box = job->boxes.first; box < job->boxes.end; box++) run_slice(box, job->buffer, round, rounds);
    finish_streaming();
    PyEval_RestoreThread(thread);
}
