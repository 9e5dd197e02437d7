/* Single passes over arrays of indices, each of which would take NumPy several. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* How `size` indices are dealt to `parts`. Part k has those from `starts[k]` up to the next part's.
 * With no `starts`, index i belongs to part `(offset + i) / length % parts`. */
typedef struct {
    int64_t size, parts, length, offset;
    const int64_t *starts;
} Deal;

/* Gives each index its part, and its number among that part's. A negative one counts from the end.
 * Stops at an index that is out of range, and gives how many it has done. */
ptrdiff_t locate(const Deal *, const int64_t *indices, ptrdiff_t count, int64_t *parts, int64_t *numbers);

/* For a deal with no `starts`, and indices from 0 up to its size: sorts them stably by part, giving each one's number
 * among that part's, and its turn in `indices`. `stops` has a zero for each part, and gets where that part's end. */
void group_by_part(const Deal *, const int64_t *indices, ptrdiff_t count, int32_t *stops, int32_t *numbers,
                   int32_t *turns);

/* Writes the first turn and the length of each stretch of at least `shortest` consecutive rows, and gives how many
 * there are. `runs` has room for `count / shortest`. */
ptrdiff_t find_runs(const int32_t *rows, ptrdiff_t count, ptrdiff_t shortest, int32_t (*runs)[2]);
