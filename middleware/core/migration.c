#include "migration.h"

#include <string.h>

enum { MOST_ROWS_PER_DENSE_LEAVER = 8, ROWS_AHEAD = 24 };

ptrdiff_t find_leavers(const int64_t *ranks, ptrdiff_t count, int64_t own, int64_t *leavers) {
    ptrdiff_t found = 0;
    /* With no branch, which would be guessed wrong at each leaver. */
#pragma GCC unroll 4
    for (ptrdiff_t k = 0; k < count; k++) leavers[found] = k, found += ranks[k] != own;
    return found;
}

char *copy_listed_rows(char *to, const char *column, ptrdiff_t row_bytes, const int64_t *listed, ptrdiff_t count) {
#define COPY_EACH(bytes)                                                                           \
    for (ptrdiff_t k = 0; k < count; k++) {                                                        \
        if (k + ROWS_AHEAD < count) __builtin_prefetch(column + listed[k + ROWS_AHEAD] * (bytes)); \
        memcpy(to + k * (bytes), column + listed[k] * (bytes), (size_t)(bytes));                   \
    }
    switch (row_bytes) {
    case 4: COPY_EACH(4); break;
    case 8: COPY_EACH(8); break;
    default: COPY_EACH(row_bytes);
    }
    return to + count * row_bytes;
}

/* Where runs are short, their ends would be guessed wrong. So every row is copied, and the next overwrites a leaver. */
static char *copy_other_words(char *to, const char *column, ptrdiff_t rows, const int64_t *listed, ptrdiff_t count) {
    const char *end = to + (rows - count) * 8;
    ptrdiff_t k = 0;
    for (const int64_t *next = listed; next < listed + count && to < end; k++) {
        const int leaves = *next == k;
        memcpy(to, column + k * 8, 8);
        to += 8 * !leaves, next += leaves;
    }
    return (char *)memcpy(to, column + k * 8, (size_t)(end - to)) + (end - to);
}

char *copy_other_rows(char *to, const char *column, ptrdiff_t row_bytes, ptrdiff_t rows, const int64_t *listed,
                      ptrdiff_t count) {
    if (row_bytes == 8 && count > rows / MOST_ROWS_PER_DENSE_LEAVER)
        return copy_other_words(to, column, rows, listed, count);
    for (ptrdiff_t k = 0, first = 0; k <= count; k++) {
        const ptrdiff_t stop = k < count ? listed[k] : rows, bytes = (stop - first) * row_bytes;
        if (bytes) memcpy(to, column + first * row_bytes, (size_t)bytes);
        to += bytes, first = stop + 1;
    }
    return to;
}
