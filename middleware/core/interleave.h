/* Runs several programs together: the first slice of each, then the second of each, and so on. Where they pick
 * alternate cells of one large source, as in going from block to cyclic, it then comes from memory only once. */
#pragma once
#include "program.h"

/* Whether a program, which may be NULL, moves enough cells in short runs to gain by it. */
bool suits_interleaving(const Program *);
void run_interleaved(const Job *, ptrdiff_t count);
