/* Packs a message for another core, with ordinary or non-temporal stores, whichever has lately been the faster.
 *
 * Cores that share a cache are best served by ordinary stores. Between chiplets or sockets, each such store
 * must first take its line back from the reader, and non-temporal stores are up to twice as fast.
 * The scheduler or a hypervisor can move a rank at any time, so the trial is repeated. */
#pragma once
#include "program.h"

/* What the trials of one message have found. It starts as zeros. */
typedef struct {
    uint64_t rounds;
    double shortest[2]; /* seconds with ordinary stores, and with non-temporal ones */
    bool nontemporal;
} PackTrials;

/* As `program_run`, for a program that fills the buffer. */
void adaptive_pack(PackTrials *, const Program *, Bases);
