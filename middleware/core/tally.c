#include "tally.h"
#include "box.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH_BITS = 24, PREFETCHED_BYTES = 2048, POLLS_BETWEEN_CHUNKS = 2000 };
enum { CHUNK_BYTES = 1 << 20, FEWEST_PART_BYTES = 8 << 10 };

/* It opens a message by MPI. A note has the same two words, and holds a value of up to 8 bytes in place of a slot. */
typedef struct {
    uint64_t signature, flags_and_length;
} Header;

typedef struct {
    size_t offset, bytes;
} Span;

#define EACH_LINK(link, self) for (Link *link = self->hop; link < self->hop_end; link++)

static bool is_in_bulk(const Tally *self) { return self->hop >= self->bulk; }
static size_t at_most(size_t value, size_t most) { return value < most ? value : most; }

static size_t chunk_bytes(const Tally *self) {
    const size_t ranks = (size_t)self->ranks, part = at_most(CHUNK_BYTES / ranks / 64 * 64, MOST_PART_BYTES);
    return ranks * (part < FEWEST_PART_BYTES ? FEWEST_PART_BYTES : part);
}

static Span span_of(const Tally *self, int part) {
    const size_t chunk = at_most(self->offer.bytes - self->chunk, chunk_bytes(self));
    const size_t each = ((chunk - 1) / (64 * (size_t)self->ranks) + 1) * 64,
                 begin = at_most((size_t)part * each, chunk);
    return (Span){self->chunk + begin, at_most(each, chunk - begin)};
}

/* What this rank has to give on that link. */
static void take_own(const Tally *self, Link *link) {
    if (is_in_bulk(self)) {
        const Span span = span_of(self, link->to.part);
        const bool is_first = self->hop == self->bulk, has_none = is_first && !self->offer.value;
        link->data = (is_first && !has_none ? self->offer.value : self->offer.room) + span.offset;
        link->bytes = has_none ? 0 : span.bytes;
    } else {
        link->data = self->result;
        link->bytes = has_result(self) ? self->result_bytes : 0;
    }
}

static int start_message(Tally *self, Link *link, size_t bytes) {
    if (self->caller->start(self, link, sizeof(Header) + bytes) < 0) return -1;
    link->request = &link->handle;
    return 0;
}

static int post(Tally *self, Link *link, Header header) {
    Note note = {.stream = self->stream, .signature = header.signature, .bytes = header.flags_and_length};
    const bool fits_in_note = link->bytes <= sizeof note.slot;
    Parcel *parcel = mailbox_take(self->mailbox, link->bytes, fits_in_note ? NULL : &note.slot);
    if (!parcel) return self->caller->run_out_of_memory(self), -1;
    int64_t tag = 0;
    if (fits_in_note)
        memcpy(&note.slot, link->data, link->bytes);
    else if (note.slot >= 0 && is_in_bulk(self) && self->chunk + chunk_bytes(self) <= self->offer.bytes)
        end_trial_round(&link->trials, copy_for_trial(&link->trials, mailbox_address(self->mailbox, note.slot),
                                                      link->data, link->bytes));
    else if (note.slot >= 0)
        copy_bytes(mailbox_address(self->mailbox, note.slot), link->data, link->bytes);
    else if ((tag = self->caller->spill(self, link, link->data, link->bytes)) < 0)
        return -1;
    else
        note.slot = -1 - tag;
    mailbox_post(self->mailbox, link->to.neighbour, parcel, &note, NULL);
    return 0;
}

static int send_link(Tally *self, Link *link) {
    take_own(self, link);
    const Header header = {self->offer.signature, self->flags << LENGTH_BITS | link->bytes};
    link->awaited = link->to.neighbour < 0;
    if (!link->awaited) return post(self, link, header);
    memcpy(link->buffer, &header, sizeof header);
    copy_bytes(link->buffer + sizeof header, link->data, link->bytes);
    return start_message(self, link, link->bytes);
}

static int expect_link(Tally *self, Link *link) {
    link->awaited = true;
    if (link->to.neighbour < 0) return start_message(self, link, is_in_bulk(self) ? MOST_PART_BYTES : MOST_SMALL_BYTES);
    link->expectation.stream = self->stream;
    mailbox_expect(self->mailbox, link->to.neighbour, &link->expectation);
    return 0;
}

static int begin_hop(Tally *self, Link *first, Link *end) {
    self->hop = first;
    self->hop_end = end ? end : first;
    while (!end && self->hop_end->to.kind != END_OF_HOP) self->hop_end++;
    EACH_LINK(link, self) {
        const bool needs_buffer = link->to.kind <= LINK_RECEIVE && link->to.neighbour < 0 && !link->buffer;
        if (needs_buffer &&
            !(link->buffer = malloc(sizeof(Header) + (is_in_bulk(self) ? MOST_PART_BYTES : MOST_SMALL_BYTES))))
            return self->caller->run_out_of_memory(self), -1;
        if (link->to.kind == LINK_SEND && send_link(self, link) < 0) return -1;
    }
    EACH_LINK(link, self) if (link->to.kind == LINK_RECEIVE && expect_link(self, link) < 0) return -1;
    /* Small notes are taken back when they run out, which saves looking at lines that the others hold. */
    if (self->mailbox && self->offer.bytes > sizeof(int64_t)) mailbox_reclaim(self->mailbox);
    return 0;
}

static void read_header(Tally *self, Link *link, Header header) {
    self->flags |=
        header.flags_and_length >> LENGTH_BITS | (header.signature == self->offer.signature ? 0 : TALLY_DIFFERS);
    link->bytes = header.flags_and_length & ((1 << LENGTH_BITS) - 1);
}

