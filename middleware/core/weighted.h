/* Boxes with a second source, for walls and seams: `to[i] = from_weight * from[i] + with_weight * with[i]`.
 * Each product is rounded, as NumPy would. Integers wrap, and a complex cell is two numbers. */
#pragma once
#include "box.h"

/* NULL unless the operation is one of the WEIGH kind. */
WeightedKernel *choose_weighted_kernel(Operation);
