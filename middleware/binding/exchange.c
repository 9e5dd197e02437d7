/* The one plan executor: a persistent request that sends one message to each peer and receives one.
 *
 * A leg goes through the mailbox or by a persistent MPI request. Either way its message carries a
 * signature, so ranks that disagree about the exchange get an error and not each other's bytes.
 * After a fault the other legs run on, which keeps the stream in step for the next round. */
#include "program_object.h"
#include "shared_memory.h"

#include "../core/interleave.h"

#include <structmember.h>

enum { PREFETCHED_BYTES = 2048, POLLS_PER_LOOK_AT_RECEIVER = 64 };

typedef enum { DONE, AWAITED, LANDED } LegState;

typedef struct {
    int peer, neighbour; /* `neighbour` is the peer's place in the mailbox, or -1 */
    Py_ssize_t bytes;
    PyObject *program;      /* packs or unpacks; None where an MPI datatype does that */
    PyObject *relay;        /* carries the signature to or from a message on a GPU; else NULL */
    PyObject *request;      /* mpi4py's, which owns `handle` */
    void *handle;
    Py_buffer buffer;       /* of the MPI request; it ends with the signature */
    LegState state;
    Expectation expectation;
    Receipt older, newer;
    unsigned vain_polls;
    PackTrials trials;
    bool interleaved, packed; /* `packed` ahead of sending, into `slot` of `parcel` if by mailbox */
    Parcel *parcel;
    int64_t slot;
} Leg;

typedef struct {
    Request base;
    PyObject *mailbox, *fault;
    PyObject *before;            /* runs before any message starts: a GPU packs them all here; else NULL */
    PyObject *at_start, *before_unpacking, *at_end; /* the programs that stay on this rank */
    Py_buffer staging;           /* their buffer */
    uint64_t stream, signature;
    bool in_order; /* unpack at the wait, in the order of the peers, so that sums repeat bit for bit */
    bool interleaved; /* `at_start` and some sends read the source together */
    bool spoiled;  /* `before` failed in this round, so the peers must not trust our messages */
    bool held, discarded; /* this round writes nothing for now, or nothing more at all */
    Py_ssize_t sends, count;
    Leg *legs; /* the sends, then the receives */
} Exchange;

#define MAILBOX(self) (((MailboxObject *)(self)->mailbox)->mailbox)
#define EACH_SEND(leg, self) for (Leg *leg = (self)->legs; leg < (self)->legs + (self)->sends; leg++)
#define EACH_RECEIVE(leg, self) for (Leg *leg = (self)->legs + (self)->sends; leg < (self)->legs + (self)->count; leg++)

/* Odd, so that it differs from a trailer that was never written. */
static uint64_t signature_of(const Exchange *self, const Leg *leg) {
    return self->spoiled ? 0 : (self->signature + (uint64_t)leg->bytes) * 2 + 1;
}

static char *trailer_of(const Leg *leg) { return (char *)leg->buffer.buf + leg->buffer.len - sizeof(uint64_t); }

/* Ends a leg with the current exception, or with none if its message had the wrong signature. */
static void fail(Exchange *self, Leg *leg) {
    PyObject *cause = take_error();
    if (!self->fault)
        self->fault = hook_result(self, HOOK_EXPLAIN, leg ? leg->peer : -1, cause ? cause : Py_None);
    if (!self->fault) {
        PyErr_Clear();
        self->fault = Py_NewRef(cause ? cause : PyExc_RuntimeError);
    }
    Py_XDECREF(cause);
    if (leg) leg->state = DONE;
}

static int raise_fault(Exchange *self) {
    PyObject *fault = self->fault;
    if (!fault) return 0;
    self->fault = NULL;
    PyErr_SetObject(PyExceptionInstance_Check(fault) ? (PyObject *)Py_TYPE(fault) : fault, fault);
    Py_DECREF(fault);
    return -1;
}

static int start_message(Leg *leg) { return start_by_address(leg->handle); }
static int test_message(Leg *leg) { return test_by_address(leg->handle, NULL); }

/* `message` is (request, the address of its handle, buffer). */
static int attach_message(Leg *leg, PyObject *message) {
    PyObject *request, *buffer;
    unsigned long long handle;
    if (!PyArg_Parse(message, "(OKO)", &request, &handle, &buffer) || PyObject_GetBuffer(buffer, &leg->buffer, PyBUF_WRITABLE) < 0)
        return -1;
    leg->request = Py_NewRef(request);
    leg->handle = (void *)(uintptr_t)handle;
    return 0;
}

