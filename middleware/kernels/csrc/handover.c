/* Packs a message for another core, in whichever of two ways has lately been the faster.
 *
 * Cores that share a cache are best served by ordinary stores. Between chiplets or sockets, each such store
 * must first take its line back from the reader, and stores that bypass the cache are up to twice as fast.
 * The scheduler or a hypervisor can move a rank at any time, so the trial is repeated. */
#include "program.h"

#include <stdatomic.h>

enum { FEWEST_BYTES = 1 << 12, MOST_BYTES = 1 << 21, FIRST_TRIAL = 8, ROUNDS_PER_TRIAL = 128, ROUNDS_PER_WAY = 3 };

/* Only whole lines stream well, so cells are gathered here first. */
static struct {
    char *bytes;
    Py_ssize_t size;
    bool taken; /* packing may release the GIL */
} scratch;

static int pack_streaming(PyObject *program, char *slot, Py_ssize_t bytes) {
    if (!scratch.taken && scratch.size < bytes) {
        PyMem_Free(scratch.bytes);
        scratch.bytes = PyMem_Malloc((size_t)bytes);
        scratch.size = scratch.bytes ? bytes : 0;
    }
    if (!scratch.bytes || scratch.taken) return run_program(program, slot, bytes);
    scratch.taken = true;
    const int result = run_program(program, scratch.bytes, bytes);
    stream_bytes(slot, scratch.bytes, bytes);
    scratch.taken = false;
    return result;
}

int hand_over(Handover *self, PyObject *program, char *slot, Py_ssize_t bytes) {
    if (bytes < FEWEST_BYTES || bytes > MOST_BYTES || !boxes_of(program, bytes).first)
        return run_program(program, slot, bytes);
    const int step = (int)((self->rounds++ + ROUNDS_PER_TRIAL - FIRST_TRIAL) % ROUNDS_PER_TRIAL);
    const bool on_trial = step < 2 * ROUNDS_PER_WAY;
    const bool streams = self->streams != (on_trial && step >= ROUNDS_PER_WAY);
    const double began = on_trial ? now() : 0;
    const int result = (streams ? pack_streaming : run_program)(program, slot, bytes);
    if (!on_trial) return result;
    atomic_thread_fence(memory_order_seq_cst); /* the stores count too */
    const double seconds = now() - began;
    if (step % ROUNDS_PER_WAY == 0 || seconds < self->shortest[streams]) self->shortest[streams] = seconds;
    /* The reader pays too for lines that are in no cache, so streaming must win clearly. */
    if (step == 2 * ROUNDS_PER_WAY - 1) self->streams = 1.2 * self->shortest[1] < self->shortest[0];
    return result;
}
