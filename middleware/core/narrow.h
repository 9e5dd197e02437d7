/* Floats of 16 bits: IEEE's half and bfloat16. As in NumPy, each operation is made on floats, and rounded back to the
 * nearest, or else the even one. */
#pragma once
#include <stdint.h>
#include <string.h>

typedef uint16_t __attribute__((aligned(1), may_alias)) Narrow;

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    return memcpy(&bits, &value, sizeof bits), bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    return memcpy(&value, &bits, sizeof value), value;
}

static inline uint32_t rounded_off(uint32_t bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

enum { FLOAT_INFINITY = 0xff << 23, HALF_INFINITY = 0x1f << 10, HALF_BIAS_GAP = (127 - 15) << 23 };

static inline float from_half(uint16_t cell) {
    const uint32_t size = cell & 0x7fffu;
    const uint32_t bits = size >= HALF_INFINITY ? size << 13 | FLOAT_INFINITY
                          : size >= 1 << 10     ? (size << 13) + HALF_BIAS_GAP
                                                : bits_of((float)size * 0x1p-24f);
    return float_of((cell & 0x8000u) << 16 | bits);
}

/* Beside 0.5, a float has steps as large as those of a subnormal half, so the sum does the rounding. */
static inline uint16_t to_half(float value) {
    const uint32_t size = bits_of(value) & INT32_MAX;
    const uint32_t cell = size > FLOAT_INFINITY       ? HALF_INFINITY | 0x200 | (size >> 13 & 0x3ff)
                          : size >= bits_of(0x1p16f)  ? HALF_INFINITY
                          : size >= bits_of(0x1p-14f) ? rounded_off(size - HALF_BIAS_GAP, 13)
                                                      : bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    return (uint16_t)((bits_of(value) >> 16 & 0x8000) | cell);
}

static inline float from_bfloat(uint16_t cell) { return float_of((uint32_t)cell << 16); }

static inline uint16_t to_bfloat(float value) {
    return (uint16_t)(value != value ? bits_of(value) >> 16 | 0x40 : rounded_off(bits_of(value), 16));
}

#define NARROW_SUM(kind, a, b) to_##kind(from_##kind(a) + from_##kind(b))
#define NARROW_PRODUCT(kind, a, b) to_##kind(from_##kind(a) * from_##kind(b))