static PyObject *still_to_pack(const Leg *leg) { return leg->packed ? NULL : leg->program; }
static int relay_signature(Leg *leg) { return leg->relay ? run_program(leg->relay, trailer_of(leg), sizeof(uint64_t)) : 0; }

static void post_to_mailbox(Exchange *self, Leg *leg) {
    Note note = {.stream = self->stream, .signature = signature_of(self, leg), .bytes = (uint64_t)leg->bytes};
    Parcel *parcel = leg->parcel ? leg->parcel : mailbox_take(MAILBOX(self), (size_t)leg->bytes, &leg->slot);
    if (!parcel) {
        PyErr_SetString(PyExc_MemoryError, "/dev/shm is full: enlarge it, or set MIDDLEWARE_SHARED_MEMORY=0");
        return fail(self, leg);
    }
    leg->parcel = NULL;
    note.slot = leg->slot;
    if (note.slot >= 0)
        pack_into_slot(&leg->trials, still_to_pack(leg), mailbox_address(MAILBOX(self), note.slot), leg->bytes);
    else {
        PyObject *tag = hook_result(self, HOOK_SPILL, leg->neighbour, leg->bytes, leg->program);
        if (tag) note.slot = -1 - PyLong_AsLongLong(tag);
        Py_XDECREF(tag);
    }
    if (PyErr_Occurred()) {
        fail(self, leg);
        note.signature = 0; /* the peer fails too, rather than waiting */
        note.slot = 0;
    }
    /* An exchange that is bound anew for each call takes over the debts of those before it. */
    if (!leg->newer.note) leg->newer = mailbox_backlog(MAILBOX(self), leg->neighbour, self->stream, (size_t)leg->bytes);
    const Receipt receipt = mailbox_post(MAILBOX(self), leg->neighbour, parcel, &note);
    if (is_acknowledged(leg->older)) leg->older = leg->newer;
    leg->newer = receipt;
}

static void send_leg(Exchange *self, Leg *leg) {
    leg->state = AWAITED;
    if (leg->neighbour >= 0) return post_to_mailbox(self, leg);
    const uint64_t signature = signature_of(self, leg);
    memcpy(trailer_of(leg), &signature, sizeof signature);
    if (run_program(still_to_pack(leg), leg->buffer.buf, leg->buffer.len) < 0 || relay_signature(leg) < 0 ||
        start_message(leg) < 0)
        fail(self, leg);
}

static void expect_leg(Exchange *self, Leg *leg) {
    leg->state = AWAITED;
    if (leg->neighbour >= 0) return mailbox_expect(MAILBOX(self), leg->neighbour, &leg->expectation);
    memset(trailer_of(leg), 0, sizeof(uint64_t));
    if (start_message(leg) < 0) fail(self, leg);
}

/* Where a send's cells go, or NULL if that is for `post_to_mailbox` to settle. */
static char *reserve_room(Exchange *self, Leg *leg) {
    if (leg->neighbour < 0) return leg->buffer.buf;
    leg->parcel = mailbox_take(MAILBOX(self), (size_t)leg->bytes, &leg->slot);
    return leg->parcel && leg->slot >= 0 ? mailbox_address(MAILBOX(self), leg->slot) : NULL;
}

static Py_ssize_t room_of(const Leg *leg) { return leg->neighbour < 0 ? leg->buffer.len : leg->bytes; }

/* Packs the sends that suit it, and says whether `at_start` was run with them. */
static bool pack_interleaved(Exchange *self) {
    Job *jobs = PyMem_Calloc((size_t)self->sends + 1, sizeof *jobs), *job = jobs;
    EACH_SEND(leg, self) {
        char *room = jobs && leg->interleaved ? reserve_room(self, leg) : NULL;
        if ((leg->packed = room != NULL)) *job++ = job_of(leg->program, room, room_of(leg));
    }
    if (!jobs) return false;
    *job = job_of(self->at_start, self->staging.buf, self->staging.len);
    const bool with_local = suits_interleaving(job->program);
    PyThreadState *thread = PyEval_SaveThread();
    run_interleaved(jobs, job - jobs + with_local);
    PyEval_RestoreThread(thread);
    PyMem_Free(jobs);
    return with_local;
}

