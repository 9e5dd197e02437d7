/* The one executor. A round of an exchange sends one message to each peer and receives one from each:
 *
 *     start:   pack and send each outgoing leg, then copy what stays on this rank, or put it aside if it overlaps
 *     poll:    unpack each incoming leg that has landed, until all legs are done
 *     finish:  write what had to wait, add what stays on this rank, and fill
 *
 * A leg goes through the mailbox or by a persistent MPI request. Either way its message carries a signature, so ranks
 * that disagree about the exchange get an error and not each other's bytes. After a fault the other legs run on,
 * which keeps the stream in step for the next round. An exchange holds no address of an array: each start gives them.
 */
#pragma once
#include "adaptive_pack.h"
#include "mailbox.h"

typedef struct Exchange Exchange;

/* Work on a buffer: a program, or else something that only the caller can run, or else nothing. */
typedef struct {
    const Program *program;
    void *foreign;
} Task;

/* An MPI request, and the buffer that it moves. That ends with the signature. */
typedef struct {
    void *request;
    char *buffer;
    ptrdiff_t bytes;
} Message;

typedef enum { LEG_DONE, LEG_AWAITED, LEG_LANDED } LegState;

/* The caller sets the fields up to `state`, and zeroes the rest. */
typedef struct {
    int peer, neighbour; /* `neighbour` is the peer's place in the mailbox, or -1 to go by `message` */
    ptrdiff_t bytes;
    Task task;  /* packs or unpacks */
    Task relay; /* carries the signature to or from a message that the processor cannot reach */
    Message message;
    LegState state;
    Expectation expectation;
    Receipt older, newer;
    unsigned vain_polls;
    StoreTrials trials;
    bool interleaved, packed; /* `packed` ahead of sending, into `slot` of `parcel` if by mailbox */
    Parcel *parcel;
    int64_t slot;
} Leg;

typedef enum { CALLER_FAILED, PEER_FAILED, WRONG_SIGNATURE, NO_ROOM, REVOKED } Fault;

/* What the executor needs of its caller. A negative result is a failure, after which `fail` is called. */
typedef struct {
    int (*start)(void *request), (*test)(void *request); /* a test gives 1 if the request is over */
    int (*run_foreign)(Exchange *, void *foreign, char *buffer, ptrdiff_t bytes);
    int64_t (*spill)(Exchange *, const Leg *);     /* sends by MPI what the mailbox has no room for; gives the tag */
    int (*fetch)(Exchange *, Leg *, const Note *); /* sets the leg's `message` to the receive of such a send */
    void (*fail)(Exchange *, int peer, Fault);     /* `peer` is -1 for work on this rank */
    void *(*unlock)(void), (*relock)(void *);      /* around a long copy, so that other threads may run */
} Caller;

/* What comes with each start. Rounds of one `stream` match in order, and must have the same `signature`. */
typedef struct {
    char *const *arrays;
    uint64_t stream, signature;
    bool runs_ahead; /* its sends may lead their receives by some megabytes, and not just by one round */
} Round;

struct Exchange {
    const Caller *caller;
    Mailbox *mailbox; /* or NULL */
    Leg *legs;        /* the sends, then the receives */
    ptrdiff_t sends, count;
    Task before; /* runs before any message starts: a GPU packs them all here */
    Task at_start, before_unpacking, at_end;
    Message staging;     /* their buffer, with no request */
    bool waits_to_write; /* unpack at the finish, in the order of the peers, so that sums repeat bit for bit */

    Round round;
    bool held, discarded; /* set by the caller: this round writes nothing for now, or nothing more at all */
    bool failed, spoiled; /* `spoiled` if `before` failed, so that the peers must not trust our messages */
    bool interleaved;     /* `at_start` and some sends read the source together */
};

/* Open it once the fields up to `round` are set, and close it when no round is under way. */
void exchange_open(Exchange *);
void exchange_close(Exchange *);

/* None of them waits for another rank. Poll until that gives true; `failed` then holds after the finish. */
void exchange_start(Exchange *, const Round *);
bool exchange_poll(Exchange *);
void exchange_finish(Exchange *);
