/* System V segments need no name, descriptor or room in /dev/shm, and vanish with their last user. */
#include "lane.h"

#include <errno.h>
#include <string.h>

/* Small chunks let the two copies overlap. Segments are few (4,096 a host by default), so take a share. */
enum { CHUNK_BYTES = 16384, MOST_LANES = 64, MOST_BYTES = 128 << 20, ALIGNMENT = 128 };
enum { FEWEST_NONTEMPORAL_BYTES = 8192, LARGEST_CACHED_LANE = 65536, RECALLED_AHEAD = 2048 };

static _Atomic size_t live_lanes, live_bytes;

static size_t aligned(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static _Atomic uint64_t *log_of(Lane *lane, uint64_t round) {
    return (_Atomic uint64_t *)((char *)(lane->header + 1) + round % 2 * lane->log_bytes);
}

static char *slot_of(Lane *lane, uint64_t slot) {
    return (char *)(lane->header + 1) + 2 * lane->log_bytes + slot * lane->slot_bytes;
}

bool lane_enter(Lane *lane, uint64_t round) {
    if (!atomic_load(&lane->header->joined)) return false;
    atomic_store(&lane->header->rounds_read, round - 1);
    atomic_store(&lane->header->first_round, round);
    return true;
}

void lane_begin_writing(Lane *lane, uint64_t round) {
    lane->slot = atomic_load(&lane->header->rounds_read) + 1 == round ? 0 : !lane->slot;
    lane->logged = 0;
    end_trial_round(&lane->trials, lane->storing);
    lane->storing = 0;
}

static void copy_in(Lane *lane, char *to, const char *from, size_t bytes) {
    if (bytes < FEWEST_NONTEMPORAL_BYTES || lane->size <= LARGEST_CACHED_LANE) return (void)memcpy(to, from, bytes);
    lane->storing += copy_for_trial(&lane->trials, to, from, bytes);
}

/* Small partitions mostly come in order, and each would wait for lines that the receiver has had. */
static void recall_ahead(Lane *lane, uint64_t round, size_t begin, size_t end) {
    if (end + RECALLED_AHEAD <= lane->size)
        recall_lines(slot_of(lane, lane->slot) + begin + RECALLED_AHEAD, end - begin);
    const size_t entry = lane->logged + RECALLED_AHEAD / 64;
    if (entry < lane->log_length) recall_lines((const char *)(log_of(lane, round) + entry), 1);
}

/* An entry is the slot, the end and the beginning, in 1, 31 and 32 bits. */
void lane_write(Lane *lane, uint64_t round, const char *data, size_t begin, size_t end) {
    _Atomic uint64_t *log = log_of(lane, round);
    for (size_t stop; begin < end; begin = stop) {
        stop = end - begin > CHUNK_BYTES ? begin + CHUNK_BYTES : end;
        if (stop - begin < RECALLED_AHEAD) recall_ahead(lane, round, begin, stop);
        copy_in(lane, slot_of(lane, lane->slot) + begin, data + begin, stop - begin);
        const uint64_t entry = lane->slot << 63 | (uint64_t)stop << 32 | begin;
        atomic_store_explicit(log + lane->logged++, entry, memory_order_release);
    }
}

bool lane_read(Lane *lane, uint64_t round, char *data, size_t *begin, size_t *end) {
    _Atomic uint64_t *log = log_of(lane, round);
    const size_t first = lane->logged;
    for (; lane->logged < lane->log_length; lane->logged++) {
        const uint64_t entry = atomic_load_explicit(log + lane->logged, memory_order_acquire);
        const size_t from = (uint32_t)entry, to = entry >> 32 & INT32_MAX;
        if (from >= to || to > lane->size || (lane->logged > first && from != *end)) break;
        if (lane->logged == first) *begin = from;
        *end = to;
        lane->slot = entry >> 63;
    }
    if (lane->logged == first) return false;
    memcpy(data + *begin, slot_of(lane, lane->slot) + *begin, *end - *begin);
    for (size_t k = first; k < lane->logged; k++) atomic_store_explicit(log + k, 0, memory_order_relaxed);
    return true;
}

int lane_open(Lane *lane, size_t size, size_t partitions, uint64_t secret, int number) {
    *lane = (Lane){.size = size, .log_length = partitions + size / CHUNK_BYTES, .slot_bytes = aligned(size)};
    lane->trials.nontemporal = true;
    if (size > INT32_MAX || partitions < 1 || partitions > size) return EINVAL;
    if (number < 0 && (live_lanes >= MOST_LANES || live_bytes + size > MOST_BYTES)) return ENOSPC;
    lane->log_bytes = aligned(lane->log_length * sizeof(uint64_t));
    const size_t bytes = sizeof(LaneHeader) + 2 * (lane->log_bytes + lane->slot_bytes);
    const int error =
        number < 0 ? segment_create(&lane->segment, bytes) : segment_attach(&lane->segment, number, bytes);
    if (error) return error;
    lane->header = (LaneHeader *)lane->segment.base;
    live_lanes++;
    live_bytes += size;
    if (number < 0) lane->header->secret = secret;
    return lane->header->secret == secret ? 0 : EACCES;
}

void lane_close(Lane *lane) {
    if (!lane->segment.base) return;
    segment_close(&lane->segment);
    live_lanes--;
    live_bytes -= lane->size;
}