static int exchange_begin(Request *request) {
    Exchange *self = (Exchange *)request;
    if (engine.announces_starts && call_hook(request, HOOK_ANNOUNCE_START) < 0) return -1;
    self->held = self->discarded = false;
    self->spoiled = self->before && run_program(self->before, NULL, 0) < 0;
    if (self->spoiled) fail(self, NULL);
    EACH_RECEIVE(leg, self) expect_leg(self, leg);
    PyObject *local = self->interleaved && pack_interleaved(self) ? NULL : self->at_start;
    /* Other hosts first: their messages take longest. */
    EACH_SEND(leg, self) if (leg->neighbour < 0) send_leg(self, leg);
    EACH_SEND(leg, self) if (leg->neighbour >= 0) send_leg(self, leg);
    if (run_program(local, self->staging.buf, self->staging.len) < 0) fail(self, NULL);
    if (self->mailbox) mailbox_reclaim(MAILBOX(self));
    return 0;
}

/* The sender had no room in shared memory: receive its MPI message instead. */
static int fetch_spilled(Exchange *self, Leg *leg, const Note *note) {
    PyObject *message = hook_result(self, HOOK_FETCH, leg->neighbour, (unsigned long long)note->bytes,
                                    (long long)(-1 - note->slot));
    const int result = message ? attach_message(leg, message) : -1;
    Py_XDECREF(message);
    return result;
}

/* For a mailbox leg that is not over: 0, or -1 if it never will be. */
static int keep_waiting(Exchange *self) {
    if (!mailbox_is_revoked(MAILBOX(self))) return 0;
    PyErr_SetString(PyExc_ConnectionError, "shared memory was revoked");
    return -1;
}

static int has_landed(Exchange *self, Leg *leg) {
    if (leg->neighbour < 0) return test_message(leg);
    if (!leg->expectation.note) mailbox_collect(MAILBOX(self), leg->neighbour);
    const Note *note = leg->expectation.note;
    if (!note || note->slot >= 0) return note ? 1 : keep_waiting(self);
    return !leg->request && fetch_spilled(self, leg, note) < 0 ? -1 : test_message(leg);
}

static void close_receive(Leg *leg) {
    leg->state = DONE;
    if (leg->neighbour < 0) return;
    if (leg->expectation.note) acknowledge(leg->expectation.note);
    Py_CLEAR(leg->request);
    PyBuffer_Release(&leg->buffer);
}

static bool is_signed(const Exchange *self, const Leg *leg) {
    const uint64_t signature = signature_of(self, leg);
    if (leg->neighbour < 0) return memcmp(trailer_of(leg), &signature, sizeof signature) == 0;
    return leg->expectation.note->signature == signature && leg->expectation.note->bytes == (uint64_t)leg->bytes;
}

static void unpack(Exchange *self, Leg *leg) {
    char *data = leg->request ? leg->buffer.buf : mailbox_address(MAILBOX(self), leg->expectation.note->slot);
    /* These lines are in the sender's cache: ask for all at once, before the hardware sees a pattern. */
    for (Py_ssize_t at = 0; at < Py_MIN(leg->bytes, PREFETCHED_BYTES); at += 64) __builtin_prefetch(data + at);
    const bool wanted = !self->fault && !self->discarded;
    if (wanted && run_program(leg->program, data, leg->request ? leg->buffer.len : leg->bytes) < 0) fail(self, leg);
    close_receive(leg);
}

static void advance_receive(Exchange *self, Leg *leg) {
    const int landed = has_landed(self, leg);
    if (landed == 0) return;
    if (landed < 0 || relay_signature(leg) < 0 || !is_signed(self, leg)) {
        fail(self, leg);
        close_receive(leg);
    } else if (self->in_order || self->held)
        leg->state = LANDED;
    else
        unpack(self, leg);
}

/* A mailbox send is over when one of its last two slots is free, so the next Start finds room. A receiver
 * that has started this round may be in a plain MPI call, so that counts too; asking slows it down. */
static bool has_left(Exchange *self, Leg *leg) {
    return is_acknowledged(leg->older) || is_acknowledged(leg->newer) ||
           (++leg->vain_polls % POLLS_PER_LOOK_AT_RECEIVER == 0 &&
            mailbox_is_expected(MAILBOX(self), leg->neighbour, self->stream, leg->newer));
}

