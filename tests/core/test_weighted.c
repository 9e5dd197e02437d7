/* Weighted boxes against the formula, on the faces of a cube. */
#include "harness.h"
#include "program.h"

enum { SIDE = 140, CELL = sizeof(double), ROW = SIDE * CELL, PLANE = SIDE * ROW };

/* Two layers at the start of `axis` become `2 * value - their mirror image`, where the value has one stride. */
static Box wall(int axis, ptrdiff_t value_stride) {
    const ptrdiff_t strides[] = {PLANE, ROW, CELL};
    Box box = {.from_weight = -1, .with_weight = 2, .with = {1, 0}, .run = CELL, .depth = 3};
    for (int k = 0; k < 3; k++) {
        box.to.offset += k == axis ? 0 : 4 * strides[k];
        box.from.offset += (k == axis ? 3 : 4) * strides[k];
        box.loops[k] = k == axis ? (Loop){2, strides[k], -strides[k], 0}
                                 : (Loop){SIDE - 4, strides[k], strides[k], k == 2 - (axis == 2) ? value_stride : 0};
    }
    return box;
}

TEST(weighted_boxes_follow_their_formula_and_those_in_place_come_last) {
    for (ptrdiff_t value_stride = 0; value_stride <= CELL; value_stride += CELL) {
        double (*cube)[SIDE][SIDE] = malloc(SIDE * PLANE), values[SIDE];
        for (int k = 0; k < SIDE * SIDE * SIDE; k++) ((double *)cube)[k] = k % 1009;
        for (int k = 0; k < SIDE; k++) values[k] = k + 1;
        Box boxes[4], again = wall(2, 0);
        Program program = {.boxes = boxes};
        for (int axis = 0; axis < 3; axis++) {
            const Box move = wall(axis, value_stride);
            CHECK(program_add(&program, WEIGH_DOUBLE, &move) == 0);
        }
        again.from = (Place){1, 0}, again.with = again.to, again.from_weight = 3, again.with_weight = -1;
        for (Loop *loop = again.loops; loop < again.loops + 3; loop++) loop->from = 0, loop->with = loop->to;
        CHECK(program_add(&program, WEIGH_DOUBLE, &again) == 0);
        program_run(&program, (Bases){(char *[]){(char *)cube, (char *)values}, NULL});
        for (int layer = 0; layer < 2; layer++)
            for (int i = 4; i < SIDE; i++)
                for (int j = 4; j < SIDE; j++) {
                    const double twice = 2 * values[value_stride ? j - 4 : 0];
                    CHECK(cube[layer][i][j] == twice - cube[3 - layer][i][j]);
                    CHECK(cube[i][layer][j] == twice - cube[i][3 - layer][j]);
                    CHECK(cube[i][j][layer] == 3 - (twice - cube[i][j][3 - layer]));
                }
        free(cube);
    }
}

TEST(weighted_integers_wrap_at_any_alignment) {
    char bytes[1 + 3 * sizeof(uint16_t)];
    uint16_t cells[] = {0, 65535, 40000};
    memcpy(bytes + 1, cells, sizeof cells);
    Box box;
    Program program = {.boxes = &box};
    const Box move = {.to = {0, 0}, .from = {0, 2}, .with = {0, 4}, .from_weight = -1, .with_weight = 65535, .run = 2};
    CHECK(program_add(&program, WEIGH_16, &move) == 0);
    program_run(&program, (Bases){(char *[]){bytes + 1}, NULL});
    memcpy(cells, bytes + 1, sizeof cells);
    CHECK(cells[0] == 1 + 65536 - 40000);
}
