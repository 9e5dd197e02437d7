/* Packs a message for another core, with whichever kind of store has been faster for it. */
#pragma once
#include "program.h"
#include "store_trials.h"

/* As `program_run`, for a program that fills the buffer. */
void adaptive_pack(StoreTrials *, const Program *, Bases);
