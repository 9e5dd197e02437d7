#include "listed.h"
#include "kernels.h"

enum { VECTOR_BYTES = 16, LONGEST_INLINE_COPY = 256, ROWS_AHEAD = 24 };

/* A short row whose size has no kernel of its own is still copied without a call. */
INLINE void apply_to_row(int operation, char *restrict to, char *restrict from, ptrdiff_t bytes) {
    if (operation != COPY || __builtin_constant_p(bytes) || bytes < VECTOR_BYTES || bytes > LONGEST_INLINE_COPY)
        return apply(operation, to, from, bytes);
    for (ptrdiff_t at = 0; at < bytes - VECTOR_BYTES; at += VECTOR_BYTES) {
        memcpy(to + at, from + at, VECTOR_BYTES);
        __asm__(""); /* or the compiler turns the loop back into a call */
    }
    memcpy(to + bytes - VECTOR_BYTES, from + bytes - VECTOR_BYTES, VECTOR_BYTES);
}

INLINE void follow_list(const Box *box, char *to, char *from, int operation, ptrdiff_t run, bool is_of_target) {
    const Loop outer = box->loops[box->depth - 2], inner = box->loops[box->depth - 1];
    const RowList list = box->list;
    const ptrdiff_t runs = inner.to == run && inner.from == run ? list.run_count : 0; /* else rows have gaps */
#define TARGET(k) (to + i * outer.to + (is_of_target ? list.rows[k] : (k)) * inner.to)
#define SOURCE(k) (from + i * outer.from + (is_of_target ? (k) : list.rows[k]) * inner.from)
    for (ptrdiff_t i = 0; i < outer.length; i++)
        for (ptrdiff_t r = 0, k = 0;; k += list.runs[r++][1]) {
            const ptrdiff_t stop = r < runs ? list.runs[r][0] : inner.length;
            /* The processor looks far enough ahead by itself only where a row takes one instruction. */
            for (; run > VECTOR_BYTES && k + ROWS_AHEAD < stop; k++) {
                const char *ahead = is_of_target ? TARGET(k + ROWS_AHEAD) : SOURCE(k + ROWS_AHEAD);
                __builtin_prefetch(ahead), __builtin_prefetch(ahead + run - 1);
                apply_to_row(operation, TARGET(k), SOURCE(k), run);
            }
#pragma GCC unroll 4
            for (; k < stop; k++) apply_to_row(operation, TARGET(k), SOURCE(k), run);
            if (r == runs) break;
            apply(operation, TARGET(k), SOURCE(k), run * list.runs[r][1]);
        }
}

#define DEFINE(operation, bytes)                                                    \
    static void operation##_##bytes(const Box *box, char *to, char *from) {         \
        if (box->list.is_of_target)                                                 \
            follow_list(box, to, from, operation, bytes ? bytes : box->run, true);  \
        else                                                                        \
            follow_list(box, to, from, operation, bytes ? bytes : box->run, false); \
    }
KERNELS(DEFINE)

Kernel *choose_listed_kernel(const Box *box, Operation wanted) {
    KERNELS(CHOOSE)
    return NULL;
}
