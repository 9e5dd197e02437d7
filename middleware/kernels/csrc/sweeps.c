/* The inner loops. Short runs get code of their own, since a call to memcpy would cost more than they do. */
#include "program.h"

enum { SHORTEST_ROW = 64, LONGEST_ROW = 1 << 18 };

#define INLINE static inline __attribute__((always_inline))

/* A message packs cells of any types side by side, so they may be unaligned. */
#define ADD_RUN(type)                                                \
    for (Py_ssize_t at = 0; at < bytes; at += (Py_ssize_t)sizeof(type)) { \
        typedef type __attribute__((aligned(1), may_alias)) Cell;    \
        *(Cell *)(to + at) += *(const Cell *)(from + at);            \
    }                                                                \
    break

#define DRAIN_RUN(type)                                                   \
    for (Py_ssize_t at = 0; at < bytes; at += (Py_ssize_t)sizeof(type)) { \
        typedef type __attribute__((aligned(1), may_alias)) Cell;         \
        *(Cell *)(to + at) += *(const Cell *)(from + at);                 \
        *(Cell *)(from + at) = 0;                                         \
    }                                                                     \
    break

/* For rows of a face: aligned stores, no call, and none of memcpy's `rep movsb`, which is slow on lines
 * that another core holds. The first and last vectors overlap the rest. */
INLINE void copy_row(char *restrict to, const char *restrict from, Py_ssize_t bytes) {
    typedef char __attribute__((vector_size(32), aligned(1), may_alias)) Vector;
#define MOVE(at) *(Vector *)(to + (at)) = *(const Vector *)(from + (at))
    MOVE(0);
    for (Py_ssize_t at = 32 - ((intptr_t)to & 31); at + 64 <= bytes; at += 64) {
        MOVE(at);
        MOVE(at + 32);
        __asm__(""); /* or the compiler turns the loop back into memcpy */
    }
    MOVE(bytes - 64);
    MOVE(bytes - 32);
}

INLINE void apply(Operation operation, char *restrict to, char *restrict from, Py_ssize_t bytes) {
    switch (operation) {
    case COPY_ROW: copy_row(to, from, bytes); break;
    case COPY: memcpy(to, from, (size_t)bytes); break;
    case TAKE: memcpy(to, from, (size_t)bytes), memset(from, 0, (size_t)bytes); break;
    case ADD_8: ADD_RUN(uint8_t);
    case ADD_16: ADD_RUN(uint16_t);
    case ADD_32: ADD_RUN(uint32_t);
    case ADD_64: ADD_RUN(uint64_t);
    case ADD_FLOAT: ADD_RUN(float);
    case ADD_DOUBLE: ADD_RUN(double);
    case ADD_LONG_DOUBLE: ADD_RUN(long double);
    case DRAIN_FLOAT: DRAIN_RUN(float);
    case DRAIN_DOUBLE: DRAIN_RUN(double);
    }
}

INLINE void sweep(const Box *box, char *to, const char *from, Operation operation, Py_ssize_t run, bool twin) {
    const Stride outer = box->loops[box->depth - 2], inner = box->loops[box->depth - 1];
    const Py_ssize_t twin_to = box->twin_to, twin_from = box->twin_from;
    for (Py_ssize_t i = 0; i < outer.length; i++) {
        char *target = to + i * outer.to;
        char *source = (char *)from + i * outer.from; /* only a drain or a take writes it */
        for (Py_ssize_t j = 0; j < inner.length; j++, target += inner.to, source += inner.from) {
            apply(operation, target, source, run);
            if (twin) apply(operation, target + twin_to, source + twin_from, run);
        }
    }
}

/* (operation, bytes in a run); 0 stands for any, and comes last. */
#define SWEEPS(X)                                                                                     \
    X(COPY, 1) X(COPY, 2) X(COPY, 4) X(COPY, 8) X(COPY, 12) X(COPY, 16) X(COPY, 24) X(COPY, 32)       \
    X(ADD_FLOAT, 4) X(ADD_FLOAT, 8) X(ADD_DOUBLE, 8) X(ADD_DOUBLE, 16)                                \
    X(DRAIN_FLOAT, 4) X(DRAIN_FLOAT, 8) X(DRAIN_DOUBLE, 8) X(DRAIN_DOUBLE, 16)                        \
    X(TAKE, 4) X(TAKE, 8) X(TAKE, 16) X(TAKE, 0)                                                      \
    X(COPY, 0) X(ADD_8, 0) X(ADD_16, 0) X(ADD_32, 0) X(ADD_64, 0) X(ADD_FLOAT, 0) X(ADD_DOUBLE, 0)    \
    X(ADD_LONG_DOUBLE, 0) X(DRAIN_FLOAT, 0) X(DRAIN_DOUBLE, 0)

#define DEFINE(operation, bytes)                                                   \
    static void operation##_##bytes(const Box *box, char *to, const char *from) {  \
        if (box->has_twin)                                                         \
            sweep(box, to, from, operation, bytes ? bytes : box->run, true);       \
        else                                                                       \
            sweep(box, to, from, operation, bytes ? bytes : box->run, false);      \
    }
SWEEPS(DEFINE)

#ifdef __x86_64__
#define DEFINE_WIDE(operation)                                                                          \
    __attribute__((target("avx2"))) static void operation##_wide(const Box *box, char *to, const char *from) { \
        sweep(box, to, from, operation, box->run, box->has_twin);                                       \
    }
DEFINE_WIDE(COPY_ROW)
DEFINE_WIDE(ADD_FLOAT)
DEFINE_WIDE(ADD_DOUBLE)
DEFINE_WIDE(DRAIN_FLOAT)
DEFINE_WIDE(DRAIN_DOUBLE)

static Sweep *choose_wide_sweep(const Box *box, Operation wanted) {
    if (box->run < SHORTEST_ROW || !__builtin_cpu_supports("avx2")) return NULL;
    if (wanted == COPY) return box->run <= LONGEST_ROW ? COPY_ROW_wide : NULL;
    if (wanted == DRAIN_FLOAT) return DRAIN_FLOAT_wide;
    if (wanted == DRAIN_DOUBLE) return DRAIN_DOUBLE_wide;
    return wanted == ADD_FLOAT ? ADD_FLOAT_wide : wanted == ADD_DOUBLE ? ADD_DOUBLE_wide : NULL;
}
#else
static Sweep *choose_wide_sweep(const Box *box, Operation wanted) { return NULL; }
#endif

Sweep *choose_sweep(const Box *box, Operation wanted) {
    Sweep *wide = choose_wide_sweep(box, wanted);
    if (wide) return wide;
#define CHOOSE(operation, bytes) \
    if (wanted == operation && (bytes == 0 || bytes == box->run)) return operation##_##bytes;
    SWEEPS(CHOOSE)
    return NULL;
}

static void run_from(const Box *box, int level, char *to, const char *from) {
    const Stride loop = box->loops[level];
    if (level == box->depth - 2)
        box->sweep(box, to, from);
    else
        for (Py_ssize_t k = 0; k < loop.length; k++) run_from(box, level + 1, to + k * loop.to, from + k * loop.from);
}

void run_box(const Box *box, char *buffer) {
    run_from(box, 0, box->to_buffer ? buffer + box->to : (char *)box->to,
             box->from_buffer ? buffer + box->from : (char *)box->from);
}
