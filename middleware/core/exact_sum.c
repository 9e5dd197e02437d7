/* Adding each term to the limbs would take several nanoseconds. So a block of terms is first cut, without error, into
 * slices of bits that plain doubles can add up exactly, and only those few sums reach the limbs. */
#include "exact_sum.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum {
    BLOCK_BITS = 10,
    BLOCK = 1 << BLOCK_BITS,
    SLICE_BITS = 51 - BLOCK_BITS,
    MOST_PASSES = 3,
    BLOCKS_PER_CARRY = 1 << 16
};
enum { LANES = 4, NOT_FINITE = 2047 };
static const uint64_t LOW = 0xffffffff;

typedef double Reals __attribute__((vector_size(8 * LANES), may_alias));
typedef uint64_t Bits __attribute__((vector_size(8 * LANES)));
typedef unsigned __int128 Wide;

/* Leaves all but the last of `count` limbs between 0 and 2^32. */
static void carry(int64_t *limbs, int count) {
    for (int k = 0; k + 1 < count; k++) {
        limbs[k + 1] += limbs[k] >> 32;
        limbs[k] &= (int64_t)LOW;
    }
}

static void add_wide(int64_t *limbs, Wide magnitude, bool negative) {
    for (; magnitude; magnitude >>= 32, limbs++) *limbs += (negative ? -1 : 1) * (int64_t)(magnitude & LOW);
}

static void add_real(ExactSum *sum, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    const unsigned exponent = bits >> 52 & NOT_FINITE, place = exponent ? exponent - 1 : 0;
    const uint64_t fraction = bits & ((1ull << 52) - 1);
    if (exponent == NOT_FINITE)
        *(fraction ? &sum->nans : &sum->infinities[bits >> 63]) = 1;
    else
        add_wide(sum->limbs + place / 32, (Wide)(fraction | (uint64_t)(exponent != 0) << 52) << place % 32, bits >> 63);
}

INLINE int largest_exponent(const double *block, ptrdiff_t count) {
    int32_t largest = 0;
    for (ptrdiff_t k = 0; k < count; k++) {
        uint64_t bits;
        memcpy(&bits, block + k, sizeof bits);
        const int32_t exponent = (int32_t)(bits >> 52 & NOT_FINITE);
        largest = exponent > largest ? exponent : largest;
    }
    return largest;
}

