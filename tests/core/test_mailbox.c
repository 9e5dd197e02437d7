#include "harness.h"
#include "mailbox.h"

#include <errno.h>

enum { MOST_RANKS = 4, STREAMS = 40, ROUNDS = 30, MEGABYTE = 1 << 20 };

static Segment segment;
static Mailbox *boxes[MOST_RANKS];

static void open_mailboxes(int size, size_t region, size_t room) {
    CHECK(map_new_file(&segment, (size_t)size * region) == 0);
    for (int rank = 0; rank < size; rank++) CHECK(mailbox_open(&boxes[rank], &segment, rank, size, room) == 0);
}

static void close_mailboxes(void) {
    for (int rank = 0; rank < MOST_RANKS; rank++) mailbox_close(boxes[rank]);
    memset(boxes, 0, sizeof boxes); /* so that LeakSanitizer finds what is left */
    segment_close(&segment);
}

/* The signature is the key of the contents. */
static Receipt post(int from, int to, uint64_t stream, size_t bytes, uint64_t key) {
    Note note = {.stream = stream, .signature = key, .bytes = bytes};
    Parcel *parcel = mailbox_take(boxes[from], bytes, &note.slot);
    CHECK(parcel);
    if (note.slot >= 0) fill_pattern(mailbox_address(boxes[from], note.slot), bytes, key);
    Receipt receipt;
    mailbox_post(boxes[from], to, parcel, &note, &receipt);
    return receipt;
}

/* Gives the slot that the message was in. */
static int64_t complete(int to, int from, Expectation *expectation, uint64_t key) {
    WAIT_UNTIL((mailbox_collect(boxes[to], from), expectation->note));
    Note *note = expectation->note;
    const int64_t slot = note->slot;
    CHECK(note->stream == expectation->stream && note->signature == key);
    CHECK(slot < 0 || has_pattern(mailbox_address(boxes[to], slot), note->bytes, key));
    acknowledge(note);
    return slot;
}

static int64_t receive(int to, int from, uint64_t stream, uint64_t key) {
    Expectation expectation = {.stream = stream};
    mailbox_expect(boxes[to], from, &expectation);
    return complete(to, from, &expectation, key);
}

static void send_many_unasked(int rank, void *count) {
    for (uint64_t k = 0; k < *(uint64_t *)count; k++)
        if (rank == 0)
            post(0, 1, 5, (size_t)random_below(300), k);
        else
            CHECK(receive(1, 0, 5, k) >= 0);
}

TEST(mailbox_keeps_the_order_of_a_stream) {
    open_mailboxes(2, 16 * MEGABYTE, 16 * MEGABYTE);
    on_ranks(2, send_many_unasked, &(uint64_t){10000});
    close_mailboxes();
}

static uint64_t key_of(int from, int to, int round, int stream) {
    return (uint64_t)(((round * STREAMS + stream) * MOST_RANKS + from) * MOST_RANKS + to);
}

/* Each rank takes the streams in an order of its own, and expects some messages only after it has sent. */
static void exchange_with_all(int rank, void *unused) {
    (void)unused;
    for (int round = 0; round < ROUNDS; round++) {
        Expectation expected[STREAMS][MOST_RANKS];
        const int shift = (int)random_below(STREAMS);
        for (int k = 0; k < STREAMS; k++)
            for (int peer = 0; peer < MOST_RANKS; peer++) {
                const int stream = (7 * k + shift) % STREAMS;
                const ptrdiff_t bytes = random_below(random_below(100) ? 500 : 200000);
                expected[stream][peer].stream = (uint64_t)stream;
                if (stream % 2) mailbox_expect(boxes[rank], peer, &expected[stream][peer]);
                post(rank, peer, (uint64_t)stream, (size_t)bytes, key_of(rank, peer, round, stream));
            }
        for (int stream = 0; stream < STREAMS; stream++)
            for (int peer = 0; peer < MOST_RANKS; peer++) {
                if (stream % 2 == 0) mailbox_expect(boxes[rank], peer, &expected[stream][peer]);
                CHECK(complete(rank, peer, &expected[stream][peer], key_of(peer, rank, round, stream)) >= 0);
            }
    }
}

TEST(mailbox_never_mixes_streams_or_senders) {
    open_mailboxes(MOST_RANKS, 64 * MEGABYTE, 64 * MEGABYTE);
    on_ranks(MOST_RANKS, exchange_with_all, NULL);
    close_mailboxes();
}

TEST(mailbox_reuses_a_slot_once_it_is_acknowledged) {
    open_mailboxes(2, MEGABYTE, MEGABYTE);
    const Receipt first = post(0, 1, 0, 1000, 1), second = post(0, 1, 0, 1000, 2);
    CHECK(first.note->slot != second.note->slot && !is_acknowledged(first));
    const int64_t slot = receive(1, 0, 0, 1);
    const size_t room = mailbox_room(boxes[0]);
    CHECK(is_acknowledged(first) && !is_acknowledged(second));
    for (uint64_t k = 0; k < 1000; k++) {
        post(0, 1, 1, 1000, k);
        CHECK(receive(1, 0, 1, k) == slot && is_acknowledged(first));
    }
    CHECK(mailbox_room(boxes[0]) == room && receive(1, 0, 0, 2) != slot);
    close_mailboxes();
}

