#include "indices.h"

#include <sys/param.h>

/* With no branch on the index, which would be guessed wrong. Of parts that start together, the last owns it. */
static int64_t block_of(const Deal *deal, int64_t index) {
    int64_t part = 0;
    for (int64_t left = deal->parts; left > 1; left -= left / 2)
        part += left / 2 & -(int64_t)(deal->starts[part + left / 2] <= index);
    return part;
}

ptrdiff_t locate(const Deal *given, const int64_t *indices, ptrdiff_t count, int64_t *parts, int64_t *numbers) {
    const Deal deal = *given;
    const int64_t period = deal.length * deal.parts, rounds = deal.offset / period, rest = deal.offset % period;
    for (ptrdiff_t k = 0; k < count; k++) {
        const int64_t index = indices[k] + (indices[k] < 0 ? deal.size : 0);
        if (index < 0 || index >= deal.size) return k;
        if (deal.starts) {
            numbers[k] = index - deal.starts[parts[k] = block_of(&deal, index)];
            continue;
        }
        const int64_t shifted = deal.offset + index, run = deal.length == 1 ? shifted : shifted / deal.length;
        const int64_t part = parts[k] = run % deal.parts, skipped = MIN(MAX(rest - part * deal.length, 0), deal.length);
        numbers[k] = (run / deal.parts - rounds - run) * deal.length + shifted - skipped;
    }
    return count;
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
