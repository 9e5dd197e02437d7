/* The kernels. Short runs get code of their own, since a call to memcpy would cost more than they do. */
#include "kernels.h"

enum { SHORTEST_ROW = 64, LONGEST_ROW = 1 << 18 };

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
    KERNELS(CHOOSE)
    return NULL;
}

void run_loops(const Box *box, int level, char *to, char *from) {
    const Loop loop = box->loops[level];
    if (level == box->depth - 2) return box->kernel(box, to, from);
    for (ptrdiff_t k = 0; k < loop.length; k++) run_loops(box, level + 1, to + k * loop.to, from + k * loop.from);
}
