/* Programs against a loop that moves one cell at a time. Each is built once, and run at several alignments. */
#include "adaptive_pack.h"
#include "harness.h"
#include "interleave.h"
#include "nontemporal.h"

#include <errno.h>

enum { MOST_MOVES = 6, ARRAYS = 4, MOST_AXES = 4 };

/* One end of a move: cell (i, j, ...) lies `i * stride[0] + j * stride[1] + ...` bytes after `first`. */
typedef struct {
    Place first;
    ptrdiff_t depth, length[MOST_AXES], stride[MOST_AXES];
} End;

/* The targets are arrays 0 and 1, and the sources 2 and 3. An end in the buffer has the base BUFFER. */
typedef struct {
    Operation operation;
    ptrdiff_t itemsize, count, array_bytes[ARRAYS], below_base[ARRAYS], buffer_bytes;
    End to[MOST_MOVES], from[MOST_MOVES];
    Box boxes[MOST_MOVES];
    Program program;
} Case;

/* The last block is the buffer. Each ends where its cells do, so that AddressSanitizer sees an overrun. */
typedef struct {
    char *blocks[ARRAYS + 1], *arrays[ARRAYS];
    size_t sizes[ARRAYS + 1];
    Bases bases;
} Memory;

static const ptrdiff_t SIZES[] = {[ADD_8] = 1,
                                  [ADD_16] = 2,
                                  [ADD_32] = 4,
                                  [ADD_64] = 8,
                                  [ADD_FLOAT] = 4,
                                  [ADD_DOUBLE] = 8,
                                  [ADD_LONG_DOUBLE] = sizeof(long double),
                                  [DRAIN_FLOAT] = 4,
                                  [DRAIN_DOUBLE] = 8};

#define EACH_NUMBER(X)                   \
    case ADD_8: X(uint8_t); break;       \
    case ADD_16: X(uint16_t); break;     \
    case ADD_32: X(uint32_t); break;     \
    case ADD_64: X(uint64_t); break;     \
    case ADD_FLOAT:                      \
    case DRAIN_FLOAT: X(float); break;   \
    case ADD_DOUBLE:                     \
    case DRAIN_DOUBLE: X(double); break; \
    case ADD_LONG_DOUBLE: X(long double); break;
#define UNALIGNED(type, address) ((struct __attribute__((packed, may_alias)) { type value; } *)(address))->value

static bool zeroes_source(Operation operation) {
    return operation == TAKE || operation == DRAIN_FLOAT || operation == DRAIN_DOUBLE;
}

static void move_cell(const Case *self, char *to, char *from) {
#define ADD(type)                                                             \
    for (ptrdiff_t at = 0; at < self->itemsize; at += SIZES[self->operation]) \
    UNALIGNED(type, to + at) = (type)(UNALIGNED(type, to + at) + UNALIGNED(type, from + at))
    switch (self->operation) {
        EACH_NUMBER(ADD)
    default: memcpy(to, from, (size_t)self->itemsize);
    }
    if (zeroes_source(self->operation)) memset(from, 0, (size_t)self->itemsize);
}

static ptrdiff_t cells_of(const End *end) {
    ptrdiff_t cells = 1;
    for (ptrdiff_t k = 0; k < end->depth; k++) cells *= end->length[k];
    return cells;
}

static char *cell_at(const Case *self, const End *end, ptrdiff_t cell, Bases bases) {
    if (end->first.base == BUFFER) return bases.buffer + end->first.offset + cell * self->itemsize;
    char *address = bases.arrays[end->first.base] + end->first.offset;
    for (ptrdiff_t k = end->depth - 1; k >= 0; cell /= end->length[k--])
        address += cell % end->length[k] * end->stride[k];
    return address;
}

static void run_naively(const Case *self, Bases bases) {
    for (ptrdiff_t k = 0; k < self->count; k++)
        for (ptrdiff_t cell = 0, cells = cells_of(&self->to[k]); cell < cells; cell++)
            move_cell(self, cell_at(self, &self->to[k], cell, bases), cell_at(self, &self->from[k], cell, bases));
}

/* Floats get small whole numbers, whose sums are exact in any order. */
static void allocate(Memory *memory, const Case *self, size_t misalignment) {
    for (int k = 0; k <= ARRAYS; k++) {
        const size_t skip = misalignment * (size_t)(k + 1) % 64;
        memory->sizes[k] = skip + (size_t)(k < ARRAYS ? self->array_bytes[k] : self->buffer_bytes);
        char *block = memory->blocks[k] = malloc(memory->sizes[k]);
        fill_pattern(block, memory->sizes[k], (uint64_t)k);
#define FILL(type)                                                    \
    for (size_t at = skip; at < memory->sizes[k]; at += sizeof(type)) \
    UNALIGNED(type, block + at) = (type)(block[at] & 127)
        if (self->operation >= ADD_FLOAT) switch (self->operation) {
                EACH_NUMBER(FILL)
            default: break;
            }
        if (k < ARRAYS) memory->arrays[k] = block + skip + self->below_base[k];
        memory->bases = (Bases){memory->arrays, block + skip};
    }
}

