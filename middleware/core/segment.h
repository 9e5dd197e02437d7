/* Memory that several processes of one host map. The mailboxes, coarrays and lanes all get theirs here.
 *
 * A segment is a file in /dev/shm, or a System V segment where two ranks must share memory without
 * meeting first. All segments of a process draw on one budget. A forked child gets private copies of them,
 * so nothing that it writes or frees reaches its parent.
 *
 * Functions that return an int give 0 or an `errno`. Threads may call them at the same time. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Segment {
    char *base; /* NULL while nothing is mapped */
    size_t size;
    _Atomic size_t reserved; /* bytes of it that `segment_reserve` has put pages behind */
    int file;                /* or -1 */
    int number;              /* of a System V segment, or -1 */
    struct Segment *previous, *next;
} Segment;

/* Call it once, before the first segment. */
int segments_guard_forks(void);

/* The bytes that this process may still map: a quarter of its address space in all. */
size_t segments_addresses_left(void);

/* The bytes that `segment_reserve` has given out, and the most that it may. */
size_t segments_reserved(void);
void segments_limit_reserved(size_t bytes);

/* Each fails with ENOMEM past the budget. */
int segment_map_file(Segment *, int file, size_t size);
int segment_create(Segment *, size_t size);
int segment_attach(Segment *, int number, size_t size);
void segment_close(Segment *);

/* Reserve the pages of a file before use: touching one that /dev/shm cannot supply would be a SIGBUS. */
int segment_reserve(Segment *, int64_t offset, size_t size);
int segment_give_back(Segment *, int64_t offset, size_t size);

/* Asks for lines that another core has read, ahead of writing them: stores would wait for them one by one. */
static inline void recall_lines(const char *first, size_t bytes) {
    for (const char *line = first; line < first + bytes; line += 64)
#ifdef __x86_64__
        __asm__("prefetchw %0" : : "m"(*line));
#else
        __builtin_prefetch(line, 1);
#endif
}
