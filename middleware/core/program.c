#include "program.h"
#include "nontemporal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_TWIN_RUN = 64, TWIN_SEARCH = 32 };

/* Gives the cells of `other` the next place in the buffer, in the order of their loops. Returns their bytes, or -1. */
static ptrdiff_t lay_out(End *end, const End *other, ptrdiff_t offset) {
    ptrdiff_t bytes = other->itemsize;
    *end = *other;
    end->first = (Place){BUFFER, offset};
    for (ptrdiff_t k = end->depth - 1; k >= 0; k--) {
        end->stride[k] = bytes;
        if (__builtin_mul_overflow(bytes, end->length[k], &bytes)) return -1;
    }
    return bytes;
}

/* Orders the loops as the array lies in memory, and merges those that continue one another. */
static void simplify(Box *box, const End *to, const End *from) {
    Loop sorted[MOST_LOOPS];
    int count = 0;
#define WEIGHT(loop) (box->to.base == BUFFER ? labs((loop).from) : labs((loop).to))
    for (ptrdiff_t k = 0; k < to->depth; k++) {
        const Loop loop = {to->length[k], to->stride[k], from->stride[k]};
        if (loop.length == 1) continue;
        int at = count++;
        /* A loop that stays on one cell of the array goes outermost. */
        for (; at > 0 && WEIGHT(sorted[at - 1]) && (!WEIGHT(loop) || WEIGHT(sorted[at - 1]) < WEIGHT(loop)); at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = loop;
    }
    box->run = to->itemsize;
    while (count && sorted[count - 1].to == box->run && sorted[count - 1].from == box->run)
        box->run *= sorted[--count].length;
    if (count > 1 && sorted[count - 1].length == 2) {
        const Loop pair = sorted[--count];
        box->has_twin = true;
        box->twin_to = pair.to;
        box->twin_from = pair.from;
    }
    for (int k = 0; k < count; k++) {
        Loop loop = sorted[k];
        const Loop *outer = box->depth ? &box->loops[box->depth - 1] : NULL;
        if (outer && outer->to == loop.to * loop.length && outer->from == loop.from * loop.length)
            loop.length *= box->loops[--box->depth].length;
        box->loops[box->depth++] = loop;
    }
    for (; box->depth < 2; box->depth++) {
        box->loops[1] = box->loops[0];
        box->loops[0] = (Loop){1, 0, 0};
    }
}

/* The two ends of a row are often in one cache line, so opposite strided faces share a pass.
 * Only boxes of the same bases can: the distance between two arrays differs from run to run. */
static bool adopt_as_twin(Program *self, const Box *box) {
    if (box->has_twin || box->run > LONGEST_TWIN_RUN) return false;
    for (ptrdiff_t k = self->count - 1; k >= 0 && k >= self->count - TWIN_SEARCH; k--) {
        Box *other = &self->boxes[k];
        if (other->has_twin || other->kernel != box->kernel || other->run != box->run || other->depth != box->depth ||
            other->to.base != box->to.base || other->from.base != box->from.base ||
            memcmp(other->loops, box->loops, sizeof *box->loops * (size_t)box->depth))
            continue;
        other->has_twin = true;
        other->twin_to = box->to.offset - other->to.offset;
        other->twin_from = box->from.offset - other->from.offset;
        return true;
    }
    return false;
}

int program_add(Program *self, Operation operation, const End *to, const End *from) {
    End packed;
    const ptrdiff_t bytes = lay_out(&packed, to ? to : from, self->buffer_bytes);
    if (bytes < 0 || bytes > PTRDIFF_MAX - self->moved_bytes) return EOVERFLOW;
    if (!to || !from) {
        *(to ? &from : &to) = &packed;
        self->buffer_bytes += bytes;
    } else if (to->itemsize != from->itemsize || to->depth != from->depth ||
               memcmp(to->length, from->length, sizeof *to->length * (size_t)to->depth))
        return EINVAL;
    Box box = {.to = to->first, .from = from->first};
    simplify(&box, to, from);
    Kernel *nontemporal = operation == COPY ? choose_nontemporal_kernel(&box, bytes) : NULL;
    box.kernel = nontemporal ? nontemporal : choose_kernel(&box, operation);
    self->nontemporal |= nontemporal != NULL;
    self->moved_bytes += bytes;
    if (bytes && (nontemporal || !adopt_as_twin(self, &box))) self->boxes[self->count++] = box;
    return 0;
}

void program_run(const Program *self, Bases bases) {
    for (ptrdiff_t k = 0; k < self->count; k++) run_box(&self->boxes[k], bases);
    if (self->nontemporal) nontemporal_fence();
}
