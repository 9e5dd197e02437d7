/* Messages between the ranks of one host, through a segment that they all map.
 *
 * Each rank allocates only in its own region of it, so nothing here is collective. A sender packs
 * into a slot and posts a note; the receiver unpacks from that slot and acknowledges the note. The notes
 * from one rank to another form a list that cannot fill up, so posting never waits for the receiver. */
#pragma once
#include "segment.h"

#include <stdatomic.h>

typedef struct Mailbox Mailbox;
typedef struct Parcel Parcel;

/* One cache line of shared memory. Offsets count from the start of the segment. */
typedef struct Note {
    _Atomic uint64_t posted;       /* the sender's serial number, or 0 while the note is blank */
    _Atomic uint64_t acknowledged; /* the last serial number that a receiver was done with */
    uint64_t stream, signature, bytes;
    int64_t slot;  /* where the data is; or -1 - tag, if there was no room and an MPI message carries it */
    uint64_t next; /* where the next note to this receiver will be */
    struct Note *next_unexpected; /* the receiver's own */
} Note;

/* In a stream with this bit, a sender cannot ask what is expected, and a revocation changes nothing. */
#define UNCOUNTED_STREAM (1ull << 63)

/* A receive, matched with the notes of its stream in order. */
typedef struct Expectation {
    uint64_t stream;
    Note *note;
    struct Expectation *next;
} Expectation;

/* The sender's proof of a posted note. */
typedef struct {
    Note *note;
    uint64_t serial;
    uint32_t turn; /* how many notes of like streams it has posted to that receiver, this one included */
} Receipt;

static inline bool is_acknowledged(Receipt receipt) {
    return !receipt.note || atomic_load_explicit(&receipt.note->acknowledged, memory_order_acquire) >= receipt.serial;
}

static inline void acknowledge(Note *note) {
    atomic_store_explicit(&note->acknowledged, atomic_load_explicit(&note->posted, memory_order_relaxed),
                          memory_order_release);
}

/* Rank `rank` of `size` may fill `room` bytes of its region. Gives 0 or an `errno`; close it either way. */
int mailbox_open(Mailbox **, Segment *, int rank, int size, size_t room);
void mailbox_close(Mailbox *);
void mailbox_revoke(Mailbox *);

int mailbox_size(const Mailbox *);
size_t mailbox_room(const Mailbox *);     /* that is left */
bool mailbox_is_revoked(const Mailbox *); /* then only uncounted streams are received */
char *mailbox_address(const Mailbox *, int64_t offset);

/* Large slots go back to the system when nothing bound needs their size. */
void mailbox_count_user(Mailbox *, size_t bytes, int change);

/* `*slot` is negative if there is no room. NULL if there is none even for a note. Without `slot`, only a note. */
Parcel *mailbox_take(Mailbox *, size_t bytes, int64_t *slot);

/* The receipt, if one is wanted, is written in place. A copy would read several fresh stores at once, and for that
 * the processor waits until all earlier ones are done, also those to lines that another core holds. */
void mailbox_post(Mailbox *, int neighbour, Parcel *, const Note *contents, Receipt *);

/* Takes back the notes that have been read, with their slots. The second leaves out the last `fresh` that were posted:
 * to look at one of those is to wait for a line that its receiver is polling. */
void mailbox_reclaim(Mailbox *), mailbox_reclaim_older(Mailbox *, uint64_t fresh);

/* The last note of a stream, if `bytes` more would put its sender too far ahead. Otherwise a blank receipt. */
Receipt mailbox_backlog(const Mailbox *, int neighbour, uint64_t stream, size_t bytes);

/* Whether the receiver has started the receive for that note, though it may not have looked since. */
bool mailbox_is_expected(const Mailbox *, int neighbour, uint64_t stream, Receipt);

void mailbox_expect(Mailbox *, int neighbour, Expectation *);
void mailbox_collect(Mailbox *, int neighbour);

/* For a stream that nobody expects: takes its oldest note, if one has come whose signature is at most `latest`. */
Note *mailbox_find(Mailbox *, int neighbour, uint64_t stream, uint64_t latest);
