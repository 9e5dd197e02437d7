/* The executor on a ring of threads. Each rank fills the two ghost cells of a row from its neighbours. */
#include "exchange.h"
#include "harness.h"

enum { RANKS = 3, WIDTH = 700, ROUNDS = 200, MEGABYTE = 1 << 20 };

/* Stands for a persistent MPI request. A send is over once its receive has taken the bytes. */
typedef struct Wire {
    char buffer[WIDTH * sizeof(double) + 8];
    struct Wire *receiver;
    _Atomic bool started;
} Wire;

typedef struct {
    Exchange exchange;
    Leg legs[4];
    Box boxes[4];
    Program programs[4];
    int faults[REVOKED + 1];
} Rank;

static Segment segment;
static Mailbox *mailboxes[RANKS];
static Wire wires[RANKS][4];

static int start(void *request) {
    ((Wire *)request)->started = true;
    return 0;
}

static int test(void *request) {
    Wire *wire = request;
    if (!wire->receiver) return !wire->started;
    if (!wire->receiver->started) return 0;
    memcpy(wire->receiver->buffer, wire->buffer, sizeof wire->buffer);
    wire->receiver->started = false;
    return 1;
}

static void count_fault(Exchange *exchange, int peer, Fault fault) { (void)peer, ((Rank *)exchange)->faults[fault]++; }
static void *unlock(void) { return NULL; }
static void relock(void *lock) { (void)lock; }
static const Caller caller = {.start = start, .test = test, .fail = count_fault, .unlock = unlock, .relock = relock};

/* A row has four blocks: a ghost, two that are owned, and a ghost. Legs 0 and 2 go left, and 1 and 3 right.
 * Rank 0 and the last talk by message, and the others through the mailbox. */
static void open_rank(Rank *self, int rank, Operation store) {
    const ptrdiff_t blocks[] = {1, 2, 0, 3}, bytes = WIDTH * sizeof(double);
    *self =
        (Rank){.exchange = {.caller = &caller, .mailbox = mailboxes[rank], .legs = self->legs, .sends = 2, .count = 4}};
    self->exchange.waits_to_write = store != COPY;
    for (int k = 0; k < 4; k++) {
        const int peer = (rank + (k % 2 ? 1 : RANKS - 1)) % RANKS;
        const Place cells = {0, blocks[k] * bytes}, packed = {BUFFER, 0};
        const Box move = {.to = k < 2 ? packed : cells, .from = k < 2 ? cells : packed, .run = bytes};
        self->programs[k].boxes = &self->boxes[k];
        CHECK(program_add(&self->programs[k], k < 2 ? COPY : store, &move) == 0);
        self->legs[k] = (Leg){.peer = peer, .neighbour = peer, .bytes = bytes, .task.program = &self->programs[k]};
        if (abs(peer - rank) == 1) continue;
        self->legs[k].neighbour = -1;
        self->legs[k].message = (Message){&wires[rank][k], wires[rank][k].buffer, sizeof wires[rank][k].buffer};
        wires[rank][k].receiver = k < 2 ? &wires[peer][3 - k] : NULL;
    }
    exchange_open(&self->exchange);
}

static double value(int rank, int round, int cell) { return (rank + RANKS) % RANKS + 10. * round + 1e4 * cell; }

/* On new memory each time. Gives whether the ghosts hold what they should; they start as 1. */
static bool run_round(Rank *self, int rank, int round, uint64_t signature) {
    double *row = malloc(4 * WIDTH * sizeof *row);
    for (int k = 0; k < 4 * WIDTH; k++) row[k] = k < WIDTH || k >= 3 * WIDTH ? 1 : value(rank, round, k);
    char *arrays[] = {(char *)row};
    exchange_start(&self->exchange, &(Round){arrays, 7, signature, false});
    WAIT_UNTIL(exchange_poll(&self->exchange));
    const double before = self->exchange.waits_to_write;
    CHECK(!self->exchange.waits_to_write || row[0] == 1);
    exchange_finish(&self->exchange);
    bool right = true;
    for (int k = 0; k < WIDTH; k++)
        right &= row[k] == before + value(rank - 1, round, 2 * WIDTH + k) &&
                 row[3 * WIDTH + k] == before + value(rank + 1, round, WIDTH + k);
    free(row);
    return right;
}

static void with_mailboxes(void (*body)(int, void *), void *shared) {
    CHECK(map_new_file(&segment, RANKS * MEGABYTE) == 0);
    for (int rank = 0; rank < RANKS; rank++)
        CHECK(mailbox_open(&mailboxes[rank], &segment, rank, RANKS, MEGABYTE) == 0);
    on_ranks(RANKS, body, shared);
    for (int rank = 0; rank < RANKS; rank++) mailbox_close(mailboxes[rank]);
    segment_close(&segment);
}

static void run_rounds(int rank, void *store) {
    Rank self;
    open_rank(&self, rank, *(Operation *)store);
    for (int round = 0; round < ROUNDS; round++) CHECK(run_round(&self, rank, round, 5) && !self.exchange.failed);
    exchange_close(&self.exchange);
}

TEST(exchanges_copy_on_the_memory_of_each_start) { with_mailboxes(run_rounds, &(Operation){COPY}); }
TEST(exchanges_add_at_the_finish) { with_mailboxes(run_rounds, &(Operation){ADD_DOUBLE}); }

static void disagree_once(int rank, void *unused) {
    Rank self;
    (void)unused;
    open_rank(&self, rank, COPY);
    CHECK(!run_round(&self, rank, 0, rank == 0) && self.exchange.failed);
    CHECK(self.faults[WRONG_SIGNATURE] == (rank == 0 ? 2 : 1));
    CHECK(run_round(&self, rank, 1, 5) && !self.exchange.failed);
    exchange_close(&self.exchange);
}

TEST(exchanges_refuse_another_signature_and_stay_in_step) { with_mailboxes(disagree_once, NULL); }

static void wait_for_a_failed_rank(int rank, void *unused) {
    Rank self;
    (void)unused;
    if (rank != 1) return;
    open_rank(&self, rank, COPY);
    mailbox_revoke(mailboxes[rank]);
    CHECK(!run_round(&self, rank, 0, 5) && self.faults[REVOKED] == 2);
    exchange_close(&self.exchange);
}

TEST(exchanges_end_when_the_mailbox_is_revoked) { with_mailboxes(wait_for_a_failed_rank, NULL); }
