#include "exchange.h"
#include "interleave.h"

#include <stdlib.h>
#include <string.h>

enum { PREFETCHED_BYTES = 2048, POLLS_PER_LOOK_AT_RECEIVER = 64, FEWEST_BYTES_UNLOCKED = 1 << 16 };

#define EACH_SEND(leg, self) for (Leg *leg = self->legs; leg < self->legs + self->sends; leg++)
#define EACH_RECEIVE(leg, self) for (Leg *leg = self->legs + self->sends; leg < self->legs + self->count; leg++)

/* In place of a signature, so that the peer fails too, and neither waits nor takes the next round's message. */
static const uint64_t NOT_PACKED = 2;

/* Odd, so that it differs from that and from a trailer that was never written. */
static uint64_t signature_of(const Exchange *self, const Leg *leg) {
    return self->spoiled ? NOT_PACKED : (self->round.signature + (uint64_t)leg->bytes) * 2 + 1;
}

static char *trailer_of(const Leg *leg) { return leg->message.buffer + leg->message.bytes - sizeof(uint64_t); }

static void fail(Exchange *self, Leg *leg, Fault fault) {
    self->caller->fail(self, leg ? leg->peer : -1, fault);
    self->failed = true;
    if (leg) leg->state = LEG_DONE;
}

/* With `trials`, the buffer is a slot that another core will read. */
static int run(Exchange *self, Task task, char *buffer, ptrdiff_t bytes, StoreTrials *trials) {
    if (!task.program) return task.foreign ? self->caller->run_foreign(self, task.foreign, buffer, bytes) : 0;
    const Bases bases = {self->round.arrays, buffer};
    void *lock = task.program->moved_bytes >= FEWEST_BYTES_UNLOCKED ? self->caller->unlock() : NULL;
    trials ? adaptive_pack(trials, task.program, bases) : program_run(task.program, bases);
    if (lock) self->caller->relock(lock);
    return 0;
}

static void run_locally(Exchange *self, Task task) {
    if (run(self, task, self->staging.buffer, self->staging.bytes, NULL) < 0) fail(self, NULL, CALLER_FAILED);
}

static void post_to_mailbox(Exchange *self, Leg *leg) {
    const size_t bytes = (size_t)leg->bytes;
    Parcel *parcel = leg->parcel ? leg->parcel : mailbox_take(self->mailbox, bytes, &leg->slot);
    if (!parcel) return fail(self, leg, NO_ROOM);
    leg->parcel = NULL;
    Note note = {.stream = self->round.stream, .signature = signature_of(self, leg), .bytes = bytes, .slot = leg->slot};
    int64_t result = 0;
    if (note.slot < 0)
        note.slot = -1 - (result = self->caller->spill(self, leg));
    else if (!leg->packed)
        result = run(self, leg->task, mailbox_address(self->mailbox, note.slot), leg->bytes, &leg->trials);
    if (result < 0) {
        fail(self, leg, CALLER_FAILED);
        note.signature = NOT_PACKED;
        note.slot = 0;
    }
    /* An exchange that is made anew for each call takes over the debts of those before it. */
    if (!leg->newer.note || self->round.runs_ahead) {
        leg->older = (Receipt){0};
        leg->newer = mailbox_backlog(self->mailbox, leg->neighbour, note.stream, bytes);
    }
    const Receipt last = leg->newer;
    mailbox_post(self->mailbox, leg->neighbour, parcel, &note, &leg->newer);
    if (is_acknowledged(leg->older)) leg->older = last;
}

static void send_leg(Exchange *self, Leg *leg) {
    leg->state = LEG_AWAITED;
    if (leg->neighbour >= 0) return post_to_mailbox(self, leg);
    uint64_t signature = signature_of(self, leg);
    if (!leg->packed && run(self, leg->task, leg->message.buffer, leg->bytes, NULL) < 0) {
        fail(self, leg, CALLER_FAILED);
        leg->state = LEG_AWAITED;
        signature = NOT_PACKED;
    }
    memcpy(trailer_of(leg), &signature, sizeof signature);
    if (run(self, leg->relay, trailer_of(leg), sizeof signature, NULL) < 0 ||
        self->caller->start(leg->message.request) < 0)
        fail(self, leg, CALLER_FAILED);
}

static void expect_leg(Exchange *self, Leg *leg) {
    leg->state = LEG_AWAITED;
    leg->expectation.stream = self->round.stream;
    if (leg->neighbour >= 0) return mailbox_expect(self->mailbox, leg->neighbour, &leg->expectation);
    memset(trailer_of(leg), 0, sizeof(uint64_t));
    if (self->caller->start(leg->message.request) < 0) fail(self, leg, CALLER_FAILED);
}

/* Where a send's cells go, or NULL if that is for `post_to_mailbox` to settle. */
static char *reserve_room(Exchange *self, Leg *leg) {
    if (leg->neighbour < 0) return leg->message.buffer;
    leg->parcel = mailbox_take(self->mailbox, (size_t)leg->bytes, &leg->slot);
    return leg->parcel && leg->slot >= 0 ? mailbox_address(self->mailbox, leg->slot) : NULL;
}

/* Packs the sends that suit it, and says whether `at_start` was run with them. */
static bool pack_interleaved(Exchange *self) {
    Job *jobs = calloc((size_t)self->sends + 1, sizeof *jobs), *job = jobs;
    EACH_SEND(leg, self) {
        char *room = jobs && leg->interleaved ? reserve_room(self, leg) : NULL;
        if ((leg->packed = room != NULL)) *job++ = (Job){leg->task.program, {self->round.arrays, room}};
    }
    if (!jobs) return false;
    *job = (Job){self->at_start.program, {self->round.arrays, self->staging.buffer}};
    const bool with_local = suits_interleaving(job->program);
    void *lock = self->caller->unlock();
    run_interleaved(jobs, job - jobs + with_local);
    self->caller->relock(lock);
    free(jobs);
    return with_local;
}

