/* A small runner for the core's tests. Each test has a process of its own, in which threads stand for ranks. */
#pragma once
#include "segment.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#define TEST(name)                                                                       \
    static void name(void);                                                              \
    __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); } \
    static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define WAIT_UNTIL(condition) \
    while (!(condition)) sched_yield()

void add_test(const char *name, void (*test)(void));
_Noreturn void fail(const char *file, int line, const char *condition);

/* Calls `body` once for each rank, all at the same time. */
void on_ranks(int size, void (*body)(int rank, void *shared), void *shared);

/* Each thread has its own generator. A failure prints its seed. */
void seed_random(uint64_t seed);
ptrdiff_t random_below(ptrdiff_t limit);

/* Bytes that depend on `key` and on their place. */
void fill_pattern(char *bytes, size_t size, uint64_t key);
bool has_pattern(const char *bytes, size_t size, uint64_t key);

/* Maps a new sparse file. ThreadSanitizer tells memory by its address, so all ranks must use this one mapping. */
int map_new_file(Segment *, size_t size);
size_t bytes_with_pages(const Segment *);
