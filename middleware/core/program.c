#include "program.h"
#include "interleave.h"
#include "listed.h"
#include "nontemporal.h"
#include "weighted.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_TWIN_RUN = 64, TWIN_SEARCH = 32, LONGEST_SHORT_LOOP = 4, FEWEST_BYTES_SLICED = 1 << 14 };

/* Orders the loops as the array lies in memory, and merges those that continue one another. */
static Operation simplify(Box *box, const Box *move, Operation operation) {
    Loop sorted[MOST_LOOPS];
    int count = 0;
#define WEIGHT(loop) (box->to.base == BUFFER ? labs((loop).from) : labs((loop).to))
    for (int k = box->list.rows != NULL; k < move->depth; k++) {
        const Loop loop = move->loops[k];
        if (loop.length == 1) continue;
        int at = count++;
        /* A loop that stays on one cell of the array goes outermost. */
        for (; at > 0 && WEIGHT(sorted[at - 1]) && (!WEIGHT(loop) || WEIGHT(sorted[at - 1]) < WEIGHT(loop)); at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = loop;
    }
    const bool fills = operation == COPY && (box->run == 4 || box->run == 8) && count &&
                       sorted[count - 1].to == box->run && sorted[count - 1].from == 0;
    if (fills) operation = box->run == 4 ? FILL_4 : FILL_8;
    while (count && sorted[count - 1].to == box->run && sorted[count - 1].from == (fills ? 0 : box->run) &&
           sorted[count - 1].with == (box->weighted ? box->run : 0))
        box->run *= sorted[--count].length;
    if (box->weighted && count) {
        /* A wall's few layers would make a short inner loop, so a long one goes inside them. */
        int at = count - 1;
        while (at > 0 && sorted[at].length <= LONGEST_SHORT_LOOP) at--;
        const Loop along = sorted[at];
        for (; at < count - 1; at++) sorted[at] = sorted[at + 1];
        sorted[at] = along;
    } else if (!box->list.rows && count > 1 && sorted[count - 1].length == 2) {
        const Loop pair = sorted[--count];
        box->has_twin = true;
        box->twin_to = pair.to;
        box->twin_from = pair.from;
    }
    for (int k = 0; k < count; k++) {
        Loop loop = sorted[k];
        const Loop *outer = box->depth ? &box->loops[box->depth - 1] : NULL;
        if (outer && outer->to == loop.to * loop.length && outer->from == loop.from * loop.length &&
            outer->with == loop.with * loop.length)
            loop.length *= box->loops[--box->depth].length;
        box->loops[box->depth++] = loop;
    }
    if (box->list.rows) box->loops[box->depth++] = move->loops[0];
    for (; box->depth < 2; box->depth++) {
        box->loops[1] = box->loops[0];
        box->loops[0] = (Loop){.length = 1};
    }
    return operation;
}

/* The two ends of a row are often in one cache line, so opposite strided faces share a pass.
 * Only boxes of the same bases can: the distance between two arrays differs from run to run. */
static bool adopt_as_twin(Program *self, const Box *box) {
    if (self->in_order || box->weighted || box->list.rows || box->has_twin || box->run > LONGEST_TWIN_RUN) return false;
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

/* Of the weighted boxes, only large strided ones gain by slices. They depend on no other, so they may go ahead.
 * All others keep their order, since one in place must follow what it changes. */
static void insert(Program *self, const Box *box, ptrdiff_t bytes) {
    const bool is_in_place = box->with.base == box->to.base && box->with.offset == box->to.offset;
    const bool is_dense = box->run > LONGEST_TWIN_RUN || labs(box->loops[box->depth - 1].to) == box->run;
    const bool is_whole =
        box->weighted ? is_in_place || is_dense || bytes < FEWEST_BYTES_SLICED : self->whole > 0 || box->list.rows;
    Box *place = self->boxes + self->count++ - (is_whole ? 0 : self->whole);
    if (!is_whole) memmove(place + 1, place, (size_t)self->whole * sizeof *place);
    *place = *box;
    self->whole += is_whole;
    self->walls += box->weighted && !is_whole;
}

int program_add(Program *self, Operation wanted, const Box *move) {
    ptrdiff_t bytes = move->run, reach = move->run;
    for (const Loop *loop = move->loops; loop < move->loops + move->depth; loop++) {
        if (__builtin_mul_overflow(bytes, loop->length, &bytes)) return EOVERFLOW;
        ptrdiff_t span;
        if (__builtin_mul_overflow(loop->length - 1, move->to.base == BUFFER ? loop->to : loop->from, &span) ||
            __builtin_add_overflow(reach, span, &reach))
            return EOVERFLOW;
    }
    if (bytes > PTRDIFF_MAX - self->moved_bytes) return EOVERFLOW;
    const Place packed = move->to.base == BUFFER ? move->to : move->from;
    if (packed.base == BUFFER && packed.offset + reach > self->buffer_bytes) self->buffer_bytes = packed.offset + reach;
    Box box = {.weighted = choose_weighted_kernel(wanted), .to = move->to, .from = move->from, .run = move->run};
    box.with = move->with, box.from_weight = move->from_weight, box.with_weight = move->with_weight;
    box.list = move->list;
    const Operation operation = simplify(&box, move, wanted);
    Kernel *nontemporal = operation == COPY && !box.list.rows ? choose_nontemporal_kernel(&box, bytes) : NULL;
    box.kernel = nontemporal ? nontemporal : (box.list.rows ? choose_listed_kernel : choose_kernel)(&box, operation);
    self->nontemporal |= nontemporal != NULL;
    self->moved_bytes += bytes;
    if (bytes && (nontemporal || !adopt_as_twin(self, &box))) insert(self, &box, bytes);
    return 0;
}

void program_run(const Program *self, Bases bases) {
    /* The layers of the walls at both ends of a row lie in the same cache lines, and cannot be twins. */
    if (self->walls > 1 && suits_interleaving(self)) return run_interleaved(&(Job){self, bases}, 1);
    for (ptrdiff_t k = 0; k < self->count; k++) run_box(&self->boxes[k], bases);
    if (self->nontemporal) nontemporal_fence();
}
