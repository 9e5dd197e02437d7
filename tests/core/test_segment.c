#include "atomics.h"
#include "harness.h"

#include <errno.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 1 << 16, RANKS = 4, TURNS = 2000 }; /* a whole number of pages on any machine */

TEST(segments_share_one_budget_of_addresses) {
    Segment file, system_v, too_large;
    const size_t before = segments_addresses_left();
    CHECK(map_new_file(&file, 3 * PAGE) == 0 && segment_create(&system_v, PAGE) == 0);
    CHECK(segments_addresses_left() == before - 4 * PAGE);
    CHECK(map_new_file(&too_large, before - 3 * PAGE) == ENOMEM);
    segment_close(&file);
    segment_close(&system_v);
    segment_close(&system_v);
    CHECK(segments_addresses_left() == before);
}

TEST(segments_share_one_budget_of_pages) {
    Segment first, second;
    CHECK(map_new_file(&first, 4 * PAGE) == 0 && map_new_file(&second, 4 * PAGE) == 0);
    segments_limit_reserved(3 * PAGE);
    CHECK(segment_reserve(&first, PAGE, 2 * PAGE) == 0 && bytes_with_pages(&first) >= 2 * PAGE);
    CHECK(segment_reserve(&second, 0, 2 * PAGE) == ENOSPC && segments_reserved() == 2 * PAGE);
    CHECK(segment_give_back(&first, PAGE, PAGE) == 0 && segment_reserve(&second, 0, 2 * PAGE) == 0);
    segment_close(&second);
    CHECK(segments_reserved() == PAGE);
}

TEST(segment_is_attached_by_its_number_and_size) {
    Segment made, attached;
    CHECK(segment_create(&made, PAGE) == 0);
    CHECK(segment_attach(&attached, made.number, 2 * PAGE) == EINVAL);
    CHECK(segment_attach(&attached, made.number, PAGE) == 0);
    fill_pattern(made.base, PAGE, 1);
    segment_close(&made);
    CHECK(has_pattern(attached.base, PAGE, 1));
    segment_close(&attached);
    CHECK(segment_attach(&attached, made.number, PAGE) != 0);
}

TEST(segments_of_a_forked_child_are_its_own) {
    Segment file, system_v;
    int status;
    CHECK(map_new_file(&file, PAGE) == 0 && segment_reserve(&file, 0, PAGE) == 0);
    CHECK(segment_create(&system_v, PAGE) == 0);
    fill_pattern(file.base, PAGE, 1);
    fill_pattern(system_v.base, PAGE, 2);
    const pid_t child = fork();
    if (child == 0) {
        CHECK(has_pattern(file.base, PAGE, 1));
        fill_pattern(file.base, PAGE, 3);
        fill_pattern(system_v.base, PAGE, 4);
        CHECK(segment_give_back(&file, 0, PAGE) != 0);
        segment_close(&file);
        segment_close(&system_v);
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(has_pattern(file.base, PAGE, 1) && has_pattern(system_v.base, PAGE, 2));
}

static void open_reserve_and_close(int rank, void *common) {
    for (int turn = 0; turn < 50; turn++) {
        Segment own;
        CHECK(map_new_file(&own, PAGE) == 0);
        segment_reserve(common, (rank * 50 + turn) * PAGE, PAGE);
        segment_close(&own);
    }
}

TEST(segments_keep_their_budgets_among_threads) {
    Segment common;
    CHECK(map_new_file(&common, RANKS * 50 * PAGE) == 0);
    const size_t before = segments_addresses_left();
    segments_limit_reserved(70 * PAGE);
    on_ranks(RANKS, open_reserve_and_close, &common);
    CHECK(segments_addresses_left() == before);
    CHECK(segments_reserved() == 70 * PAGE && common.reserved == 70 * PAGE);
}

typedef struct {
    uint64_t wide;
    uint32_t narrow, lock, guarded;
} Counters;

static void count_up(int rank, void *shared) {
    Counters *counters = shared;
    for (int turn = 0; turn < TURNS; turn++) {
        fetch_and_apply(&counters->wide, 8, '+', 1ull << 32);
        fetch_and_apply(&counters->narrow, 4, '+', UINT64_MAX);
        WAIT_UNTIL(fetch_and_apply(&counters->lock, 4, 'r', 1) == 0);
        counters->guarded += (uint32_t)rank;
        fetch_and_apply(&counters->lock, 4, 'r', 0);
    }
}

TEST(atomics_lose_no_update_and_order_other_memory) {
    Counters counters = {.narrow = RANKS * TURNS + 5};
    on_ranks(RANKS, count_up, &counters);
    CHECK(fetch_and_apply(&counters.wide, 8, '=', 7) == (uint64_t)RANKS * TURNS << 32);
    CHECK(counters.wide == (uint64_t)RANKS * TURNS << 32 && counters.narrow == 5);
    CHECK(counters.guarded == TURNS * RANKS * (RANKS - 1) / 2);
}
