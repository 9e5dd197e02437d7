/* Sorts the rows of a table by the rank that each goes to. Most stay, so only those that leave are listed.
 *
 * A *packet* holds the rows for one rank: all of the first column's, then all of the next one's, and so on. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* Lists each k with `ranks[k] != own`, ascending, and gives how many there are. `leavers` has room for `count`. */
ptrdiff_t find_leavers(const int64_t *ranks, ptrdiff_t count, int64_t own, int64_t *leavers);

/* Copies the listed rows of a column, and gives the end of what it wrote. */
char *copy_listed_rows(char *to, const char *column, ptrdiff_t row_bytes, const int64_t *listed, ptrdiff_t count);

/* The same for those of its `rows` that are not listed. The list ascends. */
char *copy_other_rows(char *to, const char *column, ptrdiff_t row_bytes, ptrdiff_t rows, const int64_t *listed,
                      ptrdiff_t count);
