#include "tally.h"
#include "../core/box.h"
#include "shared_memory.h"

#include <structmember.h>

enum { MOST_SPARE_BYTES = 32 << 20 };

static PyTypeObject *TallyType;
PyTypeObject *TurnsType;

static TallyObject *owner_of(Tally *core) { return (TallyObject *)((char *)core - offsetof(TallyObject, core)); }

static int start_message(Tally *core, Link *link, size_t bytes) {
    const TallyObject *self = owner_of(core);
    return message_by_address(link->to.kind == LINK_SEND, link->buffer, (int)bytes, link->to.peer, self->tag,
                              self->comm, &link->handle);
}

static int test_message(void *request) { return test_by_address(request, NULL); }

static int64_t spill(Tally *core, const Link *link, const char *data, size_t bytes) {
    PyObject *copy = PyBytes_FromStringAndSize(data, (Py_ssize_t)bytes);
    PyObject *tag = copy ? hook_result(owner_of(core), HOOK_SPILL, link->to.neighbour, (Py_ssize_t)bytes, copy) : NULL;
    const int64_t result = tag ? PyLong_AsLongLong(tag) : -1;
    Py_XDECREF(copy);
    Py_XDECREF(tag);
    return result;
}

static int fetch(Tally *core, Link *link, int64_t tag) {
    TallyObject *self = owner_of(core);
    if (!self->fetched && !(self->fetched = PyList_New(0))) return -1;
    PyObject *request,
        *message = hook_result(self, HOOK_FETCH, link->to.neighbour, (unsigned long long)link->bytes, (long long)tag);
    Py_buffer view;
    const bool has_it = message && PyList_Append(self->fetched, message) == 0 &&
                        PyArg_Parse(message, "(Okw*)", &request, &link->request, &view);
    Py_XDECREF(message);
    if (!has_it) return -1;
    link->data = view.buf;
    return PyBuffer_Release(&view), 0;
}

static void run_out_of_memory(Tally *core) {
    PyErr_SetString(PyExc_MemoryError, "memory or /dev/shm is full: enlarge it, or set MIDDLEWARE_SHARED_MEMORY=0");
}

/* MPI and the mailbox may use its links at any later time. */
static int fail(TallyObject *self) {
    if (!self->has_failed) Py_INCREF((PyObject *)self);
    self->has_failed = true;
    return -1;
}

static int begin(Request *request) {
    TallyObject *self = (TallyObject *)request;
    return tally_start(&self->core, self->part.offer) < 0 ? fail(self) : 0;
}

static int poll_links(Request *request) {
    TallyObject *self = (TallyObject *)request;
    if (self->has_failed)
        return PyErr_Format(PyExc_RuntimeError, "%S: a signal broke it off half way; end the job", self), -1;
    const int over = tally_poll(&self->core);
    if (over == 0 && self->doom) return raise_error(Py_NewRef(self->doom)), fail(self);
    return over < 0 ? fail(self) : over;
}

static void clear_call(TallyObject *self) {
    PyBuffer_Release(&self->part.view);
    Py_CLEAR(self->room);
    Py_CLEAR(self->fetched);
    Py_CLEAR(self->doom);
    Py_CLEAR(self->operation);
}

void put_back(Turns *turns, TallyObject *self) {
    if (self->has_failed) return;
    if (self->room && Py_REFCNT(self->room) == 1 && Py_SIZE(self->room) <= MOST_SPARE_BYTES)
        replace(&engine.spare_room, self->room);
    clear_call(self);
    if (turns->idle_count < MOST_IDLE) turns->idle[turns->idle_count++] = Py_NewRef((PyObject *)self);
}

TallyObject *take_tally(Turns *turns) {
    if (!turns->idle_count || turns->is_out_of_step) return NULL;
    TallyObject *self = (TallyObject *)turns->idle[--turns->idle_count];
    if (self->base.state != INACTIVE) Py_CLEAR(self);
    return self;
}

void write_result(TallyObject *self) {
    if (!self->part.is_root && self->core.result != self->part.view.buf)
        copy_bytes(self->part.view.buf, self->core.result, self->core.result_bytes);
}

static int finish(Request *request) {
    TallyObject *self = (TallyObject *)request;
    Turns *turns = self->turns;
    if (!turns) return 0;
    self->turns = NULL;
    const bool is_right = has_result(&self->core);
    PyObject *error = is_right ? NULL : hook_result(self, HOOK_EXPLAIN, -1, Py_None);
    if (is_right && self->part.kind == ARRAY) write_result(self);
    if (is_right) put_back(turns, self);
    if (error) raise_error(error);
    Py_DECREF((PyObject *)turns);
    return is_right ? 0 : -1;
}

