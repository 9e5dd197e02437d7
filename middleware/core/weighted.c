#include "weighted.h"
#include "narrow.h"

#define AT(address) (*(Cell *)(address))
#define EACH_UNROLLED(k, count) _Pragma("GCC unroll 4") for (ptrdiff_t k = 0; k < (count); k++)
/* No cell of a row is made from another cell of its target, so it needs no test for overlap. */
#define EACH_APART(at, bytes, size) _Pragma("GCC ivdep") for (ptrdiff_t at = 0; at < (bytes); at += (size))

/* `Wide` is what the sum is worked out in: C would make small integers signed, and those must not overflow. */
#define DEFINE(operation, type, Wide, suffix, attributes)                                                        \
    attributes static void operation##suffix(const Box *box, char *to, const char *from, const char *with) {     \
        typedef type __attribute__((aligned(1), may_alias)) Cell;                                                \
        const Loop outer = box->loops[box->depth - 2], inner = box->loops[box->depth - 1];                       \
        const Wide a = (Wide)box->from_weight, b = (Wide)box->with_weight;                                       \
        const ptrdiff_t run = box->run, size = sizeof(type);                                                     \
        for (ptrdiff_t i = 0; i < outer.length; i++) {                                                           \
            char *t = to + i * outer.to;                                                                         \
            const char *f = from + i * outer.from, *w = with + i * outer.with;                                   \
            if (run > size) {                                                                                    \
                for (ptrdiff_t j = 0; j < inner.length; j++, t += inner.to, f += inner.from, w += inner.with)    \
                    EACH_APART(at, run, size) AT(t + at) = (type)(a * AT(f + at) + b * AT(w + at));              \
            } else if (inner.with || !inner.to) {                                                                \
                EACH_UNROLLED(j, inner.length)                                                                   \
                AT(t + j * inner.to) = (type)(a * AT(f + j * inner.from) + b * AT(w + j * inner.with));          \
            } else if (inner.to == size && inner.from == size) {                                                 \
                const Wide term = b * AT(w);                                                                     \
                EACH_APART(at, inner.length * size, size) AT(t + at) = (type)(a * AT(f + at) + term);            \
            } else {                                                                                             \
                const Wide term = b * AT(w);                                                                     \
                EACH_UNROLLED(j, inner.length) AT(t + j * inner.to) = (type)(a * AT(f + j * inner.from) + term); \
            }                                                                                                    \
        }                                                                                                        \
    }

// clang-format off
#define FLOATS(X) X(WEIGH_FLOAT, float, float) X(WEIGH_DOUBLE, double, double)
#define NUMBERS(X)                                                                                    \
    X(WEIGH_8, uint8_t, uint64_t) X(WEIGH_16, uint16_t, uint64_t) X(WEIGH_32, uint32_t, uint64_t)     \
    X(WEIGH_64, uint64_t, uint64_t) X(WEIGH_LONG_DOUBLE, long double, long double) FLOATS(X)
// clang-format on

#define DEFINE_PLAIN(operation, type, Wide) DEFINE(operation, type, Wide, _plain, )
NUMBERS(DEFINE_PLAIN)

#ifdef __x86_64__
#define DEFINE_WIDE(operation, type, Wide) DEFINE(operation, type, Wide, _wide, __attribute__((target("avx2"))))
FLOATS(DEFINE_WIDE)
#endif

#define DEFINE_NARROW(kind)                                                                                         \
    static void weigh_##kind(const Box *box, char *to, const char *from, const char *with) {                        \
        const Loop outer = box->loops[box->depth - 2], inner = box->loops[box->depth - 1];                          \
        const uint16_t a = to_##kind((float)box->from_weight), b = to_##kind((float)box->with_weight);              \
        for (ptrdiff_t i = 0; i < outer.length; i++)                                                                \
            for (ptrdiff_t j = 0; j < inner.length; j++)                                                            \
                for (ptrdiff_t at = 0; at < box->run; at += 2)                                                      \
                    CELL(to) =                                                                                      \
                        NARROW_SUM(kind, NARROW_PRODUCT(kind, a, CELL(from)), NARROW_PRODUCT(kind, b, CELL(with))); \
    }
#define CELL(side) (*(Narrow *)(side + i * outer.side + j * inner.side + at))
DEFINE_NARROW(half)
DEFINE_NARROW(bfloat)

WeightedKernel *choose_weighted_kernel(Operation wanted) {
    if (wanted == WEIGH_HALF || wanted == WEIGH_BFLOAT) return wanted == WEIGH_HALF ? weigh_half : weigh_bfloat;
#ifdef __x86_64__
#define CHOOSE_WIDE(operation, type, Wide) \
    if (wanted == operation && __builtin_cpu_supports("avx2")) return operation##_wide;
    FLOATS(CHOOSE_WIDE)
#endif
#define CHOOSE(operation, type, Wide) \
    if (wanted == operation) return operation##_plain;
    NUMBERS(CHOOSE)
    return NULL;
}

void run_weighted(const Box *box, int level, char *to, const char *from, const char *with) {
    const Loop loop = box->loops[level];
    if (level == box->depth - 2) return box->weighted(box, to, from, with);
    for (ptrdiff_t k = 0; k < loop.length; k++)
        run_weighted(box, level + 1, to + k * loop.to, from + k * loop.from, with + k * loop.with);
}
