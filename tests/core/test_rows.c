#include "harness.h"
#include "indices.h"
#include "migration.h"
#include "program.h"

enum { ROWS = 300, TURNS = 200, RUN_START = 50, RUN_LENGTH = 40, WIDEST = 300 };

static char array[ROWS * WIDEST], buffer[TURNS * WIDEST], expected[ROWS * WIDEST];

TEST(listed_rows_are_gathered_and_added_in_turn) {
    static const int32_t runs[][2] = {{RUN_START, RUN_LENGTH}};
    int32_t rows[TURNS];
    for (ptrdiff_t width = 1; width <= WIDEST; width++) {
        for (int k = 0; k < TURNS; k++)
            rows[k] = k >= RUN_START && k < RUN_START + RUN_LENGTH ? k + 7 : (int32_t)random_below(ROWS);
        Box boxes[2], move = {.to = {BUFFER, 0}, .run = 1, .depth = 2, .list = {rows, runs, 1, false}};
        move.loops[0] = (Loop){TURNS, width, width, 0}, move.loops[1] = (Loop){width, 1, 1, 0};
        Program gather = {.boxes = boxes}, add = {.boxes = boxes + 1};
        CHECK(program_add(&gather, COPY, &move) == 0 && gather.buffer_bytes == TURNS * width);
        move.from = move.to, move.to = (Place){0, 0}, move.list.is_of_target = true;
        CHECK(program_add(&add, ADD_8, &move) == 0);

        fill_pattern(array, sizeof array, (uint64_t)width);
        memcpy(expected, array, sizeof array);
        const Bases bases = {(char *[]){array}, buffer};
        program_run(&gather, bases);
        for (int k = 0; k < TURNS; k++) CHECK(memcmp(buffer + k * width, array + rows[k] * width, (size_t)width) == 0);
        program_run(&add, bases);
        for (ptrdiff_t at = 0; at < TURNS * width; at++) {
            char *cell = &expected[rows[at / width] * width + at % width];
            *cell = (char)(*cell + buffer[at]);
        }
        CHECK(memcmp(array, expected, sizeof array) == 0);
    }
}

TEST(each_row_either_leaves_or_stays) {
    int64_t ranks[TURNS], leavers[TURNS];
    for (ptrdiff_t turn = 0; turn < 210; turn++) {
        const ptrdiff_t width = turn % 10, percent = turn / 10 * 5;
        for (int k = 0; k < TURNS; k++) ranks[k] = random_below(100) < percent;
        fill_pattern(array, sizeof array, (uint64_t)width);
        const ptrdiff_t count = find_leavers(ranks, TURNS, 0, leavers);
        char *left = buffer, *stayed = copy_listed_rows(buffer, array, width, leavers, count);
        CHECK(copy_other_rows(stayed, array, width, TURNS, leavers, count) == buffer + TURNS * width);
        for (int k = 0; k < TURNS; k++) {
            char **next = ranks[k] ? &left : &stayed;
            CHECK(memcmp(*next, array + k * width, (size_t)width) == 0);
            *next += width;
        }
    }
}

TEST(cyclic_indices_of_any_size_are_located_and_grouped_as_by_division) {
    enum { MOST_PARTS = 9 };
    int64_t indices[TURNS], parts[TURNS], numbers[TURNS];
    for (int turn = 0; turn < 620; turn++) {
        const int64_t size = ((int64_t)1 << turn / 10) + 3, length = 1 + (turn % 2) * random_below(40);
        const Deal deal = {size, 1 + random_below(MOST_PARTS), length, random_below(3) * random_below(500), NULL};
        for (int k = 0; k < TURNS; k++) indices[k] = (size - 1 - k * (size / TURNS) + k % 3 * length) % size;
        int32_t stops[MOST_PARTS] = {0}, grouped[TURNS], turns[TURNS], place = 0;
        CHECK(locate(&deal, indices, TURNS, parts, numbers) == TURNS);
        group_by_part(&deal, indices, TURNS, stops, grouped, turns);
        for (int64_t part = 0; part < deal.parts; part++) {
            int64_t skipped = 0;
            for (int64_t index = 0; index < deal.offset; index++) skipped += index / length % deal.parts == part;
            for (int k = 0; k < TURNS; k++) {
                const int64_t index = deal.offset + indices[k];
                if (index / length % deal.parts != part) continue;
                CHECK(parts[k] == part &&
                      numbers[k] == index / length / deal.parts * length + index % length - skipped);
                CHECK(turns[place] == k && grouped[place++] == (int32_t)numbers[k]);
            }
            CHECK(stops[part] == place);
        }
    }
}
