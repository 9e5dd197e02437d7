/* Usage: PROGRAM [WORD], to run the tests whose names hold that word. */
#define _GNU_SOURCE
#include "harness.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_TESTS = 128, MOST_RANKS = 8, SECONDS_TO_HANG = 120 };

static struct {
    const char *name;
    void (*run)(void);
} tests[MOST_TESTS];
static int test_count;
static _Thread_local uint64_t last_seed, state;

void add_test(const char *name, void (*test)(void)) {
    CHECK(test_count < MOST_TESTS);
    tests[test_count].name = name;
    tests[test_count++].run = test;
}

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: %s is false (seed %llu)\n", file, line, condition, (unsigned long long)last_seed);
    _exit(1);
}

typedef struct {
    pthread_t thread;
    void (*body)(int, void *);
    int rank;
    void *shared;
} Rank;

static void *run_rank(void *argument) {
    const Rank *self = argument;
    seed_random((uint64_t)self->rank);
    self->body(self->rank, self->shared);
    return NULL;
}

void on_ranks(int size, void (*body)(int, void *), void *shared) {
    Rank ranks[MOST_RANKS];
    CHECK(size <= MOST_RANKS);
    for (int k = 0; k < size; k++) {
        ranks[k] = (Rank){.body = body, .rank = k, .shared = shared};
        CHECK(pthread_create(&ranks[k].thread, NULL, run_rank, &ranks[k]) == 0);
    }
    for (int k = 0; k < size; k++) CHECK(pthread_join(ranks[k].thread, NULL) == 0);
}

static uint64_t scramble(uint64_t bits) {
    for (int k = 0; k < 2; k++) bits = (bits ^ bits >> 29) * 0x9E3779B97F4A7C15 + 1;
    return bits ^ bits >> 32;
}

void seed_random(uint64_t seed) { state = scramble(last_seed = seed); }
ptrdiff_t random_below(ptrdiff_t limit) { return (ptrdiff_t)(scramble(++state) % (uint64_t)limit); }

void fill_pattern(char *bytes, size_t size, uint64_t key) {
    const uint64_t first = scramble(key);
    for (size_t at = 0; at < size; at += 8) {
        const uint64_t word = (first + at) * 0x9E3779B97F4A7C15;
        size - at < 8 ? memcpy(bytes + at, &word, size - at) : memcpy(bytes + at, &word, 8);
    }
}

bool has_pattern(const char *bytes, size_t size, uint64_t key) {
    char *expected = malloc(size + 1);
    fill_pattern(expected, size, key);
    const bool same = memcmp(bytes, expected, size) == 0;
    free(expected);
    return same;
}

int map_new_file(Segment *segment, size_t size) {
    const int file = memfd_create("test", 0);
    CHECK(file >= 0 && ftruncate(file, (off_t)size) == 0);
    const int error = segment_map_file(segment, file, size);
    close(file);
    return error;
}

size_t bytes_with_pages(const Segment *segment) {
    struct stat found;
    CHECK(fstat(segment->file, &found) == 0);
    return (size_t)found.st_blocks * 512;
}

int main(int count, char **arguments) {
    int passed = 0, failed = 0, status;
    setbuf(stdout, NULL);
    CHECK(segments_guard_forks() == 0);
    for (int k = 0; k < test_count; k++) {
        if (count > 1 && !strstr(tests[k].name, arguments[1])) continue;
        const pid_t child = fork();
        if (child == 0) {
            alarm(SECONDS_TO_HANG);
            tests[k].run();
            return 0;
        }
        CHECK(child > 0 && waitpid(child, &status, 0) == child);
        printf("%s %s\n", status ? "FAILED" : "ok", tests[k].name);
        status ? failed++ : passed++;
    }
    return failed || !passed;
}
