/* The Python type `Exchange`: a persistent request whose rounds core/exchange.c runs. */
#include "shared_memory.h"
#include "work.h"

#include <structmember.h>

typedef struct {
    Request base;
    Exchange core;
    PyObject *parts;   /* the arguments of `_bind`, which own all that `core` points to */
    PyObject *fetched; /* a list of the messages that this round has fetched, or NULL */
    PyObject *fault;
    PyObject *interrupt; /* that broke off a step in Python, and waits for the next poll */
    Work *work;          /* of this round or the next */
    bool keeps_work;
} ExchangeObject;

static PyTypeObject *ExchangeType;

static ExchangeObject *owner_of(Exchange *core) {
    return (ExchangeObject *)((char *)core - offsetof(ExchangeObject, core));
}

/* The buffer of an ndarray stays where it is for as long as the ndarray lives. */
static int find_buffer(PyObject *array, Message *message) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) < 0) return 0;
    *message = (Message){.buffer = view.buf, .bytes = view.len};
    return PyBuffer_Release(&view), 1;
}

/* A converter for `transfer.messages.Message`, or None. */
static int find_message(PyObject *given, Message *message) {
    PyObject *request;
    unsigned long long handle = 0;
    if (given != Py_None && !PyArg_Parse(given, "(OKO&)", &request, &handle, find_buffer, message)) return 0;
    message->request = (void *)(uintptr_t)handle;
    return 1;
}

static int find_task(PyObject *program, Task *task) { return *task = task_of(program), 1; }

static int test_message(void *request) { return test_by_address(request, NULL); }

/* A plain copy that a signal breaks off is made again, so that the round can be resumed. */
static int run_foreign(Exchange *core, void *program, char *buffer, ptrdiff_t bytes) {
    ExchangeObject *self = owner_of(core);
    for (;;) {
        PyObject *view = PyMemoryView_FromMemory(buffer ? buffer : "", bytes, PyBUF_WRITE), *error = NULL;
        if (discard(PyObject_CallFunction(program, "NO", view, self->work)) == 0) return 0;
        if (core->waits_to_write || self->base.state != ACTIVE || self->interrupt) return -1;
        if (keep_first_error(&error) == 0) return raise_error(error), -1;
        self->interrupt = take_error();
    }
}

static int64_t spill(Exchange *core, const Leg *leg) {
    PyObject *tag = hook_result(owner_of(core), HOOK_SPILL, leg->neighbour, leg->bytes, leg->task.foreign);
    const int64_t result = tag ? PyLong_AsLongLong(tag) : -1;
    Py_XDECREF(tag);
    return result;
}

static int fetch(Exchange *core, Leg *leg, const Note *note) {
    ExchangeObject *self = owner_of(core);
    if (!self->fetched && !(self->fetched = PyList_New(0))) return -1;
    PyObject *message =
        hook_result(self, HOOK_FETCH, leg->neighbour, (unsigned long long)note->bytes, (long long)(-1 - note->slot));
    const bool has_it = message && PyList_Append(self->fetched, message) == 0 && find_message(message, &leg->message);
    Py_XDECREF(message);
    return has_it ? 0 : -1;
}

static void fail(Exchange *core, int peer, Fault fault) {
    ExchangeObject *self = owner_of(core);
    if (fault == NO_ROOM)
        PyErr_SetString(PyExc_MemoryError, "/dev/shm is full: enlarge it, or set MIDDLEWARE_SHARED_MEMORY=0");
    if (fault == PEER_FAILED)
        PyErr_Format(PyExc_RuntimeError, "rank %d failed to pack its cells for %S; see its error", peer, self);
    if (fault == REVOKED) PyErr_SetString(PyExc_ConnectionError, "shared memory was revoked");
    PyObject *cause = take_error();
    if (!self->fault) self->fault = hook_result(self, HOOK_EXPLAIN, peer, cause ? cause : Py_None);
    if (!self->fault) self->fault = take_error();
    Py_XDECREF(cause);
}

static void *release_gil(void) { return PyEval_SaveThread(); }
static void take_gil(void *thread) { PyEval_RestoreThread(thread); }

bool claim_exchange(PyObject *exchange, Work *work) {
    ExchangeObject *self = (ExchangeObject *)exchange;
    if (!PyObject_TypeCheck(exchange, ExchangeType) || self->base.state != INACTIVE || self->work || work->lacks_array)
        return false;
    self->work = (Work *)Py_NewRef((PyObject *)work);
    return true;
}

static void end_round(ExchangeObject *self) {
    Py_CLEAR(self->fetched);
    if (!self->keeps_work) Py_CLEAR(self->work);
}

static int begin(Request *request) {
    ExchangeObject *self = (ExchangeObject *)request;
    if (!self->work) return PyErr_SetString(PyExc_RuntimeError, "an exchange must be claimed before its start"), -1;
    if (engine.announces_starts && call_hook(self->work, HOOK_ANNOUNCE_START) < 0) return end_round(self), -1;
    exchange_start(&self->core, &self->work->round);
    for (ptrdiff_t k = 0; engine.is_metering && k < self->core.sends; k++) meter.bytes += self->core.legs[k].bytes;
    return 0;
}