/* Adding and subtracting it rounds a term to a multiple of its last bit. */
static double cutter(int exponent) {
    const uint64_t bits = (uint64_t)exponent << 52 | 1ull << 51;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Takes the two top slices off every term, and says whether any bit is left. */
INLINE bool add_slices(ExactSum *sum, double *block, ptrdiff_t count, int exponent) {
    const double cutters[] = {cutter(exponent), cutter(exponent - SLICE_BITS)};
    Reals totals[2][2] = {0};
    Bits left = {0};
    for (Reals *terms = (Reals *)block; terms < (Reals *)(block + count); terms += 2)
        for (int half = 0; half < 2; half++) {
            Reals rest = terms[half];
            for (int k = 0; k < 2; k++) {
                const Reals slice = (rest + cutters[k]) - cutters[k];
                totals[k][half] += slice;
                rest -= slice;
            }
            left |= (Bits)(terms[half] = rest);
        }
    for (int k = 0; k < 2; k++) {
        const Reals total = totals[k][0] + totals[k][1];
        add_real(sum, total[0] + total[1] + total[2] + total[3]);
    }
    return (left[0] | left[1] | left[2] | left[3]) << 1;
}

INLINE void add_block(ExactSum *sum, double *block, ptrdiff_t count) {
    while (count % (2 * LANES)) block[count++] = 0;
    for (int pass = 0; pass < MOST_PASSES; pass++) {
        const int largest = largest_exponent(block, count);
        /* The lower cutter must be a normal number. The smallest takes all bits that there can be. */
        const int exponent = largest + BLOCK_BITS + 2 > SLICE_BITS ? largest + BLOCK_BITS + 2 : SLICE_BITS + 1;
        if (exponent >= NOT_FINITE) break;
        if (!add_slices(sum, block, count, exponent)) return;
    }
    for (ptrdiff_t k = 0; k < count; k++) add_real(sum, block[k]);
}

#define EACH_CELL(type, stride, statement)                          \
    for (ptrdiff_t k = 0; k < count; k++) {                         \
        type cell;                                                  \
        memcpy(&cell, from + k * (ptrdiff_t)(stride), sizeof cell); \
        statement;                                                  \
    }
#define LOAD_REALS(name, type)                                                                          \
    case CELL_##name:                                                                                   \
        if (stride == sizeof(type))                                                                     \
            EACH_CELL(type, sizeof(type), into[k] = multiplies ? into[k] * (double)cell : (double)cell) \
        else                                                                                            \
            EACH_CELL(type, stride, into[k] = multiplies ? into[k] * (double)cell : (double)cell)       \
        break;

INLINE void load_reals(double *restrict into, const char *from, ptrdiff_t stride, ptrdiff_t count, CellType type,
                       bool multiplies) {
    switch (type == CELL_BOOL ? CELL_UINT8 : type) {
        INTEGER_TYPES(LOAD_REALS)
        REAL_TYPES(LOAD_REALS)
    default: break;
    }
}

/* The rows of some terms. They run along the axis of the smallest stride, joined with those that continue it. */
typedef struct {
    int axes, factors;
    struct Axis {
        ptrdiff_t length, strides[2], index;
    } axis[MOST_AXES + 1];
    const char *row[2];
} Rows;

static int by_stride(const void *one, const void *other) {
    const long a = labs(((const struct Axis *)one)->strides[0]), b = labs(((const struct Axis *)other)->strides[0]);
    return (a > b) - (a < b);
}

/* False if there are no cells. */
static bool first_row(Rows *rows, const Terms *terms) {
    const Factor *a = &terms->factors[0], *b = terms->factors[1].strides ? &terms->factors[1] : a;
    int count = 0;
    for (int k = 0; k < terms->axes; k++) {
        if (!terms->shape[k]) return false;
        if (terms->shape[k] > 1)
            rows->axis[count++] = (struct Axis){terms->shape[k], {a->strides[k], b->strides[k]}, 0};
    }
    if (!count) rows->axis[count++] = (struct Axis){.length = 1};
    qsort(rows->axis, (size_t)count, sizeof *rows->axis, by_stride);
    rows->axes = 1;
    for (struct Axis *next = rows->axis + 1; next < rows->axis + count; next++) {
        struct Axis *last = &rows->axis[rows->axes - 1];
        if (next->strides[0] == last->length * last->strides[0] && next->strides[1] == last->length * last->strides[1])
            last->length *= next->length;
        else
            rows->axis[rows->axes++] = *next;
    }
    rows->factors = 1 + (a != b);
    rows->row[0] = a->first;
    rows->row[1] = b->first;
    return true;
}

INLINE bool next_row(Rows *rows) {
    for (struct Axis *axis = rows->axis + 1; axis < rows->axis + rows->axes; axis++) {
        const ptrdiff_t step = axis->index + 1 < axis->length ? 1 : -axis->index;
        axis->index += step;
        for (int k = 0; k < 2; k++) rows->row[k] += step * axis->strides[k];
        if (step == 1) return true;
    }
    return false;
}

INLINE void add_rows(ExactSum *sum, const Terms *terms, Rows *rows) {
    _Alignas(64) double block[BLOCK];
    const struct Axis along = rows->axis[0];
    ptrdiff_t filled = 0, blocks = 0;
    do
        for (ptrdiff_t done = 0, count; done < along.length; done += count) {
            count = along.length - done < BLOCK - filled ? along.length - done : BLOCK - filled;
            load_reals(block + filled, rows->row[0] + done * along.strides[0], along.strides[0], count,
                       terms->factors[0].type, false);
            if (rows->factors > 1)
                load_reals(block + filled, rows->row[1] + done * along.strides[1], along.strides[1], count,
                           terms->factors[1].type, true);
            if ((filled += count) < BLOCK) continue;
            add_block(sum, block, filled);
            filled = 0;
            if (++blocks % BLOCKS_PER_CARRY == 0) carry(sum->limbs, SUM_LIMBS);
        }
    while (next_row(rows));
    add_block(sum, block, filled);
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) static void add_rows_wide(ExactSum *sum, const Terms *terms, Rows *rows) {
    add_rows(sum, terms, rows);
}
#endif

static void negate(ExactSum *sum) {
    const int64_t positive = sum->infinities[0];
    for (int k = 0; k < SUM_LIMBS; k++) sum->limbs[k] = -sum->limbs[k];
    sum->infinities[0] = sum->infinities[1];
    sum->infinities[1] = positive;
}

void add_reals(ExactSum *sum, const Terms *terms) {
    Rows rows;
    if (!first_row(&rows, terms)) return;
    if (terms->negated) negate(sum);
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2"))
        add_rows_wide(sum, terms, &rows);
    else
#endif
        add_rows(sum, terms, &rows);
    if (terms->negated) negate(sum);
    carry(sum->limbs, SUM_LIMBS);
}

#define LOAD_INTEGERS(name, type) \
    case CELL_##name: EACH_CELL(type, stride, into[k] = cell) break;
#define SUM_INTEGERS(name, type) \
    case CELL_##name: EACH_CELL(type, stride, total += cell) break;

static void load_integers(__int128 *into, const char *from, ptrdiff_t stride, ptrdiff_t count, CellType type) {
    switch (type == CELL_BOOL ? CELL_UINT8 : type) {
        INTEGER_TYPES(LOAD_INTEGERS)
    default: break;
    }
}

static __int128 sum_integers(const char *from, ptrdiff_t stride, ptrdiff_t count, CellType type) {
    __int128 total = 0;
    switch (type == CELL_BOOL ? CELL_UINT8 : type) {
        INTEGER_TYPES(SUM_INTEGERS)
    default: break;
    }
    return total;
}

static Wide magnitude_of(__int128 value) { return (Wide)(value < 0 ? -value : value); }

void add_integers(ExactSum *sum, const Terms *terms) {
    enum { AT_ONCE = 128 };
    Rows rows;
    if (!first_row(&rows, terms)) return;
    const struct Axis along = rows.axis[0];
    __int128 total = 0, factors[2][AT_ONCE];
    do {
        if (rows.factors == 1)
            total += sum_integers(rows.row[0], along.strides[0], along.length, terms->factors[0].type);
        for (ptrdiff_t done = 0; rows.factors > 1 && done < along.length; done += AT_ONCE) {
            const ptrdiff_t count = along.length - done < AT_ONCE ? along.length - done : AT_ONCE;
            for (int k = 0; k < 2; k++)
                load_integers(factors[k], rows.row[k] + done * along.strides[k], along.strides[k], count,
                              terms->factors[k].type);
            for (ptrdiff_t k = 0; k < count; k++) {
                const __int128 a = factors[0][k], b = factors[1][k];
                add_wide(sum->limbs, magnitude_of(a) * magnitude_of(b), (a < 0) != (b < 0));
            }
            carry(sum->limbs, INTEGER_LIMBS);
        }
    } while (next_row(&rows));
    add_wide(sum->limbs, magnitude_of(total), total < 0);
    carry(sum->limbs, INTEGER_LIMBS);
}

double round_sum(const ExactSum *given) {
    if (given->nans || (given->infinities[0] && given->infinities[1])) return NAN;
    if (given->infinities[0] || given->infinities[1]) return given->infinities[0] ? INFINITY : -INFINITY;
    ExactSum sum = *given;
    carry(sum.limbs, SUM_LIMBS);
    const bool negative = sum.limbs[SUM_LIMBS - 1] < 0;
    if (negative) negate(&sum), carry(sum.limbs, SUM_LIMBS);
    int lowest = SUM_LIMBS;
    Wide top = 0;
    while (lowest && !(top >> 64)) top = (top << 32) + (uint64_t)sum.limbs[--lowest];
    /* Any bit further down breaks a tie. The conversion then rounds once; a subnormal result needs no rounding. */
    for (int k = 0; k < lowest; k++) top |= sum.limbs[k] != 0;
    return ldexp(negative ? -(double)top : (double)top, 32 * lowest - 1074);
}
