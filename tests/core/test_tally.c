/* Tallies among threads, all of which hear each other at once. The first and the last talk by message. */
#include "harness.h"
#include "tally.h"

enum { RANKS = 4, ROUNDS = 60, ROOM = 4 << 20, LARGE = 70001 };

/* Stands for MPI between two ranks. A send is over once its receive has taken the bytes. */
typedef struct {
    _Atomic(Link *) send;
    size_t bytes;
} Wire;

typedef struct {
    Link *link;
    Wire *wire;
} Posted;

static Segment segment;
static Mailbox *mailboxes[RANKS];
static Wire wires[RANKS];
static _Thread_local Posted posted[2];
static _Thread_local int my_rank;

static int start(Tally *tally, Link *link, size_t bytes) {
    const bool sends = link->to.kind == LINK_SEND;
    (void)tally;
    posted[sends] = (Posted){link, &wires[sends ? link->to.peer : my_rank]};
    link->handle = (uintptr_t)&posted[sends];
    if (sends) posted[sends].wire->bytes = bytes, posted[sends].wire->send = link;
    return 0;
}

static int test(void *request) {
    const Posted *self = (Posted *)*(uintptr_t *)request;
    const Link *send = self->wire->send;
    if (self->link->to.kind == LINK_SEND || !send) return self->link->to.kind == LINK_SEND && !send;
    memcpy(self->link->buffer, send->buffer, self->wire->bytes);
    self->wire->send = NULL;
    return 1;
}

static void open_tally(Tally *self, int rank) {
    static const TallyCaller caller = {.start = start, .test = test};
    Waypoint route[3 * (2 * RANKS + 1)], *next = route, *bulk = NULL;
    for (int hop = 0; hop < 3; hop++) {
        if (hop == 1) bulk = next;
        for (LinkKind kind = LINK_SEND; kind <= LINK_RECEIVE; kind++)
            for (int peer = 0; peer < RANKS; peer++) {
                const int part = !hop ? 0 : (hop == 1) == (kind == LINK_SEND) ? peer : rank;
                if (peer != rank || (kind == LINK_RECEIVE && hop < 2))
                    *next++ = (Waypoint){peer == rank ? LINK_OWN : (int)kind, peer,
                                         abs(peer - rank) == RANKS - 1 ? -1 : peer, part};
            }
        *next++ = (Waypoint){.kind = END_OF_HOP};
    }
    my_rank = rank;
    *self = (Tally){.caller = &caller, .mailbox = mailboxes[rank], .stream = 5, .ranks = RANKS};
    CHECK(tally_open(self, route, (size_t)(bulk - route), (size_t)(next - route)) == 0);
}

static void run(Tally *self, Offer offer) {
    CHECK(tally_start(self, offer) == 0);
    WAIT_UNTIL(tally_poll(self));
}

static void with_mailboxes(void (*body)(int, void *)) {
    CHECK(map_new_file(&segment, RANKS * ROOM) == 0);
    for (int rank = 0; rank < RANKS; rank++) CHECK(mailbox_open(&mailboxes[rank], &segment, rank, RANKS, ROOM) == 0);
    on_ranks(RANKS, body, NULL);
    for (int rank = 0; rank < RANKS; rank++) mailbox_close(mailboxes[rank]);
}

static double term(int rank, int round, size_t cell) { return 1. / (double)((size_t)(1 + rank * 7 + round) + cell); }

static void sum_many_lengths(int rank, void *unused) {
    static const size_t counts[] = {0, 1, 2, 300, MOST_SMALL_BYTES / 8, MOST_SMALL_BYTES / 8 + 1, LARGE};
    double *mine = malloc(LARGE * sizeof *mine), *room = malloc(LARGE * sizeof *room);
    Tally tally;
    (void)unused;
    open_tally(&tally, rank);
    for (int round = 0; round < ROUNDS; round++) {
        const size_t count = counts[round % 7], bytes = count * sizeof(double);
        for (size_t k = 0; k < count; k++) mine[k] = term(rank, round, k);
        Offer offer = {count, 0, combine_kernel(OP_SUM, CELL_FLOAT64), (char *)mine, bytes, NULL, NULL};
        const bool is_in_place = bytes > MOST_SMALL_BYTES && (round + rank) % 3;
        if (bytes > MOST_SMALL_BYTES) offer.room = (char *)room;
        if (is_in_place) offer.value = offer.saved = (char *)room, offer.room = (char *)mine;
        CHECK(tally_start(&tally, offer) == 0);
        for (int over = 0; !over; sched_yield()) {
            CHECK((over = tally_poll(&tally)) >= 0);
            if (tally.offer.saved && (round + rank) % 3 == 1 && (over || tally.saved_bytes)) tally_restore_room(&tally);
        }
        CHECK(!count || tally.offer.saved || mine[0] == term(rank, round, 0));
        CHECK(has_result(&tally) && tally.result_bytes == bytes);
        for (size_t k = 0; k < count; k++)
            CHECK(((double *)tally.result)[k] ==
                  term(0, round, k) + term(1, round, k) + term(2, round, k) + term(3, round, k));
    }
    tally_close(&tally);
    free(mine), free(room);
}

TEST(tally_sums_in_the_order_of_the_ranks) { with_mailboxes(sum_many_lengths); }

static void differ_in_turn(int rank, void *unused) {
    Tally tally;
    (void)unused;
    open_tally(&tally, rank);
    for (int round = 0; round < ROUNDS; round++) {
        const bool is_odd = rank == round % RANKS;
        run(&tally, (Offer){.signature = is_odd});
        CHECK(tally.flags == TALLY_DIFFERS);
        run(&tally, (Offer){.flags = is_odd ? TALLY_DECLINED : TALLY_FIRST_OWN_FLAG});
        CHECK(tally.flags == (TALLY_DECLINED | TALLY_FIRST_OWN_FLAG));
        run(&tally, (Offer){.value = (char *)&round, .bytes = is_odd ? sizeof round : 0});
        CHECK(has_result(&tally) && tally.result_bytes == sizeof round && *(int *)tally.result == round);
    }
    tally_close(&tally);
}

TEST(tally_tells_all_ranks_alike_and_stays_in_step) { with_mailboxes(differ_in_turn); }
