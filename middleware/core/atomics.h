/* `before = *cell; *cell = value` or `*cell += value`, as one step, for integers that several processes map. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* `cell` is an aligned integer of 4 or 8 bytes. `operation` is 'r' to replace or '+' to add; any other only reads. */
static inline uint64_t fetch_and_apply(void *cell, size_t bytes, int operation, uint64_t value) {
#define APPLY(type)                                                                        \
    (operation == 'r'   ? __atomic_exchange_n((type *)cell, (type)value, __ATOMIC_SEQ_CST) \
     : operation == '+' ? __atomic_fetch_add((type *)cell, (type)value, __ATOMIC_SEQ_CST)  \
                        : __atomic_load_n((type *)cell, __ATOMIC_SEQ_CST))
    return bytes == 4 ? APPLY(uint32_t) : APPLY(uint64_t);
#undef APPLY
}
