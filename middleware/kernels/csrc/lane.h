/* Shared memory that carries the rounds of one partitioned transfer between two ranks of a host.
 *
 * Rounds alternate between two slots, each with room for all the data and a log of the byte ranges written.
 * The sender copies a range in and logs it (release); the receiver reads the entry (acquire) and clears it. */
#pragma once
#include "core.h"

#include <stdatomic.h>

enum { IDLE_POLLS_PER_PEER_CHECK = 256 };

typedef struct {
    uint64_t secret;
    _Atomic uint64_t joined;      /* by the receiver */
    _Atomic uint64_t first_round; /* that the sender put here; 0 until then */
    _Alignas(128) _Atomic uint64_t rounds_read;
} LaneHeader;

typedef struct {
    PyObject_HEAD
    LaneHeader *header;
    int segment;
    size_t size, log_length, log_bytes, slot_bytes;
    size_t logged; /* entries that this side has written or read in its round */
} Lane;

extern PyTypeObject *LaneType;

void lane_write(Lane *, uint64_t round, const char *data, size_t begin, size_t end);
bool lane_read(Lane *, uint64_t round, char *data, size_t *begin, size_t *end);
int lane_adopt(Lane **field, PyObject *lane, Py_ssize_t size);
