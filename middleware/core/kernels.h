/* What the kernels do to one run of bytes, and the runs that get a kernel of their own. */
#pragma once
#include "box.h"
#include "narrow.h"

#include <string.h>

enum { COPY_ROW = -1 /* COPY by `copy_row` */ };

#define INLINE static inline __attribute__((always_inline))

/* A message packs cells of any types side by side, so they may be unaligned. */
#define ADD_RUN(type)                                                                        \
    for (ptrdiff_t at = 0; at < bytes; at += (ptrdiff_t)sizeof(type)) {                      \
        typedef type __attribute__((aligned(1), may_alias)) Cell;                            \
        *(Cell *)(to + at) += *(const Cell *)(from + at);                                    \
        if (operation == DRAIN_FLOAT || operation == DRAIN_DOUBLE) *(Cell *)(from + at) = 0; \
    }                                                                                        \
    break

#define NARROW_RUN(kind)                                                                       \
    for (ptrdiff_t at = 0; at < bytes; at += 2)                                                \
        *(Narrow *)(to + at) = NARROW_SUM(kind, *(Narrow *)(to + at), *(Narrow *)(from + at)); \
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
    case ADD_HALF: NARROW_RUN(half);
    case ADD_BFLOAT: NARROW_RUN(bfloat);
    case ADD_FLOAT: ADD_RUN(float);
    case ADD_DOUBLE: ADD_RUN(double);
    case ADD_LONG_DOUBLE: ADD_RUN(long double);
    case DRAIN_FLOAT: ADD_RUN(float);
    case DRAIN_DOUBLE: ADD_RUN(double);
    }
}

// clang-format off
/* (operation, bytes in a run); 0 stands for any, and comes last. */
#define KERNELS(X)                                                                                    \
    X(COPY, 1) X(COPY, 2) X(COPY, 4) X(COPY, 8) X(COPY, 12) X(COPY, 16) X(COPY, 24) X(COPY, 32)       \
    X(COPY, 40) X(COPY, 48)                                                                           \
    X(ADD_FLOAT, 4) X(ADD_FLOAT, 8) X(ADD_DOUBLE, 8) X(ADD_DOUBLE, 16)                                \
    X(DRAIN_FLOAT, 4) X(DRAIN_FLOAT, 8) X(DRAIN_DOUBLE, 8) X(DRAIN_DOUBLE, 16)                        \
    X(TAKE, 4) X(TAKE, 8) X(TAKE, 16) X(TAKE, 0) X(ADD_HALF, 0) X(ADD_BFLOAT, 0)                      \
    X(COPY, 0) X(ADD_8, 0) X(ADD_16, 0) X(ADD_32, 0) X(ADD_64, 0) X(ADD_FLOAT, 0) X(ADD_DOUBLE, 0)    \
    X(ADD_LONG_DOUBLE, 0) X(DRAIN_FLOAT, 0) X(DRAIN_DOUBLE, 0) X(FILL_4, 0) X(FILL_8, 0)
// clang-format on

/* For `KERNELS`, in a function of a `box` and the operation that is `wanted`. */
#define CHOOSE(operation, bytes) \
    if (wanted == operation && (bytes == 0 || bytes == box->run)) return operation##_##bytes;
