#include "combine.h"

#include <string.h>

#define KERNEL(name, type, result)                                                      \
    static void name(char *into, const char *first, const char *second, size_t bytes) { \
        for (size_t at = 0; at < bytes; at += sizeof(type)) {                           \
            type a, b;                                                                  \
            memcpy(&a, first + at, sizeof a);                                           \
            memcpy(&b, second + at, sizeof b);                                          \
            a = (type)(result);                                                         \
            memcpy(into + at, &a, sizeof a);                                            \
        }                                                                               \
    }

/* Unsigned arithmetic wraps, where signed overflow would be undefined. */
#define INTEGER_KERNELS(name, type)                     \
    KERNEL(sum_##name, type, (uint64_t)a + (uint64_t)b) \
    KERNEL(prod_##name, type, (uint64_t)a *(uint64_t)b) \
    KERNEL(max_##name, type, a >= b ? a : b)            \
    KERNEL(min_##name, type, a <= b ? a : b)
#define REAL_KERNELS(name, type)                          \
    KERNEL(sum_##name, type, a + b)                       \
    KERNEL(prod_##name, type, a *b)                       \
    KERNEL(max_##name, type, (a >= b) | (a != a) ? a : b) \
    KERNEL(min_##name, type, (a <= b) | (a != a) ? a : b)

#define COMPLEX_PRODUCT                                                 \
    __builtin_complex(__real__ a *__real__ b - __imag__ a * __imag__ b, \
                      __real__ a * __imag__ b + __imag__ a * __real__ b)

// clang-format off
KERNEL(prod_COMPLEX64, float _Complex, COMPLEX_PRODUCT)
KERNEL(prod_COMPLEX128, double _Complex, COMPLEX_PRODUCT)
INTEGER_TYPES(INTEGER_KERNELS)
REAL_TYPES(REAL_KERNELS)
KERNEL(bits_and, uint8_t, a & b)
KERNEL(bits_or, uint8_t, a | b)
KERNEL(bits_xor, uint8_t, a ^ b)
KERNEL(both, uint8_t, (a != 0) & (b != 0))
KERNEL(either, uint8_t, (a | b) != 0)

#define INTEGER_ROW(name, type) [CELL_##name] = {sum_##name, prod_##name, max_##name, min_##name, bits_and, bits_or, bits_xor},
#define REAL_ROW(name, type) [CELL_##name] = {sum_##name, prod_##name, max_##name, min_##name},

static Combine *const kernels[][OPERATOR_COUNT] = {
    INTEGER_TYPES(INTEGER_ROW)
    REAL_TYPES(REAL_ROW)
    [CELL_BOOL] = {either, both, either, both, both, either, bits_xor, both, either},
    [CELL_COMPLEX64] = {sum_FLOAT32, prod_COMPLEX64},
    [CELL_COMPLEX128] = {sum_FLOAT64, prod_COMPLEX128},
};
// clang-format on

Combine *combine_kernel(Operator op, CellType type) { return kernels[type][op]; }