static bool make_room(TallyObject *self) {
    Part *part = &self->part;
    if (part->kind != ARRAY || self->core.bulk == self->core.end) return false;
    if (part->root >= 0 && part->view.len > self->most_broadcast_bytes) return false;
    if (engine.spare_room && Py_SIZE(engine.spare_room) == part->view.len)
        self->room = engine.spare_room, engine.spare_room = NULL;
    else if (!(self->room = PyByteArray_FromStringAndSize(NULL, part->view.len)))
        return PyErr_Clear(), false;
    part->offer.room = PyByteArray_AsString(self->room);
    return true;
}

bool prepare_tally(TallyObject *self, uint64_t signature, PyObject *value, int op, int root, bool is_async) {
    Part *part = &self->part;
    /* Through MPI an async broadcast cannot match a blocking one, so it must not seem to while it is small. */
    part->signature = signature + (is_async && root >= 0);
    part->op = op, part->root = root, part->is_root = root == self->rank;
    if (!make_offer(part, value)) return false;
    const bool is_small = !part->view.obj || part->view.len <= MOST_SMALL_BYTES;
    part->offer.flags |= is_async ? TALLY_ASYNC : 0;
    return is_async ? is_small && self->is_one_hop : is_small || make_room(self);
}

void work_in_place(TallyObject *self) {
    Offer *offer = &self->part.offer;
    if (!offer->room || self->part.is_root) return;
    offer->saved = offer->room;
    offer->room = self->part.view.buf;
    if (offer->value) offer->value = offer->saved;
}

int let_go_of_value(TallyObject *self) {
    Part *part = &self->part;
    if (self->core.offer.saved) tally_restore_room(&self->core);
    const bool is_read = self->room && part->offer.value;
    PyObject *copy = is_read ? PyBytes_FromStringAndSize(part->view.buf, part->view.len) : NULL;
    if (is_read && !copy) return fail(self);
    PyBuffer_Release(&part->view);
    if (!copy) return 0;
    PyObject_GetBuffer(copy, &part->view, PyBUF_SIMPLE);
    self->core.offer.value = part->view.buf;
    return discard(copy);
}

static PyObject *offer(TallyObject *self, PyObject *args) {
    unsigned long long signature;
    PyObject *value;
    int op, root, is_async, declines;
    if (!PyArg_ParseTuple(args, "KOiipp", &signature, &value, &op, &root, &is_async, &declines)) return NULL;
    if (self->base.state != INACTIVE || op >= OPERATOR_COUNT)
        return PyErr_Format(PyExc_ValueError, "%S cannot take %R", self, args);
    const bool carries = !declines && prepare_tally(self, signature, value, op, root, is_async);
    if (!carries) {
        clear_call(self);
        self->part.offer = (Offer){.flags = TALLY_DECLINED};
    }
    return request_start(&self->base) < 0 ? NULL : PyBool_FromLong(carries);
}

static PyObject *result(TallyObject *self, PyObject *unused) {
    if (self->core.hop || !has_result(&self->core)) return PyErr_Format(PyExc_ValueError, "%S has no result", self);
    if (self->room) return Py_NewRef(self->room);
    if (self->part.kind == NUMBER || self->part.kind == COMPLEX || self->part.kind == TUPLE)
        return numbers_of(&self->part, &self->core);
    return PyByteArray_FromStringAndSize(self->core.result, (Py_ssize_t)self->core.result_bytes);
}

static PyObject *receives(TallyObject *self, PyObject *unused) {
    PyObject *pairs = PyList_New(0);
    for (Link *link = self->core.links; pairs && link < self->core.end; link++) {
        if (!link->awaited || link->to.kind != LINK_RECEIVE) continue;
        const void *handle = link->request == &link->handle ? link->request : NULL;
        append_new(&pairs, Py_BuildValue("(ik)", link->to.peer, (unsigned long)handle));
    }
    return pairs;
}

static PyObject *bind(TallyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"opening", "bulk",  "is_one_hop",           "mailbox", "stream", "comm", "tag",
                            "rank",    "ranks", "most_broadcast_bytes", NULL};
    static const TallyCaller caller = {start_message, test_message, spill, fetch, run_out_of_memory};
    PyObject *opening, *bulk, *mailbox;
    int is_one_hop;
    if (self->core.links) return PyErr_Format(PyExc_ValueError, "a tally is bound once");
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "$SSpOKkiiin", names, &opening, &bulk, &is_one_hop, &mailbox,
                                     &self->core.stream, &self->comm, &self->tag, &self->rank, &self->core.ranks,
                                     &self->most_broadcast_bytes))
        return NULL;
    self->is_one_hop = is_one_hop;
    self->part.ranks = self->core.ranks;
    self->mailbox = Py_NewRef(mailbox);
    self->core.caller = &caller;
    self->core.mailbox = Py_IS_TYPE(mailbox, MailboxType) ? ((MailboxObject *)mailbox)->mailbox : NULL;
    PyObject *route = PySequence_Concat(opening, bulk);
    if (route && tally_open(&self->core, (const Waypoint *)PyBytes_AsString(route),
                            (size_t)Py_SIZE(opening) / sizeof(Waypoint), (size_t)Py_SIZE(route) / sizeof(Waypoint)))
        PyErr_NoMemory();
    Py_XDECREF(route);
    return none_or_error(PyErr_Occurred() ? -1 : 0);
}

