#include "adaptive_pack.h"
#include "clock.h"
#include "nontemporal.h"

#include <float.h>
#include <stdatomic.h>

enum { FEWEST_BYTES = 1 << 12, MOST_BYTES = 1 << 21 };

/* One for all messages, so that it stays in the cache. A thread that finds it taken uses ordinary stores. */
static _Alignas(64) char scratch[MOST_BYTES];
static atomic_flag scratch_is_taken = ATOMIC_FLAG_INIT;

void adaptive_pack(StoreTrials *self, const Program *program, Bases bases) {
    const ptrdiff_t bytes = program->buffer_bytes;
    if (bytes < FEWEST_BYTES || bytes > MOST_BYTES) return program_run(program, bases);
    const bool on_trial = is_on_trial(self), nontemporal = goes_nontemporal(self);
    if (nontemporal && atomic_flag_test_and_set_explicit(&scratch_is_taken, memory_order_acquire))
        return program_run(program, bases), end_trial_round(self, DBL_MAX);
    const double began = on_trial ? now() : 0;
    /* Non-temporal stores are fast only for whole lines, so the cells are gathered first. */
    program_run(program, (Bases){bases.arrays, nontemporal ? scratch : bases.buffer});
    if (nontemporal) {
        nontemporal_copy(bases.buffer, scratch, bytes);
        atomic_flag_clear_explicit(&scratch_is_taken, memory_order_release);
    }
    if (on_trial) atomic_thread_fence(memory_order_seq_cst); /* the stores count too */
    end_trial_round(self, on_trial ? now() - began : 0);
}