static void check_and_free(const Case *self, Memory *memory, size_t misalignment) {
    Memory expected;
    allocate(&expected, self, misalignment);
    run_naively(self, expected.bases);
    for (int k = 0; k <= ARRAYS; k++) {
        CHECK(memcmp(memory->blocks[k], expected.blocks[k], memory->sizes[k]) == 0);
        free(memory->blocks[k]);
        free(expected.blocks[k]);
    }
}

static void check_run(const Case *self, size_t misalignment) {
    Memory memory;
    allocate(&memory, self, misalignment);
    program_run(&self->program, memory.bases);
    check_and_free(self, &memory, misalignment);
}

/* Gives an end cells that no other has, after those of its base so far. */
static void place(Case *self, End *end, int base) {
    ptrdiff_t *used = base == BUFFER ? &self->buffer_bytes : &self->array_bytes[base], span = self->itemsize;
    end->first = (Place){base, *used - (base == BUFFER ? 0 : self->below_base[base])};
    for (ptrdiff_t k = 0; k < end->depth && base != BUFFER; k++) {
        const ptrdiff_t reach = end->stride[k] * (end->length[k] - 1);
        if (reach < 0) end->first.offset -= reach;
        span += labs(reach);
    }
    *used += base == BUFFER ? span * cells_of(end) : span;
}

static void add(Case *self, End to, int to_base, End from, int from_base) {
    place(self, &to, to_base);
    place(self, &from, from_base);
    self->to[self->count] = to;
    self->from[self->count++] = from;
    self->program.boxes = self->boxes;
    Box move = {.to = to.first, .from = from.first, .run = self->itemsize, .depth = (int)to.depth};
    for (ptrdiff_t k = to.depth - 1, packed = self->itemsize; k >= 0; packed *= to.length[k--])
        move.loops[k] = (Loop){.length = to.length[k],
                               to_base == BUFFER ? packed : to.stride[k],
                               from_base == BUFFER ? packed : from.stride[k]};
    CHECK(program_add(&self->program, self->operation, &move) == 0);
    CHECK(self->program.buffer_bytes == self->buffer_bytes);
}

/* Axes with gaps, reversed, in another order or, if cells may repeat, standing still. */
static End random_strides(End end, ptrdiff_t itemsize, bool repeats) {
    const ptrdiff_t steps[] = {1, 1, 1, 1, 1, 2, -1, -3, repeats ? 0 : 1};
    const ptrdiff_t shift = random_below(4) ? 0 : random_below(MOST_AXES);
    for (ptrdiff_t k = end.depth - 1, stride = itemsize; k >= 0; k--) {
        const ptrdiff_t axis = (k + shift) % end.depth, step = steps[random_below(9)];
        end.stride[axis] = step * stride;
        if (step) stride *= labs(step) * end.length[axis] + random_below(2);
    }
    return end;
}

static void make_random_case(Case *self, Operation operation) {
    const ptrdiff_t copied_sizes[] = {1, 2, 3, 4, 8, 12, 16, 24, 32};
    const bool adds = operation != COPY && operation != TAKE;
    *self = (Case){.operation = operation};
    self->itemsize = adds ? SIZES[operation] * (1 + random_below(2)) : copied_sizes[random_below(9)];
    self->below_base[0] = self->below_base[3] = self->itemsize * random_below(2); /* for negative offsets */
    End to = {0}, from = {0};
    for (ptrdiff_t k = 0, count = 1 + random_below(MOST_MOVES); k < count; k++) {
        if (k == 0 || random_below(3) == 0) { /* otherwise the same shape again, which may make a twin */
            to.depth = random_below(MOST_AXES + 1);
            for (ptrdiff_t axis = 0; axis < to.depth; axis++)
                to.length[axis] = 1 + random_below(axis == to.depth - 1 && random_below(3) == 0 ? 40 : 4);
            from = random_strides(to, self->itemsize, !zeroes_source(operation));
            to = random_strides(to, self->itemsize, adds);
        }
        const ptrdiff_t route = random_below(4);
        add(self, to, route == 0 ? BUFFER : (int)random_below(2), from, route == 1 ? BUFFER : 2 + (int)random_below(2));
    }
}

TEST(programs_match_a_naive_loop_on_random_boxes) {
    int twins = 0;
    for (uint64_t seed = 0; seed < 3300; seed++) {
        Case self;
        seed_random(seed);
        make_random_case(&self, (Operation)(seed % (DRAIN_DOUBLE + 1)));
        twins += self.program.count < self.count;
        check_run(&self, 0);
        check_run(&self, (size_t)random_below(64));
    }
    CHECK(twins > 100);
}

