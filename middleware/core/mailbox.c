#include "mailbox.h"

#include <errno.h>
#include <stdlib.h>

/* A region starts with one blank note per receiver, which is how the lists begin. Then comes a line per
 * sender that counts the receives started for it, with one counter for all streams of like low bits. */
enum { LINE = 64, SPARE_NOTES = 256, LARGE_SLOT = 1 << 16, SIZE_CLASSES = 8 * 64, MOST_UNREAD_SCANNED = 64 };
enum {
    COUNTERS = LINE / sizeof(uint32_t),
    LONGEST_BACKLOG = 4 << 20,
    LEAST_WEIGHT_IN_BACKLOG = 1024,
    LARGEST_RECALLED = 4096
};
_Static_assert(sizeof(Note) == LINE, "a note is one cache line");

/* The sender's record of a piece of its region: a note or a slot. */
struct Parcel {
    int64_t offset;
    size_t size;
    Parcel *slot; /* of a note that is on its way */
    uint64_t serial, stream;
    int neighbour;
    Parcel *next;
};

typedef struct {
    Parcel *ready, *given_back; /* the second have no pages behind them */
    long users;
} SizeClass;

typedef struct {
    Parcel *blank; /* the note that this neighbour is watching */
    Note *watched, *unexpected, **unexpected_end;
    Expectation *expected, **expected_end;
    uint32_t posted[COUNTERS];
    _Atomic uint32_t *started_here, *started_there;
} Neighbour;

struct Mailbox {
    Segment *segment;
    char *base;
    int size;
    bool revoked;
    int64_t top, end;
    size_t room;
    uint64_t serial;
    Neighbour *neighbours;
    Parcel *spare_notes, *unread, **unread_end;
    SizeClass classes[SIZE_CLASSES];
};

int mailbox_size(const Mailbox *self) { return self->size; }
size_t mailbox_room(const Mailbox *self) { return self->room; }
bool mailbox_is_revoked(const Mailbox *self) { return self->revoked; }
char *mailbox_address(const Mailbox *self, int64_t offset) { return self->base + offset; }
static Note *note_at(const Mailbox *self, int64_t offset) { return (Note *)(self->base + offset); }

static void push(Parcel **list, Parcel *parcel) {
    parcel->next = *list;
    *list = parcel;
}

static Parcel *pop(Parcel **list) {
    Parcel *parcel = *list;
    if (parcel) *list = parcel->next;
    return parcel;
}

/* Rounds `*size` up by at most an eighth. */
static SizeClass *class_of(Mailbox *self, size_t *size) {
    const size_t lines = *size ? (*size - 1) / LINE : 0;
    const int shift = lines < 16 ? 0 : 60 - __builtin_clzll(lines);
    *size = (((lines >> shift) + 1) << shift) * LINE;
    return &self->classes[8 * shift + (int)(lines >> shift)];
}

static bool reserve(Mailbox *self, int64_t offset, size_t size) {
    if (size > self->room || segment_reserve(self->segment, offset, size)) return false;
    self->room -= size;
    return true;
}

static void give_back(Mailbox *self, SizeClass *class) {
    while (class->ready && class->ready->size >= LARGE_SLOT) {
        Parcel *slot = pop(&class->ready);
        if (!segment_give_back(self->segment, slot->offset, slot->size)) self->room += slot->size;
        push(&class->given_back, slot);
    }
}

static Parcel *new_parcel(int64_t offset, size_t size) {
    Parcel *parcel = malloc(sizeof *parcel);
    if (parcel) *parcel = (Parcel){.offset = offset, .size = size};
    return parcel;
}

static Parcel *grow(Mailbox *self, size_t size) {
    const int64_t alignment = size >= LARGE_SLOT ? 4096 : LINE;
    const int64_t offset = (self->top + alignment - 1) / alignment * alignment;
    if (offset + (int64_t)size > self->end || !reserve(self, offset, size)) return NULL;
    self->top = offset + (int64_t)size;
    return new_parcel(offset, size);
}

static Parcel *new_slot(Mailbox *self, SizeClass *class, size_t size) {
    if (!class->given_back) return grow(self, size);
    return reserve(self, class->given_back->offset, size) ? pop(&class->given_back) : NULL;
}

static void append_unread(Mailbox *self, Parcel *note) {
    note->next = NULL;
    *self->unread_end = note;
    self->unread_end = &note->next;
}

static Receipt receipt_of(const Mailbox *self, const Parcel *note) {
    return (Receipt){.note = note_at(self, note->offset), .serial = note->serial};
}