TEST(mailbox_gives_back_a_large_slot_with_its_last_user) {
    open_mailboxes(2, 8 * MEGABYTE, 8 * MEGABYTE);
    const size_t room = mailbox_room(boxes[0]), reserved = segments_reserved();
    for (uint64_t turn = 0; turn < 2; turn++) {
        mailbox_count_user(boxes[0], MEGABYTE, 2);
        post(0, 1, 0, MEGABYTE, turn);
        CHECK(receive(1, 0, 0, turn) >= 0);
        mailbox_count_user(boxes[0], MEGABYTE, -1);
        const size_t pages = bytes_with_pages(&segment);
        CHECK(mailbox_room(boxes[0]) == room - MEGABYTE);
        mailbox_count_user(boxes[0], MEGABYTE, -1);
        CHECK(mailbox_room(boxes[0]) == room && segments_reserved() == reserved && bytes_with_pages(&segment) < pages);
    }
    close_mailboxes();
}

TEST(mailbox_tells_the_backlog_of_each_stream_and_receiver) {
    open_mailboxes(3, 8 * MEGABYTE, 8 * MEGABYTE);
    Receipt last;
    for (uint64_t k = 0; k < 3; k++) {
        CHECK(!mailbox_backlog(boxes[0], 1, 9, MEGABYTE).note);
        last = post(0, 1, 9, MEGABYTE, k);
    }
    CHECK(mailbox_backlog(boxes[0], 1, 9, MEGABYTE).serial == last.serial);
    CHECK(!mailbox_backlog(boxes[0], 2, 9, MEGABYTE).note && !mailbox_backlog(boxes[0], 1, 8, MEGABYTE).note);
    receive(1, 0, 9, 0);
    CHECK(!mailbox_backlog(boxes[0], 1, 9, MEGABYTE).note);
    close_mailboxes();
}

TEST(mailbox_tells_a_sender_that_its_receiver_has_started) {
    open_mailboxes(2, MEGABYTE, MEGABYTE);
    Expectation expectation = {.stream = 3};
    const Receipt first = post(0, 1, 3, 8, 1), second = post(0, 1, 3, 8, 2);
    CHECK(!mailbox_is_expected(boxes[0], 1, 3, first));
    mailbox_expect(boxes[1], 0, &expectation);
    CHECK(mailbox_is_expected(boxes[0], 1, 3, first) && !mailbox_is_expected(boxes[0], 1, 3, second));
    close_mailboxes();
}

TEST(mailbox_posts_notes_without_slots_when_its_room_is_spent) {
    open_mailboxes(2, MEGABYTE, 100000);
    for (uint64_t k = 0; k < 1000; k++) post(0, 1, 0, 32768, k);
    for (uint64_t k = 0; k < 1000; k++) CHECK((receive(1, 0, 0, k) >= 0) == (k < 2));
    post(0, 1, 0, 32768, 0);
    CHECK(receive(1, 0, 0, 0) >= 0);
    close_mailboxes();
}

TEST(mailbox_stays_inside_a_full_region_and_recovers) {
    open_mailboxes(2, 1 << 16, MEGABYTE);
    post(1, 0, 0, 1000, 7);
    uint64_t posted = 0;
    Note note = {.bytes = 0};
    for (Parcel *parcel; (parcel = mailbox_take(boxes[0], 0, &note.slot)); note.signature = ++posted) {
        Receipt receipt;
        mailbox_post(boxes[0], 1, parcel, &note, &receipt);
        CHECK((char *)(receipt.note + 1) <= segment.base + (1 << 16));
    }
    CHECK(posted > 256 && receive(0, 1, 0, 7) >= 0);
    for (uint64_t k = 0; k < posted; k++) receive(1, 0, 0, k);
    post(0, 1, 0, 64, 8);
    CHECK(receive(1, 0, 0, 8) >= 0);
    close_mailboxes();
}

TEST(mailbox_refuses_a_bad_rank_or_too_little_room) {
    CHECK(map_new_file(&segment, MEGABYTE) == 0);
    CHECK(mailbox_open(&boxes[0], &segment, 2, 2, MEGABYTE) == EINVAL);
    CHECK(mailbox_open(&boxes[1], &segment, 0, 2, 100) == ENOSPC);
    CHECK(mailbox_open(&boxes[2], &segment, 0, 1024, MEGABYTE) == ENOSPC);
    close_mailboxes();
}

TEST(mailbox_delivers_nothing_once_revoked) {
    open_mailboxes(2, MEGABYTE, MEGABYTE);
    Expectation before = {.stream = 0}, after = {.stream = 0};
    mailbox_expect(boxes[1], 0, &before);
    mailbox_revoke(boxes[1]);
    mailbox_expect(boxes[1], 0, &after);
    post(0, 1, 0, 8, 1);
    mailbox_collect(boxes[1], 0);
    CHECK(mailbox_is_revoked(boxes[1]) && !before.note && !after.note);
    close_mailboxes();
}

TEST(mailbox_finds_the_notes_of_a_stream_up_to_a_signature) {
    open_mailboxes(2, MEGABYTE, MEGABYTE);
    Expectation other = {.stream = 2};
    mailbox_expect(boxes[1], 0, &other);
    for (uint64_t key = 1; key <= 3; key++) post(0, 1, 1, 8, key), post(0, 1, 2, 8, 10 + key);
    for (uint64_t key = 1; key <= 2; key++) CHECK(mailbox_find(boxes[1], 0, 1, 2)->signature == key);
    CHECK(!mailbox_find(boxes[1], 0, 1, 2) && mailbox_find(boxes[1], 0, 1, 3) && !mailbox_find(boxes[1], 0, 1, 9));
    complete(1, 0, &other, 11);
    for (uint64_t key = 12; key <= 13; key++) receive(1, 0, 2, key);
    close_mailboxes();
}