void exchange_start(Exchange *self, const Round *round) {
    const bool is_new = round->stream != self->round.stream; /* what another stream has sent must not hold it up */
    self->round = *round;
    self->round.runs_ahead = round->runs_ahead || is_new;
    self->held = self->discarded = self->failed = false;
    run_locally(self, self->before);
    self->spoiled = self->failed;
    EACH_RECEIVE(leg, self) expect_leg(self, leg);
    const bool has_copied = self->interleaved && pack_interleaved(self);
    /* Other hosts first: their messages take longest. */
    EACH_SEND(leg, self) if (leg->neighbour < 0) send_leg(self, leg);
    uint64_t posted = 0;
    EACH_SEND(leg, self) if (leg->neighbour >= 0) send_leg(self, leg), posted++;
    if (!has_copied) run_locally(self, self->at_start);
    if (self->mailbox) mailbox_reclaim_older(self->mailbox, posted);
}

static void close_receive(Leg *leg) {
    leg->state = LEG_DONE;
    if (leg->neighbour < 0) return;
    if (leg->expectation.note) acknowledge(leg->expectation.note);
    leg->message.request = NULL;
}

static bool is_signed(const Leg *leg, uint64_t signature) {
    if (leg->neighbour < 0) return memcmp(trailer_of(leg), &signature, sizeof signature) == 0;
    return leg->expectation.note->signature == signature && leg->expectation.note->bytes == (uint64_t)leg->bytes;
}

static void unpack(Exchange *self, Leg *leg) {
    char *data =
        leg->message.request ? leg->message.buffer : mailbox_address(self->mailbox, leg->expectation.note->slot);
    /* These lines are in the sender's cache: ask for all at once, before the hardware sees a pattern. */
    for (ptrdiff_t at = 0; at < leg->bytes && at < PREFETCHED_BYTES; at += 64) __builtin_prefetch(data + at);
    if (!self->failed && !self->discarded && run(self, leg->task, data, leg->bytes, NULL) < 0)
        fail(self, leg, CALLER_FAILED);
    close_receive(leg);
}

static int has_landed(Exchange *self, Leg *leg) {
    if (leg->neighbour >= 0 && !leg->message.request) {
        if (!leg->expectation.note) mailbox_collect(self->mailbox, leg->neighbour);
        const Note *note = leg->expectation.note;
        if (!note || note->slot >= 0) return note != NULL;
        if (self->caller->fetch(self, leg, note) < 0) return -1;
    }
    return self->caller->test(leg->message.request);
}

static void advance_receive(Exchange *self, Leg *leg) {
    const int landed = has_landed(self, leg);
    if (landed == 0 && (leg->message.request || !mailbox_is_revoked(self->mailbox))) return;
    if (landed <= 0 || run(self, leg->relay, leg->relay.foreign ? trailer_of(leg) : NULL, sizeof(uint64_t), NULL) < 0)
        fail(self, leg, landed ? CALLER_FAILED : REVOKED);
    else if (!is_signed(leg, signature_of(self, leg)))
        fail(self, leg, is_signed(leg, NOT_PACKED) ? PEER_FAILED : WRONG_SIGNATURE);
    if (leg->state == LEG_DONE)
        close_receive(leg);
    else if (self->waits_to_write || self->held)
        leg->state = LEG_LANDED;
    else
        unpack(self, leg);
}

/* A mailbox send is over when one of its last two slots is free, so the next start finds room. A receiver
 * that has started this round may be in a plain MPI call, so that counts too; asking slows it down. */
static bool has_left(Exchange *self, Leg *leg) {
    return is_acknowledged(leg->older) || is_acknowledged(leg->newer) ||
           (++leg->vain_polls % POLLS_PER_LOOK_AT_RECEIVER == 0 &&
            mailbox_is_expected(self->mailbox, leg->neighbour, self->round.stream, leg->newer));
}

static void advance_send(Exchange *self, Leg *leg) {
    const int over = leg->neighbour < 0 ? self->caller->test(leg->message.request) : has_left(self, leg);
    if (over > 0)
        leg->state = LEG_DONE;
    else if (over < 0 || (leg->neighbour >= 0 && mailbox_is_revoked(self->mailbox)))
        fail(self, leg, over ? CALLER_FAILED : REVOKED);
}

bool exchange_poll(Exchange *self) {
    bool over = true;
    for (Leg *leg = self->legs; leg < self->legs + self->count; leg++) {
        if (leg->state == LEG_AWAITED)
            leg < self->legs + self->sends ? advance_send(self, leg) : advance_receive(self, leg);
        over &= leg->state != LEG_AWAITED;
    }
    return over;
}

void exchange_finish(Exchange *self) {
    if (!self->failed && !self->discarded) run_locally(self, self->before_unpacking);
    EACH_RECEIVE(leg, self) if (leg->state == LEG_LANDED) unpack(self, leg);
    if (!self->failed && !self->discarded) run_locally(self, self->at_end);
}

void exchange_open(Exchange *self) {
    ptrdiff_t suited = suits_interleaving(self->at_start.program);
    EACH_SEND(leg, self) {
        if (leg->neighbour >= 0) mailbox_count_user(self->mailbox, (size_t)leg->bytes, 1);
        suited += leg->interleaved = suits_interleaving(leg->task.program);
    }
    self->interleaved = suited > 1;
}

void exchange_close(Exchange *self) {
    EACH_SEND(leg, self) if (leg->neighbour >= 0) mailbox_count_user(self->mailbox, (size_t)leg->bytes, -1);
    self->sends = self->count = 0;
}
