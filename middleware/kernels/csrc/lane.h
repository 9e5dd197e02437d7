/* Shared memory that carries the rounds of one partitioned transfer between two ranks of a host.
 *
 * The sender copies a byte range into a slot and logs it (release); the receiver reads the entry (acquire),
 * copies the range out and clears the entry. Rounds alternate between two logs. A slot has room for all the
 * data, and the second is touched only by a sender that is a round ahead. */
#pragma once
#include "../../core/segment.h"
#include "core.h"

#include <stdatomic.h>

enum { IDLE_POLLS_PER_PEER_CHECK = 256 };

typedef struct {
    uint64_t secret;
    _Atomic uint64_t joined;      /* by the receiver */
    _Atomic uint64_t first_round; /* that the sender put here; 0 until then */
    _Alignas(128) _Atomic uint64_t rounds_read;
    _Alignas(128) _Atomic uint64_t rounds_written;
} LaneHeader;

typedef struct {
    PyObject_HEAD
    Segment segment;
    LaneHeader *header;
    size_t size, log_length, log_bytes, slot_bytes;
    size_t logged; /* entries that this side has written or read in its round */
    uint64_t slot; /* that holds this round */
} Lane;

extern PyTypeObject *LaneType;

void lane_begin_writing(Lane *, uint64_t round);
void lane_write(Lane *, uint64_t round, const char *data, size_t begin, size_t end);
bool lane_read(Lane *, uint64_t round, char *data, size_t *begin, size_t *end);
int lane_adopt(Lane **field, PyObject *lane, Py_ssize_t size);