static PyObject *tally_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static const RequestOps ops = {begin, poll_links, finish};
    return request_new(type, &ops);
}

static int tally_traverse(TallyObject *self, visitproc visit, void *arg) {
    Py_VISIT(self->turns);
    Py_VISIT(self->doom);
    return request_traverse(&self->base, visit, arg);
}

static int tally_clear(TallyObject *self) {
    clear_call(self);
    tally_close(&self->core);
    Py_CLEAR(self->mailbox);
    Py_CLEAR(self->turns);
    return request_clear(&self->base);
}

static PyObject *take_method(Turns *self, PyObject *unused) {
    PyObject *tally = (PyObject *)take_tally(self);
    return tally ? tally : Py_NewRef(Py_None);
}

static PyObject *put_back_method(Turns *self, PyObject *tally) {
    if (!PyObject_TypeCheck(tally, TallyType) || ((Request *)tally)->state != INACTIVE)
        return PyErr_Format(PyExc_ValueError, "%R is no idle tally", tally);
    put_back(self, (TallyObject *)tally);
    Py_RETURN_NONE;
}

static PyObject *drop_idle(Turns *self, PyObject *unused) {
    while (self->idle_count) Py_DECREF(self->idle[--self->idle_count]);
    Py_RETURN_NONE;
}

static int turns_traverse(Turns *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    for (int k = 0; k < self->idle_count; k++) Py_VISIT(self->idle[k]);
    Py_VISIT(self->pending);
    Py_VISIT(self->handed);
    Py_VISIT(self->interrupt);
    return 0;
}

static int turns_clear(Turns *self) {
    discard(drop_idle(self, NULL));
    Py_CLEAR(self->pending);
    Py_CLEAR(self->handed);
    Py_CLEAR(self->interrupt);
    return 0;
}

static int init_turns(PyObject *module) {
    static PyMethodDef methods[] = {{"take_idle", METHOD(take_method), METH_NOARGS, NULL},
                                    {"put_back", METHOD(put_back_method), METH_O, NULL},
                                    {"drop_idle", METHOD(drop_idle), METH_NOARGS, NULL},
                                    {NULL}};
    static PyMemberDef members[] = {{"begun", T_LONG, offsetof(Turns, begun)},
                                    {"is_out_of_step", T_BOOL, offsetof(Turns, is_out_of_step), READONLY},
                                    {"handed", T_OBJECT, offsetof(Turns, handed)},
                                    {"_interrupt", T_OBJECT, offsetof(Turns, interrupt)},
                                    {"_pending", T_OBJECT, offsetof(Turns, pending)},
                                    {NULL}};
    TurnsType = ADD_CLASS("Turns", Turns, .new = PyType_GenericNew, .traverse = turns_traverse, .clear = turns_clear,
                          .methods = methods, .members = members);
    return TurnsType ? 0 : -1;
}

#define MEMBER(name, type, field, flags) {name, type, offsetof(TallyObject, field), flags}
#define ADD_OPERATOR(name) PyModule_AddIntConstant(module, "OP_" #name, OP_##name) < 0 ||
#define ADD_CELL_TYPE(name, type) PyModule_AddIntConstant(module, "CELL_" #name, CELL_##name) < 0 ||
#define ADD_CONSTANT(name) PyModule_AddIntConstant(module, #name, name) < 0 ||

int init_tally(PyObject *module) {
    static PyMethodDef methods[] = {{"_bind", METHOD(bind), METH_VARARGS | METH_KEYWORDS, NULL},
                                    {"_offer", METHOD(offer), METH_VARARGS, NULL},
                                    {"_result", METHOD(result), METH_NOARGS, NULL},
                                    {"_receives", METHOD(receives), METH_NOARGS, NULL},
                                    {NULL}};
    static PyMemberDef members[] = {
        MEMBER("_flags", T_ULONGLONG, core.flags, READONLY), MEMBER("_doom", T_OBJECT, doom, 0),
        MEMBER("_operation", T_OBJECT, operation, 0),        MEMBER("_turn", T_LONG, turn, READONLY),
        MEMBER("_array", T_OBJECT, part.view.obj, READONLY), MEMBER("_op", T_INT, part.op, READONLY),
        MEMBER("_root", T_INT, part.root, READONLY),         {NULL}};
    if (OPERATORS(ADD_OPERATOR) CELL_TYPES(ADD_CELL_TYPE) ADD_CONSTANT(TALLY_DIFFERS) ADD_CONSTANT(TALLY_DECLINED)
            ADD_CONSTANT(TALLY_ASYNC) ADD_CONSTANT(MOST_SMALL_BYTES) init_turns(module) < 0)
        return -1;
    TallyType = ADD_CLASS("Tally", TallyObject, RequestType, .new = tally_new, .traverse = tally_traverse,
                          .clear = tally_clear, .methods = methods, .members = members);
    return TallyType ? 0 : -1;
}