static int poll_legs(Request *request) {
    ExchangeObject *self = (ExchangeObject *)request;
    const bool is_over = exchange_poll(&self->core);
    PyObject *interrupt = self->interrupt;
    self->interrupt = NULL;
    return interrupt ? (raise_error(interrupt), -1) : is_over;
}

static int finish(Request *request) {
    ExchangeObject *self = (ExchangeObject *)request;
    exchange_finish(&self->core);
    end_round(self);
    PyObject *fault = self->fault;
    self->fault = NULL;
    return fault ? (raise_error(fault), -1) : 0;
}

static PyObject *exchange_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static const RequestOps ops = {begin, poll_legs, finish};
    return request_new(type, &ops);
}

static PyObject *bind(ExchangeObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"legs",    "mailbox", "waits_to_write", "before", "at_start", "before_unpacking", "at_end",
                            "staging", NULL};
    static const Caller caller = {start_by_address, test_message, run_foreign, spill, fetch, fail,
                                  release_gil,      take_gil};
    Exchange core = {&caller};
    PyObject *legs, *mailbox;
    int waits_to_write, is_send;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "$O!OpO&O&O&O&O&", names, &PyTuple_Type, &legs, &mailbox,
                                     &waits_to_write, find_task, &core.before, find_task, &core.at_start, find_task,
                                     &core.before_unpacking, find_task, &core.at_end, find_buffer, &core.staging))
        return NULL;
    if (self->parts) return PyErr_Format(PyExc_ValueError, "an exchange is bound once");
    if (!(self->parts = PyDict_Values(keywords))) return NULL;
    core.mailbox = Py_IS_TYPE(mailbox, MailboxType) ? ((MailboxObject *)mailbox)->mailbox : NULL;
    core.waits_to_write = waits_to_write;
    if (!(self->core.legs = core.legs = PyMem_Calloc((size_t)Py_SIZE(legs), sizeof(Leg)))) return PyErr_NoMemory();
    for (Leg *leg = core.legs; core.count < Py_SIZE(legs); leg++, core.sends += is_send)
        if (!PyArg_Parse(PyTuple_GetItem(legs, core.count++), "(inpO&iO&O&)", &leg->peer, &leg->bytes, &is_send,
                         find_task, &leg->task, &leg->neighbour, find_message, &leg->message, find_task, &leg->relay))
            return NULL;
    self->core = core;
    exchange_open(&self->core);
    Py_RETURN_NONE;
}

static PyObject *unbind(ExchangeObject *self, PyObject *unused) {
    exchange_close(&self->core);
    PyMem_Free(self->core.legs);
    self->core = (Exchange){0};
    self->keeps_work = false;
    end_round(self);
    Py_CLEAR(self->parts);
    Py_CLEAR(self->fault);
    Py_CLEAR(self->interrupt);
    Py_RETURN_NONE;
}

static PyObject *claim(PyObject *self, PyObject *work) {
    return PyBool_FromLong(PyObject_TypeCheck(work, WorkType) && claim_exchange(self, (Work *)work));
}

static PyObject *awaited(ExchangeObject *self, PyObject *unused) {
    PyObject *peers = PyList_New(0);
    for (Py_ssize_t k = 0; peers && k < self->core.count; k++)
        if (self->core.legs[k].state == LEG_AWAITED) append_new(&peers, PyLong_FromLong(self->core.legs[k].peer));
    return peers;
}

/* `parts` is left out, so that the collector cannot free a mailbox before the exchange that counts on it. */
static int exchange_traverse(ExchangeObject *self, visitproc visit, void *arg) {
    Py_VISIT(self->fault);
    Py_VISIT(self->interrupt);
    Py_VISIT(self->work);
    return request_traverse(&self->base, visit, arg);
}

static int exchange_clear(ExchangeObject *self) { return discard(unbind(self, NULL)), request_clear(&self->base); }

#define MEMBER(name, type, field, flags) {name, type, offsetof(ExchangeObject, field), flags}

int init_exchange(PyObject *module) {
    static PyMethodDef methods[] = {{"_bind", METHOD(bind), METH_VARARGS | METH_KEYWORDS, NULL},
                                    {"_unbind", METHOD(unbind), METH_NOARGS, NULL},
                                    {"_claim", claim, METH_O, NULL},
                                    {"_awaited", METHOD(awaited), METH_NOARGS, NULL},
                                    {NULL}};
    static PyMemberDef members[] = {
        MEMBER("_fault", T_OBJECT, fault, READONLY),  MEMBER("_work", T_OBJECT, work, READONLY),
        MEMBER("_is_held", T_BOOL, core.held, 0),     MEMBER("_is_discarded", T_BOOL, core.discarded, 0),
        MEMBER("_keeps_work", T_BOOL, keeps_work, 0), {NULL}};
    ExchangeType =
        ADD_CLASS("Exchange", ExchangeObject, RequestType, .new = exchange_new, .traverse = exchange_traverse,
                  .clear = exchange_clear, .methods = methods, .members = members);
    return ExchangeType ? 0 : -1;
}
