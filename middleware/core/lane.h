/* A lane copies `received[begin:end] = sent[begin:end]` between two ranks of a host, range by range in any order,
 * and round after round. It is the shared memory of one partitioned transfer.
 *
 * The sender copies a byte range into a slot and logs it (release); the receiver reads the entry (acquire),
 * copies the range out and clears the entry. Rounds alternate between two logs. A slot has room for all the
 * data, and the second is touched only by a sender that is a round ahead. */
#pragma once
#include "segment.h"
#include "store_trials.h"

#include <stdatomic.h>

typedef struct {
    uint64_t secret;
    _Atomic uint64_t joined;      /* by the receiver */
    _Atomic uint64_t first_round; /* that the sender put here; 0 until then */
    _Alignas(128) _Atomic uint64_t rounds_read;
    _Alignas(128) _Atomic uint64_t rounds_written;
} LaneHeader;

/* One side's own record. */
typedef struct {
    Segment segment;
    LaneHeader *header;
    size_t size, log_length, log_bytes, slot_bytes;
    size_t logged; /* entries that this side has written or read in its round */
    uint64_t slot; /* that holds this round */
    StoreTrials trials;
    double storing; /* the seconds of this round, if it is on trial */
} Lane;

/* The sender makes a lane with a negative `number`, and the receiver gives that lane's `segment.number`. In another
 * container, or once the sender has let go, the number may name some other segment, which `secret` tells apart.
 * Gives 0 or an `errno`; close it either way. */
int lane_open(Lane *, size_t size, size_t partitions, uint64_t secret, int number);
void lane_close(Lane *);

/* The sender. Rounds count from 1. If the receiver has joined, `lane_enter` says that the lane carries all rounds
 * from this one on. A round writes each partition once, and then stores its number in `rounds_written`. */
bool lane_enter(Lane *, uint64_t round);
void lane_begin_writing(Lane *, uint64_t round);
void lane_write(Lane *, uint64_t round, const char *data, size_t begin, size_t end);

/* Whether the round after `round` may begin. It reuses the log of the round before. */
static inline bool lane_has_room(Lane *lane, uint64_t round) { return lane->header->rounds_read + 1 >= round; }

/* The receiver sets `joined`, and reads the rounds from `first_round` on.
 * `lane_read` copies out the next logged ranges, as far as they are adjacent, or gives false. */
static inline void lane_begin_reading(Lane *lane) { lane->logged = 0; }
bool lane_read(Lane *, uint64_t round, char *data, size_t *begin, size_t *end);

static inline void lane_end_reading(Lane *lane, uint64_t round) {
    atomic_store_explicit(&lane->header->rounds_read, round, memory_order_release);
}
