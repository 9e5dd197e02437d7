/* The kernels. Short runs get code of their own, since a call to memcpy would cost more than they do. */
#include "box.h"

#include <string.h>

enum { SHORTEST_ROW = 64, LONGEST_ROW = 1 << 18, COPY_ROW = -1 /* COPY by `copy_row` */ };

#define INLINE static inline __attribute__((always_inline))

/* A message packs cells of any types side by side, so they may be unaligned. */
#define ADD_RUN(type)                                                                        \
    for (ptrdiff_t at = 0; at < bytes; at += (ptrdiff_t)sizeof(type)) {                      \
        typedef type __attribute__((aligned(1), may_alias)) Cell;                            \
        *(Cell *)(to + at) += *(const Cell *)(from + at);                                    \
        if (operation == DRAIN_FLOAT || operation == DRAIN_DOUBLE) *(Cell *)(from + at) = 0; \
    }                                                                                        \
    break

#define FILL_RUN(type)                                                                                     \
    for (ptrdiff_t at = 0; at < bytes; at += (ptrdiff_t)sizeof(type)) memcpy(to + at, from, sizeof(type)); \
    break

/* For rows of a face: aligned stores, no call, and none of memcpy's `rep movsb`, which is slow on lines
 * that another core holds. The first and last vectors overlap the rest. */
INLINE void copy_row(char *restrict to, const char *restrict from, ptrdiff_t bytes) {
    typedef char __attribute__((vector_size(32), aligned(1), may_alias)) Vector;
#define MOVE(at) *(Vector *)(to + (at)) = *(const Vector *)(from + (at))
    MOVE(0);
    for (ptrdiff_t at = 32 - ((intptr_t)to & 31); at + 64 <= bytes; at += 64) {
        MOVE(at);
        MOVE(at + 32);
        __asm__(""); /* or the compiler turns the loop back into memcpy */
    }
    MOVE(bytes - 64);
    MOVE(bytes - 32);
}

INLINE void apply(int operation, char *restrict to, char *restrict from, ptrdiff_t bytes) {
    switch (operation) {
    case COPY_ROW: copy_row(to, from, bytes); break;
    case COPY: memcpy(to, from, (size_t)bytes); break;
    case TAKE: memcpy(to, from, (size_t)bytes), memset(from, 0, (size_t)bytes); break;
    case FILL_4: FILL_RUN(uint32_t);
    case FILL_8: FILL_RUN(uint64_t);
    case ADD_8: ADD_RUN(uint8_t);
    case ADD_16: ADD_RUN(uint16_t);
    case ADD_32: ADD_RUN(uint32_t);
    case ADD_64: ADD_RUN(uint64_t);
    case ADD_FLOAT: ADD_RUN(float);
    case ADD_DOUBLE: ADD_RUN(double);
    case ADD_LONG_DOUBLE: ADD_RUN(long double);
    case DRAIN_FLOAT: ADD_RUN(float);
    case DRAIN_DOUBLE: ADD_RUN(double);
    }
}

INLINE void last_two_loops(const Box *box, char *to, char *from, int operation, ptrdiff_t run, bool twin) {
    const Loop outer = box->loops[box->depth - 2], inner = box->loops[box->depth - 1];
    const ptrdiff_t twin_to = box->twin_to, twin_from = box->twin_from;
    for (ptrdiff_t i = 0; i < outer.length; i++) {
        char *target = to + i * outer.to, *source = from + i * outer.from;
        /* With one short run a turn, the branch would set the pace. */
#pragma GCC unroll 2
        for (ptrdiff_t j = 0; j < inner.length; j++, target += inner.to, source += inner.from) {
            apply(operation, target, source, run);
            if (twin) apply(operation, target + twin_to, source + twin_from, run);
        }
    }
}

// clang-format off
/* (operation, bytes in a run); 0 stands for any, and comes last. */
#define KERNELS(X)                                                                                    \
    X(COPY, 1) X(COPY, 2) X(COPY, 4) X(COPY, 8) X(COPY, 12) X(COPY, 16) X(COPY, 24) X(COPY, 32)       \
    X(ADD_FLOAT, 4) X(ADD_FLOAT, 8) X(ADD_DOUBLE, 8) X(ADD_DOUBLE, 16)                                \
    X(DRAIN_FLOAT, 4) X(DRAIN_FLOAT, 8) X(DRAIN_DOUBLE, 8) X(DRAIN_DOUBLE, 16)                        \
    X(TAKE, 4) X(TAKE, 8) X(TAKE, 16) X(TAKE, 0)                                                      \
    X(COPY, 0) X(ADD_8, 0) X(ADD_16, 0) X(ADD_32, 0) X(ADD_64, 0) X(ADD_FLOAT, 0) X(ADD_DOUBLE, 0)    \
    X(ADD_LONG_DOUBLE, 0) X(DRAIN_FLOAT, 0) X(DRAIN_DOUBLE, 0) X(FILL_4, 0) X(FILL_8, 0)
// clang-format on

#define DEFINE(operation, bytes)                                                       \
    static void operation##_##bytes(const Box *box, char *to, char *from) {            \
        if (box->has_twin)                                                             \
            last_two_loops(box, to, from, operation, bytes ? bytes : box->run, true);  \
        else                                                                           \
            last_two_loops(box, to, from, operation, bytes ? bytes : box->run, false); \
    }
KERNELS(DEFINE)

/* For long runs, on processors with AVX2. */
#ifdef __x86_64__
#define WIDE_KERNELS(X) X(COPY_ROW) X(ADD_FLOAT) X(ADD_DOUBLE) X(DRAIN_FLOAT) X(DRAIN_DOUBLE) X(FILL_4) X(FILL_8)
#define DEFINE_WIDE(operation)                                                                           \
    __attribute__((target("avx2"))) static void operation##_wide(const Box *box, char *to, char *from) { \
        last_two_loops(box, to, from, operation, box->run, box->has_twin);                               \
    }
WIDE_KERNELS(DEFINE_WIDE)

__attribute__((target("avx2"))) static void copy_wide(char *to, const char *from, ptrdiff_t bytes) {
    copy_row(to, from, bytes);
}
#endif

void copy_bytes(char *to, const char *from, size_t bytes) {
#ifdef __x86_64__
    if (bytes >= SHORTEST_ROW && __builtin_cpu_supports("avx2")) return copy_wide(to, from, (ptrdiff_t)bytes);
#endif
    memcpy(to, from, bytes);
}

Kernel *choose_kernel(const Box *box, Operation wanted) {
#ifdef __x86_64__
    const int wide = wanted == COPY && box->run <= LONGEST_ROW ? COPY_ROW : (int)wanted;
#define CHOOSE_WIDE(operation) \
    if (wide == operation && box->run >= SHORTEST_ROW && __builtin_cpu_supports("avx2")) return operation##_wide;
    WIDE_KERNELS(CHOOSE_WIDE)
#endif
#define CHOOSE(operation, bytes) \
    if (wanted == operation && (bytes == 0 || bytes == box->run)) return operation##_##bytes;
    KERNELS(CHOOSE)
    return NULL;
}

void run_loops(const Box *box, int level, char *to, char *from) {
    const Loop loop = box->loops[level];
    if (level == box->depth - 2) return box->kernel(box, to, from);
    for (ptrdiff_t k = 0; k < loop.length; k++) run_loops(box, level + 1, to + k * loop.to, from + k * loop.from);
}
