/* Exact sums of terms that cancel, whatever their order and range. */
#include "exact_sum.h"
#include "harness.h"

#include <math.h>

enum { COUNT = 3000 };

TEST(exact_sum_keeps_the_smallest_term_among_any_that_cancel) {
    static double cells[2 * COUNT + 1];
    seed_random(1);
    for (int trial = 0; trial < 200; trial++) {
        const ptrdiff_t spread = 1 + random_below(trial % 2 ? 2040 : 90), lowest = -1074 + random_below(2045 - spread);
        for (int k = 0; k < COUNT; k++) {
            const double bits = (double)(random_below(1 << 26) << 27 | random_below(1 << 27));
            cells[2 * COUNT - k] = -(cells[k] = ldexp(k % 3 ? bits : -bits, (int)(lowest + random_below(spread))));
        }
        cells[COUNT] = ldexp(trial % 4 ? 3 : -3, (int)(-1074 + random_below(2000)));
        const ptrdiff_t shape[] = {2 * COUNT + 1}, strides[] = {sizeof *cells};
        ExactSum sum = {0};
        add_reals(&sum, &(Terms){1, shape, {{(char *)cells, strides, CELL_FLOAT64}}, false});
        CHECK(round_sum(&sum) == cells[COUNT]);
    }
}

TEST(exact_sum_of_the_largest_products_of_integers) {
    const uint64_t largest = UINT64_MAX;
    const ptrdiff_t shape[] = {256, 256}, strides[] = {0, 0};
    const Factor factor = {(const char *)&largest, strides, CELL_UINT64};
    ExactSum sum = {0};
    add_integers(&sum, &(Terms){2, shape, {factor, factor}, false});
    /* 2^16 * (2^128 - 2^65 + 1) */
    const int64_t expected[INTEGER_LIMBS] = {1 << 16, 0, 0xfffe0000, 0xffffffff, 0xffff};
    CHECK(memcmp(sum.limbs, expected, sizeof expected) == 0);
}
