/* Boxes whose last loop follows a list: `to[k] = from[rows[k]]`, or `to[rows[k]] = from[k]`, or their sums.
 * The turns run in order, so a row that is listed twice gets its terms in that order. */
#pragma once
#include "box.h"

Kernel *choose_listed_kernel(const Box *, Operation);