static void advance_send(Exchange *self, Leg *leg) {
    const int over = leg->neighbour < 0 ? test_message(leg) : has_left(self, leg) ? 1 : keep_waiting(self);
    if (over < 0) fail(self, leg);
    if (over) leg->state = DONE;
}

static int exchange_poll(Request *request) {
    Exchange *self = (Exchange *)request;
    bool over = true;
    EACH_SEND(leg, self) {
        if (leg->state == AWAITED) advance_send(self, leg);
        over &= leg->state != AWAITED;
    }
    EACH_RECEIVE(leg, self) {
        if (leg->state == AWAITED) advance_receive(self, leg);
        over &= leg->state != AWAITED;
    }
    return over;
}

static int exchange_finish(Request *request) {
    Exchange *self = (Exchange *)request;
    if (!self->fault && !self->discarded && run_program(self->before_unpacking, self->staging.buf, self->staging.len) < 0)
        fail(self, NULL);
    EACH_RECEIVE(leg, self) if (leg->state == LANDED) unpack(self, leg);
    if (self->fault) return raise_fault(self);
    const Py_ssize_t count = self->at_end && !self->discarded ? PyTuple_Size(self->at_end) : 0;
    for (Py_ssize_t k = 0; k < count; k++)
        if (run_program(PyTuple_GetItem(self->at_end, k), self->staging.buf, self->staging.len) < 0) return -1;
    return 0;
}

static PyObject *exchange_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static const RequestOps ops = {exchange_begin, exchange_poll, exchange_finish};
    return request_new(type, &ops);
}

static int bind_leg(Exchange *self, Leg *leg, PyObject *description) {
    PyObject *program, *message, *relay;
    int neighbour;
    *leg = (Leg){.neighbour = -1, .expectation.stream = self->stream};
    if (!PyArg_Parse(description, "(inOiOO)", &leg->peer, &leg->bytes, &program, &neighbour, &message, &relay)) return -1;
    leg->program = Py_NewRef(program);
    if (neighbour < 0) {
        leg->relay = relay == Py_None ? NULL : Py_NewRef(relay);
        if (attach_message(leg, message) < 0) return -1;
        if (leg->buffer.len >= (Py_ssize_t)sizeof(uint64_t)) return 0;
    } else if (self->mailbox && neighbour < mailbox_size(MAILBOX(self)) && leg->bytes >= 0) {
        leg->neighbour = neighbour;
        if (leg < self->legs + self->sends) mailbox_count_user(MAILBOX(self), (size_t)leg->bytes, 1);
        return 0;
    }
    PyErr_Format(PyExc_ValueError, "%R has no way to travel", description);
    return -1;
}

static PyObject *bind(Exchange *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"legs", "sends", "mailbox", "stream", "signature", "in_order",
                            "before", "at_start", "before_unpacking", "at_end", "staging", NULL};
    PyObject *legs, *mailbox, *before, *at_start, *before_unpacking, *at_end, *staging;
    Py_ssize_t sends;
    unsigned long long stream, signature;
    int in_order;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!nOKKpOOOO!O", names, &PyTuple_Type, &legs, &sends, &mailbox, &stream,
                                     &signature, &in_order, &before, &at_start, &before_unpacking, &PyTuple_Type, &at_end, &staging))
        return NULL;
    const Py_ssize_t count = PyTuple_Size(legs);
    if (self->legs || sends < 0 || sends > count || (mailbox != Py_None && Py_TYPE(mailbox) != MailboxType))
        return PyErr_Format(PyExc_ValueError, "an exchange is bound once, to its legs and a mailbox or None");
    if (PyObject_GetBuffer(staging, &self->staging, PyBUF_WRITABLE) < 0) return NULL;
    if (!(self->legs = PyMem_Calloc((size_t)count, sizeof(Leg)))) return PyErr_NoMemory();
    self->mailbox = mailbox == Py_None ? NULL : Py_NewRef(mailbox);
    self->before = before == Py_None ? NULL : Py_NewRef(before);
    self->at_start = Py_NewRef(at_start);
    self->before_unpacking = Py_NewRef(before_unpacking);
    self->at_end = Py_NewRef(at_end);
    self->stream = stream;
    self->signature = signature;
    self->in_order = in_order;
    self->sends = sends;
    while (self->count < count) {
        const Py_ssize_t k = self->count++;
        if (bind_leg(self, &self->legs[k], PyTuple_GetItem(legs, k)) < 0) return NULL;
    }
    Py_ssize_t suited = suits_interleaving(job_of(at_start, NULL, self->staging.len).program);
    EACH_SEND(leg, self) suited += leg->interleaved = suits_interleaving(job_of(leg->program, NULL, room_of(leg)).program);
    self->interleaved = suited > 1;
    Py_RETURN_NONE;
}

