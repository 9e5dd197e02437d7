/* Messages between the ranks of one host, through a file that they all map.
 *
 * Each rank allocates only in its own region of the file, so nothing here is collective. A sender packs
 * into a slot and posts a note; the receiver unpacks from that slot and acknowledges the note. The notes
 * from one rank to another form a list that cannot fill up, so posting never waits for the receiver. */
#pragma once
#include "core.h"

#include <stdatomic.h>

typedef struct Mailbox Mailbox;
typedef struct Parcel Parcel;

/* One cache line of shared memory. Offsets count from the start of the file. */
typedef struct Note {
    _Atomic uint64_t posted;       /* the sender's serial number, or 0 while the note is blank */
    _Atomic uint64_t acknowledged; /* the last serial number that a receiver was done with */
    uint64_t stream, signature, bytes;
    int64_t slot;  /* where the data is; or -1 - tag, if there was no room and an MPI message carries it */
    uint64_t next; /* where the next note to this receiver will be */
    struct Note *next_unexpected; /* the receiver's own */
} Note;

/* A receive, matched with the notes of its stream in order. */
typedef struct Expectation {
    uint64_t stream;
    Note *note;
    struct Expectation *next;
} Expectation;

typedef struct {
    Note *note;
    uint64_t serial;
} Receipt;

static inline bool is_acknowledged(Receipt receipt) {
    return !receipt.note || atomic_load_explicit(&receipt.note->acknowledged, memory_order_acquire) >= receipt.serial;
}

static inline void acknowledge(Note *note) {
    atomic_store_explicit(&note->acknowledged, atomic_load_explicit(&note->posted, memory_order_relaxed),
                          memory_order_release);
}

extern PyTypeObject *MailboxType;

int mailbox_size(const Mailbox *);
bool mailbox_is_revoked(const Mailbox *); /* then nothing is received any more */
char *mailbox_address(const Mailbox *, int64_t offset);

/* Large slots go back to the system when nothing bound needs their size. */
void mailbox_count_user(Mailbox *, size_t bytes, int change);

/* `*slot` is negative if there is no room. NULL, with an exception, if there is none even for a note. */
Parcel *mailbox_take(Mailbox *, size_t bytes, int64_t *slot);
Receipt mailbox_post(Mailbox *, int neighbour, Parcel *, const Note *contents);
void mailbox_reclaim(Mailbox *);

void mailbox_expect(Mailbox *, int neighbour, Expectation *);
void mailbox_collect(Mailbox *, int neighbour);

