/* The types of cell that C computes with. Complex numbers are pairs of real ones. */
#pragma once
#include <stdint.h>

// clang-format off
#define INTEGER_TYPES(X) \
    X(INT8, int8_t) X(INT16, int16_t) X(INT32, int32_t) X(INT64, int64_t) \
    X(UINT8, uint8_t) X(UINT16, uint16_t) X(UINT32, uint32_t) X(UINT64, uint64_t)
#define REAL_TYPES(X) X(FLOAT32, float) X(FLOAT64, double)
#define CELL_TYPES(X) INTEGER_TYPES(X) REAL_TYPES(X) X(BOOL, uint8_t) X(COMPLEX64, float) X(COMPLEX128, double)
// clang-format on

#define CELL_ENUMERATOR(name, type) CELL_##name,
typedef enum { CELL_TYPES(CELL_ENUMERATOR) } CellType;
