/* Loads are requested ahead, since the hardware loses track at every gap. Alignment is found at each run. */
#include "nontemporal.h"

#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>

enum { FEWEST_BYTES = 1 << 22, SHORTEST_ROW = 256, SHORTEST_GATHER = 1024, BYTES_AHEAD = 2048 };

#define INLINE static inline __attribute__((always_inline))

/* The address may lie beyond the array, which a prefetch allows. */
INLINE void prefetch(const char *from, ptrdiff_t ahead) { __builtin_prefetch((const void *)((intptr_t)from + ahead)); }

INLINE void copy_vector(char *to, const char *from) {
    _mm_stream_si128((__m128i *)to, _mm_loadu_si128((const __m128i *)from));
}

INLINE void copy_row(char *to, const char *from, ptrdiff_t bytes, ptrdiff_t ahead) {
    ptrdiff_t at = -(intptr_t)to & 15;
    if (at) memcpy(to, from, (size_t)at);
    for (; at + 64 <= bytes; at += 64) {
        prefetch(from + at, ahead);
        for (int k = 0; k < 64; k += 16) copy_vector(to + at + k, from + at + k);
    }
    for (; at + 16 <= bytes; at += 16) copy_vector(to + at, from + at);
    if (at < bytes) memcpy(to + at, from + at, (size_t)(bytes - at));
}

void nontemporal_copy(char *to, const char *from, ptrdiff_t bytes) {
    copy_row(to, from, bytes, BYTES_AHEAD);
    nontemporal_fence();
}

static void copy_rows(const Box *box, char *to, char *from) {
    const Loop outer = box->loops[box->depth - 2], inner = box->loops[box->depth - 1];
    const ptrdiff_t run = box->run;
    const ptrdiff_t ahead = run > 2 * BYTES_AHEAD ? BYTES_AHEAD : inner.from * ((BYTES_AHEAD + run - 1) / run);
    for (ptrdiff_t i = 0; i < outer.length; i++)
        for (ptrdiff_t j = 0; j < inner.length; j++)
            copy_row(to + i * outer.to + j * inner.to, from + i * outer.from + j * inner.from, run, ahead);
}

INLINE __m128i load_cells(const char *from, ptrdiff_t stride, ptrdiff_t size) {
    typedef int __attribute__((aligned(1), may_alias)) Four;
    typedef long long __attribute__((aligned(1), may_alias)) Eight;
#define CELL(type, k) *(const type *)(from + k * stride)
    if (size == 4) return _mm_set_epi32(CELL(Four, 3), CELL(Four, 2), CELL(Four, 1), CELL(Four, 0));
    return size == 8 ? _mm_set_epi64x(CELL(Eight, 1), CELL(Eight, 0)) : _mm_loadu_si128((const __m128i *)from);
}

/* Cells of 4, 8 or 16 bytes that follow one another in the target, joined into vectors. */
INLINE void gather_row(char *to, const char *from, ptrdiff_t count, ptrdiff_t stride, ptrdiff_t size) {
    const ptrdiff_t ahead = stride * (BYTES_AHEAD / 2 / size);
    for (; count && (intptr_t)to & 15; count--, to += size, from += stride) memcpy(to, from, (size_t)size);
    for (; count * size >= 32; count -= 32 / size) {
        prefetch(from, ahead);
        for (int half = 0; half < 2; half++, to += 16, from += 16 / size * stride)
            _mm_stream_si128((__m128i *)to, load_cells(from, stride, size));
    }
    for (; count; count--, to += size, from += stride) memcpy(to, from, (size_t)size);
}

#define DEFINE_GATHER(size)                                                                       \
    static void gather_##size(const Box *box, char *to, char *from) {                             \
        const Loop outer = box->loops[box->depth - 2], inner = box->loops[box->depth - 1];        \
        for (ptrdiff_t i = 0; i < outer.length; i++)                                              \
            gather_row(to + i * outer.to, from + i * outer.from, inner.length, inner.from, size); \
    }
DEFINE_GATHER(4)
DEFINE_GATHER(8)
DEFINE_GATHER(16)

Kernel *choose_nontemporal_kernel(const Box *box, ptrdiff_t bytes) {
    const Loop inner = box->loops[box->depth - 1];
    if (bytes < FEWEST_BYTES || box->has_twin) return NULL;
    if (box->run >= SHORTEST_ROW) return copy_rows;
    if (inner.to != box->run || inner.length * box->run < SHORTEST_GATHER) return NULL;
    return box->run == 4 ? gather_4 : box->run == 8 ? gather_8 : box->run == 16 ? gather_16 : NULL;
}

void nontemporal_fence(void) { _mm_sfence(); }
#else
void nontemporal_copy(char *to, const char *from, ptrdiff_t bytes) { memcpy(to, from, (size_t)bytes); }
Kernel *choose_nontemporal_kernel(const Box *box, ptrdiff_t bytes) { return (void)box, (void)bytes, NULL; }
void nontemporal_fence(void) {}
#endif
