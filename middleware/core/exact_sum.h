/* Sums with no rounding, so that neither the order of the terms nor their split among ranks can show.
 *
 * A sum is an integer in limbs of 32 bits, each held in 64. Sums are joined by adding them word by word. For real
 * numbers the lowest bit is worth 2^-1074, the smallest double; for integers it is worth 1. */
#pragma once
#include "cell_types.h"

#include <stdbool.h>
#include <stddef.h>

enum { SUM_LIMBS = 68, INTEGER_LIMBS = 7, MOST_AXES = 64 };

typedef struct {
    int64_t limbs[SUM_LIMBS];
    int64_t nans, infinities[2]; /* not 0 if there were any: positive, and negative */
} ExactSum;

typedef struct {
    const char *first;
    const ptrdiff_t *strides;
    CellType type; /* not a complex one */
} Factor;

/* The cells of an array, or their products with those of a second. */
typedef struct {
    int axes;
    const ptrdiff_t *shape;
    Factor factors[2]; /* the second's `strides` may be NULL */
    bool negated;      /* only for reals */
} Terms;

/* Factors are converted to doubles, and each product is rounded to one. */
void add_reals(ExactSum *, const Terms *);
void add_integers(ExactSum *, const Terms *);

/* To the nearest double, with ties to even. */
double round_sum(const ExactSum *);
