/* The kernels of reductions: `into[i] = a[i] op b[i]`, with NumPy's results. `into` may be `a`, and nothing need be
 * aligned. A NaN is both the maximum and the minimum, and integers wrap around. */
#pragma once
#include "cell_types.h"

#include <stddef.h>

#define OPERATORS(X) X(SUM) X(PROD) X(MAX) X(MIN) X(BAND) X(BOR) X(BXOR) X(AND) X(OR)
#define OPERATOR_ENUMERATOR(name) OP_##name,
typedef enum { OPERATORS(OPERATOR_ENUMERATOR) OPERATOR_COUNT } Operator;

typedef void Combine(char *into, const char *a, const char *b, size_t bytes);

/* NULL if there is none for that pair. */
Combine *combine_kernel(Operator, CellType);