static End rows(ptrdiff_t count, ptrdiff_t row_stride, ptrdiff_t length, ptrdiff_t stride) {
    return (End){.depth = 2, .length = {count, length}, .stride = {row_stride, stride}};
}

TEST(programs_make_twins_only_of_boxes_with_the_same_bases) {
    Case self = {.operation = COPY, .itemsize = 8};
    const End column = rows(10, 80, 1, 8);
    add(&self, column, 0, column, 2);
    add(&self, column, 1, column, 2);
    add(&self, column, 0, column, 3);
    CHECK(self.program.count == 3);
    add(&self, column, 1, column, 2);
    CHECK(self.program.count == 3 && self.boxes[1].has_twin);
    check_run(&self, 5);
}

TEST(programs_copy_large_boxes_at_any_alignment) {
    const ptrdiff_t shapes[][2] = {
        {4, 1031}, {8, 515}, {16, 259}, {257, 17}, {4099, 3}}; /* a cell's bytes, cells a row */
    for (size_t k = 0; k < sizeof shapes / sizeof *shapes; k++) {
        const ptrdiff_t size = shapes[k][0], length = shapes[k][1];
        Case self = {.operation = COPY, .itemsize = size};
        const End source = rows((4 << 20) / (size * length) + 1, 2 * size * length + 4, length, 2 * size);
        add(&self, source, BUFFER, source, 2);
#ifdef __x86_64__
        CHECK(self.program.nontemporal);
#endif
        check_run(&self, 0);
        check_run(&self, k < 2 ? 3 : 8);
    }
}

TEST(nontemporal_copies_write_just_their_bytes) {
    char from[300], to[400], expected[400];
    fill_pattern(from, sizeof from, 1);
    for (size_t shift = 0; shift < 32; shift++)
        for (size_t bytes = 16; bytes < 200; bytes++) {
            fill_pattern(to, sizeof to, 2);
            fill_pattern(expected, sizeof to, 2);
            memcpy(expected + shift, from + bytes % 7, bytes);
            nontemporal_copy(to + shift, from + bytes % 7, (ptrdiff_t)bytes);
            CHECK(memcmp(to, expected, sizeof to) == 0);
        }
}

TEST(programs_fill_rows_from_one_cell) {
    for (ptrdiff_t size = 4; size <= 8; size += 4)
        for (ptrdiff_t length = 2; length < 50; length++) {
            Case self = {.operation = COPY, .itemsize = size};
            add(&self, rows(3, (length + length % 2) * size, length, size), 0,
                rows(3, length % 3 ? 0 : size, length, 0), 2);
            CHECK(self.boxes[0].run >= length * size);
            check_run(&self, (size_t)length);
        }
}

TEST(programs_refuse_too_many_cells) {
    Program program = {0};
    const Box huge = {.run = 8, .depth = 2, .loops = {{1ll << 40, 0, 0}, {1ll << 40, 0, 0}}};
    CHECK(program_add(&program, COPY, &huge) == EOVERFLOW);
    CHECK(program.count == 0 && program.buffer_bytes == 0);
}

TEST(interleaved_programs_do_what_each_does_alone) {
    enum { JOBS = 3 };
    for (uint64_t seed = 0; seed < 22; seed++) {
        Case cases[JOBS] = {{.operation = COPY, .itemsize = 64}};
        Memory memories[JOBS];
        Job jobs[JOBS];
        seed_random(seed);
        const End large = rows(1, 0, 8192 + random_below(100), 128);
        add(&cases[0], large, BUFFER, large, 2);
        for (int k = 0; k < JOBS; k++) {
            if (k) make_random_case(&cases[k], (Operation)random_below(DRAIN_DOUBLE + 1));
            allocate(&memories[k], &cases[k], seed);
            jobs[k] = (Job){&cases[k].program, memories[k].bases};
            CHECK(suits_interleaving(jobs[k].program) == (k == 0));
        }
        run_interleaved(jobs, JOBS);
        for (int k = 0; k < JOBS; k++) check_and_free(&cases[k], &memories[k], seed);
    }
}

/* Enough rounds for two trials, each of which packs in both ways. */
static void pack_rounds(int rank, void *shared) {
    const Case *self = shared;
    StoreTrials trials = {0};
    (void)rank;
    for (size_t round = 0; round < 150; round++) {
        Memory memory;
        allocate(&memory, self, round);
        adaptive_pack(&trials, &self->program, memory.bases);
        check_and_free(self, &memory, round);
    }
    CHECK(trials.rounds == 150);
}

TEST(threads_pack_with_one_program_in_either_way) {
    Case self = {.operation = COPY, .itemsize = 12};
    const End face = rows(30, 600, 21, 24);
    add(&self, face, BUFFER, face, 2);
    on_ranks(3, pack_rounds, &self);
}