static void unbind(Exchange *self) {
    Leg *legs = self->legs;
    const Py_ssize_t sends = self->sends, count = self->count;
    self->legs = NULL;
    self->sends = self->count = 0;
    for (Leg *leg = legs; leg < legs + count; leg++) {
        if (leg < legs + sends && leg->neighbour >= 0) mailbox_count_user(MAILBOX(self), (size_t)leg->bytes, -1);
        Py_XDECREF(leg->program);
        Py_XDECREF(leg->relay);
        Py_XDECREF(leg->request);
        PyBuffer_Release(&leg->buffer);
    }
    PyMem_Free(legs);
    PyBuffer_Release(&self->staging);
    Py_CLEAR(self->mailbox);
    Py_CLEAR(self->fault);
    Py_CLEAR(self->before);
    Py_CLEAR(self->at_start);
    Py_CLEAR(self->before_unpacking);
    Py_CLEAR(self->at_end);
}

static PyObject *unbind_method(Exchange *self, PyObject *unused) {
    if (self->base.state != NULL_REQUEST) return PyErr_Format(PyExc_ValueError, "only a null request can be unbound");
    unbind(self);
    Py_RETURN_NONE;
}

static PyObject *awaited(Exchange *self, PyObject *unused) {
    PyObject *peers = PyList_New(0);
    for (Leg *leg = self->legs; peers && leg < self->legs + self->count; leg++) {
        if (leg->state != AWAITED) continue;
        PyObject *peer = PyLong_FromLong(leg->peer);
        if (!peer || PyList_Append(peers, peer) < 0) Py_CLEAR(peers);
        Py_XDECREF(peer);
    }
    return peers;
}

static PyObject *get_fault(Exchange *self, void *unused) { return Py_NewRef(self->fault ? self->fault : Py_None); }

static int exchange_traverse(Exchange *self, visitproc visit, void *arg) {
    for (Leg *leg = self->legs; leg < self->legs + self->count; leg++) {
        Py_VISIT(leg->program);
        Py_VISIT(leg->relay);
    }
    Py_VISIT(self->fault);
    Py_VISIT(self->before);
    Py_VISIT(self->at_start);
    Py_VISIT(self->before_unpacking);
    Py_VISIT(self->at_end);
    return request_traverse(&self->base, visit, arg);
}

static int exchange_clear(Exchange *self) {
    unbind(self);
    return request_clear(&self->base);
}

int init_exchange(PyObject *module) {
    static PyMethodDef methods[] = {{"_bind", METHOD(bind), METH_VARARGS | METH_KEYWORDS, NULL},
                                    {"_unbind", METHOD(unbind_method), METH_NOARGS, NULL},
                                    {"_awaited", METHOD(awaited), METH_NOARGS, NULL},
                                    {NULL}};
    static PyGetSetDef properties[] = {{"_fault", (getter)get_fault}, {NULL}};
    static PyMemberDef members[] = {{"_is_held", T_BOOL, offsetof(Exchange, held)},
                                    {"_is_discarded", T_BOOL, offsetof(Exchange, discarded)},
                                    {NULL}};
    PyType_Slot slots[] = {{Py_tp_new, exchange_new},     {Py_tp_traverse, exchange_traverse},
                           {Py_tp_clear, exchange_clear}, {Py_tp_dealloc, collectable_dealloc},
                           {Py_tp_methods, methods},      {Py_tp_getset, properties},
                           {Py_tp_members, members},      {0}};
    PyType_Spec spec = {"middleware.binding._core.Exchange", sizeof(Exchange), 0, COLLECTABLE, slots};
    return add_type(module, &spec, RequestType) ? 0 : -1;
}