void mailbox_reclaim(Mailbox *self) { mailbox_reclaim_older(self, 0); }

void mailbox_reclaim_older(Mailbox *self, uint64_t fresh) {
    const Parcel *first_kept = NULL;
    for (int kept = 0; self->unread && self->unread != first_kept && kept < MOST_UNREAD_SCANNED;) {
        Parcel *note = pop(&self->unread);
        if (!self->unread) self->unread_end = &self->unread;
        if (note->serial + fresh > self->serial || !is_acknowledged(receipt_of(self, note))) {
            if (!kept++) first_kept = note;
            append_unread(self, note);
            continue;
        }
        atomic_store_explicit(&note_at(self, note->offset)->posted, 0, memory_order_relaxed);
        push(&self->spare_notes, note);
        if (!note->slot) continue;
        SizeClass *class = class_of(self, &note->slot->size);
        push(&class->ready, note->slot);
        if (note->slot->size <= LARGEST_RECALLED)
            recall_lines(mailbox_address(self, note->slot->offset), note->slot->size);
        if (!class->users) give_back(self, class);
    }
}

void mailbox_count_user(Mailbox *self, size_t bytes, int change) {
    SizeClass *class = class_of(self, &bytes);
    if ((class->users += change) > 0) return;
    mailbox_reclaim(self);
    give_back(self, class);
}

Parcel *mailbox_take(Mailbox *self, size_t bytes, int64_t *offset) {
    SizeClass *class = class_of(self, &bytes);
    if ((offset && !class->ready) || !self->spare_notes) mailbox_reclaim(self);
    Parcel *slot = !offset ? NULL : class->ready ? pop(&class->ready) : new_slot(self, class, bytes);
    if (offset && !slot) {
        for (int k = 0; k < SIZE_CLASSES; k++) give_back(self, &self->classes[k]);
        slot = new_slot(self, class, bytes);
    }
    if (!self->spare_notes) self->room += LINE; /* only the system limits the notes */
    Parcel *note = self->spare_notes ? pop(&self->spare_notes) : grow(self, LINE);
    if (!note) {
        if (slot) push(&class->ready, slot);
        return NULL;
    }
    note->slot = slot;
    if (offset) *offset = slot ? slot->offset : -1;
    return note;
}

/* The taken note becomes the neighbour's next blank one, and the one it has been watching is filled in. */
void mailbox_post(Mailbox *self, int neighbour, Parcel *taken, const Note *contents, Receipt *receipt) {
    Parcel *parcel = self->neighbours[neighbour].blank;
    Note *note = note_at(self, parcel->offset);
    self->neighbours[neighbour].blank = taken;
    parcel->slot = taken->slot;
    parcel->serial = ++self->serial;
    parcel->stream = contents->stream;
    parcel->neighbour = neighbour;
    taken->slot = NULL;
    note->stream = contents->stream;
    note->signature = contents->signature;
    note->bytes = contents->bytes;
    note->slot = contents->slot;
    note->next = (uint64_t)taken->offset;
    atomic_store_explicit(&note->posted, parcel->serial, memory_order_release);
    append_unread(self, parcel);
    uint32_t *posted = &self->neighbours[neighbour].posted[parcel->stream % COUNTERS];
    const uint32_t turn = parcel->stream & UNCOUNTED_STREAM ? 0 : ++*posted;
    if (receipt) *receipt = (Receipt){note, parcel->serial, turn};
}

Receipt mailbox_backlog(const Mailbox *self, int neighbour, uint64_t stream, size_t bytes) {
    Receipt last = {0};
    for (const Parcel *each = self->unread; each; each = each->next) {
        const Receipt receipt = receipt_of(self, each);
        if (each->stream != stream || each->neighbour != neighbour || is_acknowledged(receipt)) continue;
        bytes += receipt.note->bytes + LEAST_WEIGHT_IN_BACKLOG;
        if (receipt.serial > last.serial) last = receipt;
    }
    return bytes > LONGEST_BACKLOG ? last : (Receipt){0};
}

bool mailbox_is_expected(const Mailbox *self, int neighbour, uint64_t stream, Receipt receipt) {
    const _Atomic uint32_t *started = &self->neighbours[neighbour].started_there[stream % COUNTERS];
    return (int32_t)(atomic_load_explicit(started, memory_order_relaxed) - receipt.turn) >= 0;
}

