/* Chooses between ordinary and non-temporal stores for memory that another core will read, by timing both.
 *
 * Cores that share a cache are best served by ordinary stores. Between chiplets or sockets, each such store
 * must first take its line back from the reader, and non-temporal stores are up to twice as fast.
 * The scheduler or a hypervisor can move a rank at any time, so the trial is repeated. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

/* It starts as zeros. */
typedef struct {
    unsigned rounds;
    bool nontemporal;
    double shortest[2]; /* seconds with ordinary stores, and with non-temporal ones */
} StoreTrials;

enum { FIRST_TRIAL = 8, ROUNDS_PER_TRIAL = 128, ROUNDS_PER_WAY = 3 };

static inline unsigned step_of(const StoreTrials *self) {
    return (self->rounds + ROUNDS_PER_TRIAL - FIRST_TRIAL) % ROUNDS_PER_TRIAL;
}

static inline bool is_on_trial(const StoreTrials *self) { return step_of(self) < 2 * ROUNDS_PER_WAY; }

static inline bool goes_nontemporal(const StoreTrials *self) {
    return self->nontemporal != (is_on_trial(self) && step_of(self) >= ROUNDS_PER_WAY);
}

/* `seconds` are those of the round's stores, and count only if it is on trial. */
static inline void end_trial_round(StoreTrials *self, double seconds) {
    const unsigned step = step_of(self);
    double *shortest = &self->shortest[goes_nontemporal(self)];
    if (is_on_trial(self) && (step % ROUNDS_PER_WAY == 0 || seconds < *shortest)) *shortest = seconds;
    /* The reader pays too for lines that are in no cache, so non-temporal stores must win clearly. */
    if (step == 2 * ROUNDS_PER_WAY - 1) self->nontemporal = 1.2 * self->shortest[1] < self->shortest[0];
    self->rounds++;
}

/* Copies in the way of this round. Gives the seconds that it took if the round is on trial, or else 0. */
double copy_for_trial(const StoreTrials *, char *to, const char *from, size_t bytes);
