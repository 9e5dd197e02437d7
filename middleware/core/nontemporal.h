/* Copies with non-temporal stores, which go to memory and not to the cache. That saves reading each line before it
 * is overwritten, or taking it from another core. Other machines than x86-64 make ordinary copies. */
#pragma once
#include "box.h"

/* For a copy of `bytes` in all, or NULL if ordinary stores suit it better. */
Kernel *choose_nontemporal_kernel(const Box *, ptrdiff_t bytes);

/* Other cores may not see the stores of such a kernel until this is called. */
void nontemporal_fence(void);

/* Copies 16 bytes or more, and ends with the fence. */
void nontemporal_copy(char *to, const char *from, ptrdiff_t bytes);