void mailbox_expect(Mailbox *self, int neighbour, Expectation *expectation) {
    Neighbour *from = &self->neighbours[neighbour];
    Note **link = &from->unexpected;
    expectation->note = NULL;
    if (!(expectation->stream & UNCOUNTED_STREAM)) {
        if (self->revoked) return;
        _Atomic uint32_t *started = &from->started_here[expectation->stream % COUNTERS];
        atomic_store_explicit(started, atomic_load_explicit(started, memory_order_relaxed) + 1, memory_order_relaxed);
    }
    while (*link && (*link)->stream != expectation->stream) link = &(*link)->next_unexpected;
    expectation->note = *link;
    expectation->next = NULL;
    if (!*link) {
        *from->expected_end = expectation;
        from->expected_end = &expectation->next;
    } else if (!(*link = (*link)->next_unexpected))
        from->unexpected_end = link;
}

static void sort_notes(Mailbox *self, Neighbour *from, bool all) {
    while ((all || from->expected) && atomic_load_explicit(&from->watched->posted, memory_order_acquire)) {
        Note *note = from->watched;
        Expectation **link = &from->expected;
        from->watched = note_at(self, (int64_t)note->next);
        while (*link && (*link)->stream != note->stream) link = &(*link)->next;
        if (*link) {
            (*link)->note = note;
            if (!(*link = (*link)->next)) from->expected_end = link;
        } else {
            note->next_unexpected = NULL;
            *from->unexpected_end = note;
            from->unexpected_end = &note->next_unexpected;
        }
    }
}

void mailbox_collect(Mailbox *self, int neighbour) { sort_notes(self, &self->neighbours[neighbour], false); }

Note *mailbox_find(Mailbox *self, int neighbour, uint64_t stream, uint64_t latest) {
    Neighbour *from = &self->neighbours[neighbour];
    Note **link = &from->unexpected;
    sort_notes(self, from, true);
    while (*link && (*link)->stream != stream) link = &(*link)->next_unexpected;
    Note *note = *link;
    if (!note || note->signature > latest) return NULL;
    if (!(*link = note->next_unexpected)) from->unexpected_end = link;
    return note;
}

int mailbox_open(Mailbox **made, Segment *segment, int rank, int size, size_t room) {
    Mailbox *self = *made = calloc(1, sizeof *self);
    if (rank < 0 || rank >= size) return EINVAL;
    if (!self || !(self->neighbours = calloc((size_t)size, sizeof(Neighbour)))) return ENOMEM;
    const int64_t region = (int64_t)segment->size / size, start = rank * region, lines = 2 * size + SPARE_NOTES;
    self->segment = segment;
    self->base = segment->base;
    self->size = size;
    self->room = room;
    self->top = start + lines * LINE;
    self->end = start + region;
    self->unread_end = &self->unread;
    if (self->top > self->end || !reserve(self, start, (size_t)lines * LINE)) return ENOSPC;
    for (int k = 0; k < size; k++) {
        Neighbour *other = &self->neighbours[k];
        if (!(other->blank = new_parcel(start + k * LINE, LINE))) return ENOMEM;
        other->watched = note_at(self, k * region + rank * LINE);
        other->unexpected_end = &other->unexpected;
        other->expected_end = &other->expected;
        other->started_here = (_Atomic uint32_t *)mailbox_address(self, start + (size + k) * LINE);
        other->started_there = (_Atomic uint32_t *)mailbox_address(self, k * region + (size + rank) * LINE);
    }
    for (int64_t line = 2 * size; line < lines; line++) {
        Parcel *note = new_parcel(start + line * LINE, LINE);
        if (!note) return ENOMEM;
        push(&self->spare_notes, note);
    }
    return 0;
}

static void free_parcels(Parcel *list, bool with_slots) {
    for (Parcel *parcel; (parcel = pop(&list)); free(parcel))
        if (with_slots) free(parcel->slot);
}

void mailbox_close(Mailbox *self) {
    if (!self) return;
    for (int k = 0; k < SIZE_CLASSES; k++) {
        free_parcels(self->classes[k].ready, false);
        free_parcels(self->classes[k].given_back, false);
    }
    free_parcels(self->spare_notes, false);
    free_parcels(self->unread, true);
    for (int k = 0; k < self->size; k++) free(self->neighbours[k].blank);
    free(self->neighbours);
    free(self);
}

void mailbox_revoke(Mailbox *self) {
    self->revoked = true;
    for (Neighbour *from = self->neighbours; from < self->neighbours + self->size; from++) {
        Expectation **link = &from->expected;
        while (*link)
            if ((*link)->stream & UNCOUNTED_STREAM)
                link = &(*link)->next;
            else
                *link = (*link)->next;
        from->expected_end = link;
    }
}
