#include "harness.h"
#include "lane.h"

#include <errno.h>

enum { SECRET = 77, FIRST_ROUND = 3, ROUNDS = 40, MOST_PARTITIONS = 64 };

typedef struct {
    Lane sides[2];
    size_t partitions, each;
} Transfer;

static void send_rounds(Lane *lane, size_t partitions, size_t each, char *data) {
    WAIT_UNTIL(lane_enter(lane, FIRST_ROUND));
    for (uint64_t round = FIRST_ROUND; round < ROUNDS; round++) {
        size_t order[MOST_PARTITIONS] = {0};
        for (size_t k = 0; k < partitions; k++) {
            const ptrdiff_t other = random_below((ptrdiff_t)k + 1);
            order[k] = order[other];
            order[other] = k;
        }
        fill_pattern(data, lane->size, round);
        lane_begin_writing(lane, round);
        for (size_t k = 0; k < partitions; k++) lane_write(lane, round, data, order[k] * each, (order[k] + 1) * each);
        WAIT_UNTIL(lane_has_room(lane, round));
    }
}

static void receive_rounds(Lane *lane, char *data) {
    lane->header->joined = 1;
    WAIT_UNTIL(lane->header->first_round == FIRST_ROUND);
    for (uint64_t round = FIRST_ROUND; round < ROUNDS; round++) {
        size_t arrived = 0, begin, end;
        lane_begin_reading(lane);
        for (; arrived < lane->size; arrived += end - begin) WAIT_UNTIL(lane_read(lane, round, data, &begin, &end));
        CHECK(arrived == lane->size && has_pattern(data, lane->size, round));
        lane_end_reading(lane, round);
    }
}

static void send_or_receive(int rank, void *shared) {
    Transfer *transfer = shared;
    Lane *lane = &transfer->sides[rank];
    char *data = malloc(lane->size);
    rank ? receive_rounds(lane, data) : send_rounds(lane, transfer->partitions, transfer->each, data);
    free(data);
}

TEST(lane_delivers_each_round_whatever_the_order_of_its_partitions) {
    const size_t shapes[][2] = {{1, 1}, {64, 3}, {7, 1000}, {3, 40001}}; /* the last has several chunks a partition */
    for (size_t k = 0; k < sizeof shapes / sizeof *shapes; k++) {
        Transfer transfer = {.partitions = shapes[k][0], .each = shapes[k][1]};
        CHECK(lane_open(&transfer.sides[0], transfer.partitions * transfer.each, transfer.partitions, SECRET, -1) == 0);
        transfer.sides[1] = transfer.sides[0]; /* one mapping, for ThreadSanitizer */
        on_ranks(2, send_or_receive, &transfer);
        lane_close(&transfer.sides[0]);
    }
}

TEST(lane_lets_its_sender_run_one_round_ahead) {
    Lane sender, receiver;
    char data[100];
    size_t begin, end;
    CHECK(lane_open(&sender, 100, 2, SECRET, -1) == 0 && !lane_enter(&sender, 1));
    CHECK(lane_open(&receiver, 100, 2, SECRET, sender.segment.number) == 0);
    receiver.header->joined = 1;
    CHECK(lane_enter(&sender, 1) && !lane_read(&receiver, 1, data, &begin, &end));
    for (uint64_t round = 1; round <= 2; round++) {
        fill_pattern(data, 100, round);
        lane_begin_writing(&sender, round);
        lane_write(&sender, round, data, 0, 50);
        lane_write(&sender, round, data, 50, 100);
        CHECK(lane_has_room(&sender, round) == (round == 1));
    }
    for (uint64_t round = 1; round <= 2; round++) {
        lane_begin_reading(&receiver);
        CHECK(lane_read(&receiver, round, data, &begin, &end) && begin == 0 && end == 100);
        CHECK(has_pattern(data, 100, round));
        lane_end_reading(&receiver, round);
        CHECK(lane_has_room(&sender, 2));
    }
}

TEST(lane_refuses_a_wrong_secret_or_size) {
    Lane sender, other;
    CHECK(lane_open(&sender, 1000, 4, SECRET, -1) == 0);
    CHECK(lane_open(&other, 1000, 4, SECRET + 1, sender.segment.number) == EACCES);
    lane_close(&other);
    CHECK(lane_open(&other, 2000, 4, SECRET, sender.segment.number) == EINVAL);
    CHECK(lane_open(&other, 3, 4, SECRET, -1) == EINVAL && lane_open(&other, 1ull << 31, 4, SECRET, -1) == EINVAL);
}

TEST(lanes_are_limited_in_number_and_bytes) {
    static Lane lanes[65];
    CHECK(lane_open(&lanes[0], (128 << 20) + 1, 1, SECRET, -1) == ENOSPC);
    for (int k = 0; k < 65; k++) CHECK(lane_open(&lanes[k], 8, 1, SECRET, -1) == (k < 64 ? 0 : ENOSPC));
    lane_close(&lanes[64]);
    CHECK(lane_open(&lanes[64], 8, 1, SECRET, -1) == ENOSPC);
    lane_close(&lanes[0]);
    CHECK(lane_open(&lanes[64], 8, 1, SECRET, -1) == 0);
}