static int read_note(Tally *self, Link *link) {
    if (!link->expectation.note) mailbox_collect(self->mailbox, link->to.neighbour);
    const Note *note = link->expectation.note;
    if (!note) return 0;
    read_header(self, link, (Header){note->signature, note->bytes});
    if (link->bytes <= sizeof note->slot) return link->data = (const char *)&note->slot, 1;
    if (note->slot < 0) return self->caller->fetch(self, link, -1 - note->slot) < 0 ? -1 : 0;
    link->data = mailbox_address(self->mailbox, note->slot);
    /* These lines are in the sender's cache: ask for all at once, before the hardware sees a pattern. */
    for (size_t at = 0; at < link->bytes && at < PREFETCHED_BYTES; at += 64) __builtin_prefetch(link->data + at);
    return 1;
}

static int has_ended(Tally *self, Link *link) {
    if (!link->request) return read_note(self, link);
    const int over = self->caller->test(link->request);
    if (over <= 0) return over;
    link->request = NULL;
    if (link->to.kind == LINK_RECEIVE && link->to.neighbour < 0) {
        Header header;
        memcpy(&header, link->buffer, sizeof header);
        read_header(self, link, header);
        link->data = link->buffer + sizeof header;
    }
    return 1;
}

/* Folds the inputs of one part into `into`, and gives their length. Those that are empty have no say. */
static size_t fold(Tally *self, Link **next, char *into) {
    const int part = (*next)->to.part;
    const char *so_far = NULL;
    size_t bytes = 0;
    for (Link *link; (link = *next) < self->hop_end && link->to.part == part; ++*next) {
        if (link->to.kind == LINK_OWN) take_own(self, link);
        if (!link->bytes) continue;
        if (so_far && (link->bytes != bytes || !self->offer.combine)) return self->flags |= TALLY_DIFFERS, 0;
        if (so_far) self->offer.combine(into, so_far, link->data, bytes);
        so_far = so_far ? into : link->data;
        bytes = link->bytes;
    }
    if (so_far && so_far != into) copy_bytes(into, so_far, bytes);
    return bytes;
}

static void end_hop(Tally *self) {
    Link *input = self->hop;
    while (input < self->hop_end && input->to.kind == LINK_SEND) input++;
    while (input < self->hop_end && has_result(self)) {
        if (is_in_bulk(self)) {
            fold(self, &input, self->offer.room + span_of(self, input->to.part).offset);
        } else {
            char *other = self->result == self->small ? self->small + MOST_SMALL_BYTES : self->small;
            self->result_bytes = fold(self, &input, other);
            self->result = other;
        }
    }
    EACH_LINK(link, self)
    if (link->to.kind == LINK_RECEIVE && link->to.neighbour >= 0) acknowledge(link->expectation.note);
}

static int begin_next_hop(Tally *self) {
    Link *next = self->hop_end + 1;
    if (next == self->end && is_in_bulk(self)) {
        self->chunk += chunk_bytes(self);
        next = self->bulk;
    }
    const bool has_bulk = self->offer.room && has_result(self);
    if (has_bulk && next == self->bulk && self->offer.saved && self->chunk < self->offer.bytes) {
        self->saved_bytes = at_most(self->chunk + chunk_bytes(self), self->offer.bytes);
        copy_bytes(self->offer.saved + self->chunk, self->offer.room + self->chunk, self->saved_bytes - self->chunk);
    }
    if (next < self->bulk || (has_bulk && self->chunk < self->offer.bytes)) return begin_hop(self, next, NULL);
    if (has_bulk) self->result = self->offer.room, self->result_bytes = self->offer.bytes;
    self->hop = NULL;
    return 0;
}

int tally_start(Tally *self, Offer offer) {
    self->offer = offer;
    self->flags = offer.flags;
    self->chunk = self->saved_bytes = 0;
    self->result = self->small;
    self->result_bytes = offer.room || !offer.value ? 0 : offer.bytes;
    if (self->result_bytes) copy_bytes(self->result, offer.value, offer.bytes);
    return begin_hop(self, self->links, has_result(self) ? NULL : self->bulk - 1);
}

int tally_poll(Tally *self) {
    /* Between chunks the others are close behind, and the caller's rest would hold them all up. */
    for (int polls_left = 1; self->hop && polls_left; polls_left--) {
        bool is_over = true;
        EACH_LINK(link, self) {
            const int ended = link->awaited ? has_ended(self, link) : 1;
            if (ended < 0) return -1;
            link->awaited = !ended;
            is_over &= ended;
        }
        if (!is_over) continue;
        end_hop(self);
        if (begin_next_hop(self) < 0) return -1;
        polls_left = self->hop && is_in_bulk(self) ? POLLS_BETWEEN_CHUNKS : 2;
    }
    return !self->hop;
}

void tally_restore_room(Tally *self) {
    char *room = self->offer.room, *saved = self->offer.saved;
    for (size_t at = 0; at < self->saved_bytes; at++) {
        const char written = room[at];
        room[at] = saved[at];
        saved[at] = written;
    }
    if (self->result == room) self->result = saved;
    if (self->offer.value) self->offer.value = room;
    self->offer.room = saved;
    self->offer.saved = NULL;
}

int tally_open(Tally *self, const Waypoint *waypoints, size_t opening_count, size_t count) {
    self->stream |= UNCOUNTED_STREAM;
    self->small = malloc(2 * MOST_SMALL_BYTES);
    self->bulk = self->end = self->links = calloc(count, sizeof(Link));
    if (!self->small || !self->links) return ENOMEM;
    self->bulk += opening_count;
    while (count--) self->end++->to = *waypoints++;
    return 0;
}

void tally_close(Tally *self) {
    while (self->end != self->links) free((--self->end)->buffer);
    free(self->links);
    free(self->small);
    *self = (Tally){0};
}
