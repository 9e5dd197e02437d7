#include "indices.h"

#include <sys/param.h>

/* With no branch on the index, which would be guessed wrong. Of parts that start together, the last owns it. */
static int64_t block_of(const Deal *deal, int64_t index) {
    int64_t part = 0;
    for (int64_t left = deal->parts; left > 1; left -= left / 2)
        part += left / 2 & -(int64_t)(deal->starts[part + left / 2] <= index);
    return part;
}

/* A multiplication stands in for each division, which would take several times as long. */
typedef struct {
    int64_t value;
    uint64_t inverse;
} Divisor;

static Divisor divisor_of(int64_t value) { return (Divisor){value, UINT64_MAX / (uint64_t)value}; }

static inline int64_t quotient(int64_t number, Divisor by) {
    const int64_t guess = (int64_t)((unsigned __int128)(uint64_t)number * by.inverse >> 64); /* at most 1 too low */
    return guess + (number - guess * by.value >= by.value);
}

/* A cyclic deal, whose index 0 lies after some whole `rounds` and a `rest`. */
typedef struct {
    Divisor length, period;
    int64_t offset, rounds, rest;
} Cycles;

static Cycles cycles_of(const Deal *deal) {
    const int64_t period = deal->length * deal->parts;
    return (Cycles){divisor_of(deal->length), divisor_of(period), deal->offset, deal->offset / period,
                    deal->offset % period};
}

static inline int64_t part_in_cycles(const Cycles *self, int64_t index, int64_t *number) {
    const int64_t length = self->length.value, round = quotient(self->offset + index, self->period);
    const int64_t within = self->offset + index - round * self->period.value;
    const int64_t part = length == 1 ? within : quotient(within, self->length);
    const int64_t skipped = self->rest ? MIN(MAX(self->rest - part * length, 0), length) : 0;
    *number = (round - self->rounds - part) * length + within - skipped;
    return part;
}

ptrdiff_t locate(const Deal *given, const int64_t *indices, ptrdiff_t count, int64_t *parts, int64_t *numbers) {
    const Deal deal = *given;
    const Cycles cycles = cycles_of(&deal);
    for (ptrdiff_t k = 0; k < count; k++) {
        const int64_t index = indices[k] + (indices[k] < 0 ? deal.size : 0);
        if (index < 0 || index >= deal.size) return k;
        if (deal.starts)
            numbers[k] = index - deal.starts[parts[k] = block_of(&deal, index)];
        else
            parts[k] = part_in_cycles(&cycles, index, &numbers[k]);
    }
    return count;
}

void group_by_part(const Deal *deal, const int64_t *indices, ptrdiff_t count, int32_t *stops, int32_t *numbers,
                   int32_t *turns) {
    const Cycles cycles = cycles_of(deal);
    int64_t number;
    for (ptrdiff_t k = 0; k < count; k++) stops[part_in_cycles(&cycles, indices[k], &number)]++;
    for (int32_t part = 0, start = 0; part < deal->parts; part++) {
        const int32_t owned = stops[part];
        stops[part] = start, start += owned;
    }
    for (ptrdiff_t k = 0; k < count; k++) {
        const int32_t place = stops[part_in_cycles(&cycles, indices[k], &number)]++;
        numbers[place] = (int32_t)number, turns[place] = (int32_t)k;
    }
}

ptrdiff_t find_runs(const int32_t *rows, ptrdiff_t count, ptrdiff_t shortest, int32_t (*runs)[2]) {
    ptrdiff_t found = 0;
    for (ptrdiff_t first = 0, stop; first + shortest <= count; first = stop) {
        /* From the far end of the shortest run, so that scattered rows are skipped many at a time. */
        for (stop = first + shortest - 1; stop > first && rows[stop] - 1 == rows[stop - 1];) stop--;
        if (stop > first) continue;
        for (stop = first + shortest; stop < count && rows[stop] - 1 == rows[stop - 1];) stop++;
        runs[found][0] = (int32_t)first, runs[found++][1] = (int32_t)(stop - first);
    }
    return found;
}
