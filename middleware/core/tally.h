/* A tally gives every rank of a team `value[0] op value[1] op ...`, with the same bits, and tells all of them alike
 * whether they made the same call. Reductions, broadcasts, barriers and agreements are tallies.
 *
 * It takes hops. In a hop a rank sends what it has to some peers, and then folds what it hears in a fixed order.
 * The *opening* hops carry the signature, the flags and a small value. A large value follows in chunks, each of which
 * takes the two *bulk* hops: every rank folds one part of the chunk, and then sends that part to all. */
#pragma once
#include "combine.h"
#include "mailbox.h"
#include "store_trials.h"

enum { MOST_SMALL_BYTES = 1 << 14, MOST_PART_BYTES = 48 << 10 };

/* Every rank learns of a flag that any rank has. With DIFFERS or DECLINED there is no result. */
enum {
    TALLY_DIFFERS = 1,  /* the signatures are not all the same */
    TALLY_DECLINED = 2, /* some rank has a value that must go another way */
    TALLY_ASYNC = 4,    /* some rank does not wait here, so it cannot go another way */
    TALLY_FIRST_OWN_FLAG = 8,
    TALLY_OWN_FLAGS = 32, /* how many are left to the caller */
};

typedef enum { LINK_SEND, LINK_RECEIVE, LINK_OWN, END_OF_HOP } LinkKind;

/* The inputs of a hop are its receives and the rank's own value, in the order in which they are folded. */
typedef struct {
    int32_t kind;
    int32_t peer, neighbour; /* `neighbour` is the peer's place in the mailbox, or -1 to go by MPI */
    int32_t part;            /* of a chunk, in a bulk hop */
} Waypoint;

typedef struct {
    Waypoint to;
    bool awaited;
    Expectation expectation;
    void *request;    /* the MPI request that is under way, or NULL */
    uintptr_t handle; /* room for one */
    char *buffer;     /* of messages by MPI */
    const char *data; /* what has come */
    size_t bytes;
    StoreTrials trials;
} Link;

typedef struct Tally Tally;

/* What a tally needs of its caller. A negative result is a failure. */
typedef struct {
    int (*start)(Tally *, Link *, size_t bytes); /* sends or receives `buffer` by MPI, with the request in `handle` */
    int (*test)(void *request);                  /* gives 1 if it is over */
    /* For what the mailbox has no room for: the first gives the tag, and the second sets `request` and `data`. */
    int64_t (*spill)(Tally *, const Link *, const char *data, size_t bytes);
    int (*fetch)(Tally *, Link *, int64_t tag);
    void (*run_out_of_memory)(Tally *);
} TallyCaller;

/* What comes with each start. A small value is copied at once; a large one is read until the end. */
typedef struct {
    uint64_t signature, flags;
    Combine *combine;  /* or NULL, if only one rank has a value */
    const char *value; /* or NULL, on the other ranks */
    size_t bytes;
    char *room;  /* for the result, if the value is large */
    char *saved; /* or NULL. Each chunk of the room is copied here before it is written, so `value` may point here */
} Offer;

struct Tally {
    const TallyCaller *caller;
    Mailbox *mailbox;
    uint64_t stream;
    Link *links, *bulk, *end; /* the opening hops, then the bulk hops if there are any */
    int ranks;

    Offer offer;
    Link *hop, *hop_end; /* NULL once it is over */
    size_t chunk;        /* where it begins in a large value */
    size_t saved_bytes;
    uint64_t flags; /* of all ranks, at the end */
    char *result;
    size_t result_bytes;
    char *small; /* room for two small values */
};

/* Open it once `caller`, `mailbox`, `stream` and `ranks` are set; that gives 0 or ENOMEM. Close it either way, but
 * not while it is under way, and not after a failure, when MPI and the mailbox may still use its links. */
int tally_open(Tally *, const Waypoint *, size_t opening_count, size_t count);
void tally_close(Tally *);

/* Neither waits for another rank. Both give -1 for a failure, and a poll gives 1 at the end.
 * A rank that declines sends all its messages at the start, so the others do not need it again. */
int tally_start(Tally *, Offer);
int tally_poll(Tally *);

/* Gives the room its `saved` bytes back. The result, as far as it has come, goes on in their place. */
void tally_restore_room(Tally *);

static inline bool has_result(const Tally *self) { return !(self->flags & (TALLY_DIFFERS | TALLY_DECLINED)); }
