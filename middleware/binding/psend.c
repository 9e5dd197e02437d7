/* The sending side of a partitioned transfer: which partitions are ready, and which of them are due to leave.
 * A round that goes through a lane, or in whole groups, runs here alone. Python sends pieces. */
#include "shared_memory.h"

#include <structmember.h>

typedef struct {
    Py_ssize_t unready;
    bool split; /* some of it was taken early, so it cannot leave whole */
    bool whole;
} Group;

/* Each round appends to `items`, and takes them in order. */
typedef struct {
    Py_ssize_t *items, length, taken;
} Queue;

typedef struct {
    Request base;
    Py_buffer data;
    Py_ssize_t partitions, each, per_group, group_count;
    bool aggregates;
    unsigned long only_thread; /* that may call MPI, or 0 for any */
    LaneObject *shared;
    bool in_lane;
    PyObject *starts, *all_sent; /* start each group's send; test them all */
    uint64_t round, idle_polls;
    char *is_ready;
    Group *groups;
    Queue ready;         /* partitions */
    Queue whole, closed; /* groups that are all ready: intact ones, and split ones */
    Py_ssize_t held;     /* partitions that are ready, not taken, and not part of a whole group */
    Py_ssize_t starting; /* threads inside one of `starts` */
    uint64_t holds;      /* how often `held` has left zero */
    bool watched, has_pieces;
} Psend;

static bool waiting(const Queue *queue) { return queue->taken < queue->length; }
static void push(Queue *queue, Py_ssize_t item) { queue->items[queue->length++] = item; }
static Py_ssize_t pop(Queue *queue) { return queue->items[queue->taken++]; }
static void empty(Queue *queue) { queue->length = queue->taken = 0; }

static Py_ssize_t group_size(Psend *self, Py_ssize_t group) {
    return Py_MIN(self->per_group, self->partitions - group * self->per_group);
}

static int psend_begin(Request *request) {
    Psend *self = (Psend *)request;
    const uint64_t round = self->round + 1;
    if (!self->in_lane && self->shared) self->in_lane = lane_enter(&self->shared->lane, round);
    if (!self->in_lane && call_hook(request, HOOK_BEGIN) < 0) return -1;
    memset(self->is_ready, 0, (size_t)self->partitions);
    self->round = round;
    self->held = 0;
    empty(&self->ready), empty(&self->whole), empty(&self->closed);
    self->has_pieces = !self->starts;
    if (self->in_lane) lane_begin_writing(&self->shared->lane, round);
    for (Py_ssize_t k = 0; !self->in_lane && k < self->group_count; k++)
        self->groups[k] = (Group){.unready = group_size(self, k), .split = !self->starts};
    return 0;
}

/* An error is kept for the wait, which may be another thread's. */
static int start_whole_groups(Psend *self) {
    while (waiting(&self->whole) && self->starts) {
        PyObject *start = Py_NewRef(PyTuple_GetItem(self->starts, pop(&self->whole)));
        self->starting++;
        const int result = discard(PyObject_CallNoArgs(start));
        self->starting--;
        Py_DECREF(start);
        if (result < 0 && keep_first_error(&self->base.error) < 0) return -1;
    }
    return 0;
}

static int poll_messages(Psend *self) {
    if (start_whole_groups(self) < 0) return -1;
    if (self->base.error) return 1;
    if (self->has_pieces || self->held) {
        const int over = call_hook(&self->base, HOOK_POLL);
        if (over <= 0 || !self->starts) return over;
    }
    if (self->ready.length < self->partitions || self->starting || waiting(&self->whole)) return 0;
    engine.called_mpi = true;
    return self->all_sent ? call_for_truth(self->all_sent, NULL) : 0;
}

static int poll_lane(Psend *self) {
    return self->ready.length == self->partitions && lane_has_room(&self->shared->lane, self->round);
}

static int psend_poll(Request *request) {
    Psend *self = (Psend *)request;
    const int over = self->in_lane ? poll_lane(self) : poll_messages(self);
    if (over || ++self->idle_polls % IDLE_POLLS_PER_PEER_CHECK) return over;
    return call_hook(request, HOOK_CHECK_PEER);
}

static Py_ssize_t group_of(Psend *self, Py_ssize_t partition) {
    return (uint32_t)partition / (uint32_t)self->per_group;
}

static void enqueue(Psend *self, Py_ssize_t partition) {
    const Py_ssize_t number = group_of(self, partition);
    Group *group = self->groups + number;
    push(&self->ready, partition);
    self->holds += self->held++ == 0;
    if (--group->unready > 0) return;
    group->whole = !group->split;
    push(group->whole ? &self->whole : &self->closed, number);
    if (group->whole) self->held -= group_size(self, number);
}

/* For partitions first..stop that have just been claimed. */
static void mark(Psend *self, Py_ssize_t first, Py_ssize_t stop) {
    if (!self->in_lane) {
        for (Py_ssize_t k = first; k < stop; k++) enqueue(self, k);
        return;
    }
    lane_write(&self->shared->lane, self->round, self->data.buf, (size_t)(first * self->each),
               (size_t)(stop * self->each));
    if ((self->ready.length += stop - first) == self->partitions)
        atomic_store_explicit(&self->shared->lane.header->rounds_written, self->round, memory_order_release);
}

static PyObject *dispatch(Psend *self) {
    if (self->in_lane || (self->only_thread && self->only_thread != PyThread_get_thread_ident())) Py_RETURN_NONE;
    if (start_whole_groups(self) < 0) return NULL;
    if (self->held && (waiting(&self->closed) || !self->aggregates) && call_hook(&self->base, HOOK_FLUSH) < 0)
        return NULL;
    if (!self->held || self->watched) Py_RETURN_NONE;
    self->watched = true;
    return none_or_error(call_hook(&self->base, HOOK_WATCH));
}

/* The index of a partition that is now claimed, or -1 if it may not be marked. */
static Py_ssize_t claim(Psend *self, PyObject *partition) {
    const Py_ssize_t k =
        PyLong_CheckExact(partition) ? PyLong_AsSsize_t(partition) : PyNumber_AsSsize_t(partition, NULL);
    if (k < 0) PyErr_Clear();
    if (k < 0 || k >= self->partitions || self->base.state < ACTIVE || engine.closed || self->is_ready[k]) return -1;
    self->is_ready[k] = true;
    return k;
}

static PyObject *refuse_ready(Psend *self, PyObject *partition) {
    return none_or_error(call_hook(&self->base, HOOK_REFUSE_READY, partition));
}

static PyObject *pready(Psend *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    const Py_ssize_t named = keywords ? PyTuple_Size(keywords) : 0;
    if (count + named != 1 || (named && PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, 0), "partition")))
        return PyErr_Format(PyExc_TypeError, "Pready takes one argument, partition");
    const Py_ssize_t k = claim(self, args[0]);
    if (k < 0) return refuse_ready(self, args[0]);
    mark(self, k, k + 1);
    return dispatch(self);
}

/* Marks all of a tuple of partitions, or none. */
static PyObject *ready_all(Psend *self, PyObject *partitions) {
    const Py_ssize_t count = PyTuple_Size(partitions);
    if (count < 0) return NULL;
    Py_ssize_t claimed = 0, *indices = PyMem_Calloc((size_t)count + 1, sizeof *indices);
    if (!indices) return PyErr_NoMemory();
    while (claimed < count && (indices[claimed] = claim(self, PyTuple_GetItem(partitions, claimed))) >= 0) claimed++;
    for (Py_ssize_t k = 0, first = 0; k < claimed; k++) {
        if (claimed < count) {
            self->is_ready[indices[k]] = false;
        } else if (k + 1 == count || indices[k + 1] != indices[k] + 1) {
            mark(self, indices[first], indices[k] + 1);
            first = k + 1;
        }
    }
    PyMem_Free(indices);
    return claimed < count ? refuse_ready(self, PyTuple_GetItem(partitions, claimed)) : dispatch(self);
}

static PyObject *take_held(Psend *self, PyObject *unused) {
    PyObject *loose = PyList_New(0), *closed = PyList_New(0);
    self->has_pieces |= self->held > 0;
    while (loose && self->held) {
        const Py_ssize_t partition = pop(&self->ready);
        Group *group = self->groups + group_of(self, partition);
        if (group->whole) continue;
        group->split = true;
        self->held--;
        append_new(&loose, PyLong_FromSsize_t(partition));
    }
    while (closed && waiting(&self->closed)) append_new(&closed, PyLong_FromSsize_t(pop(&self->closed)));
    PyObject *result = loose && closed ? PyTuple_Pack(2, loose, closed) : NULL;
    Py_XDECREF(loose);
    Py_XDECREF(closed);
    return result;
}

static PyObject *use_groups(Psend *self, PyObject *args) {
    PyObject *starts = NULL, *all_sent = NULL;
    if (!PyArg_ParseTuple(args, "|O!O", &PyTuple_Type, &starts, &all_sent)) return NULL;
    if (starts && (!all_sent || PyTuple_Size(starts) != self->group_count))
        return PyErr_Format(PyExc_ValueError, "pass a start for each group, and a test");
    replace(&self->starts, starts);
    replace(&self->all_sent, all_sent);
    Py_RETURN_NONE;
}

static void forget(Psend *self) {
    self->partitions = self->group_count = self->held = 0;
    empty(&self->whole), empty(&self->closed);
    self->in_lane = false;
    Py_CLEAR(self->shared);
    Py_CLEAR(self->starts);
    Py_CLEAR(self->all_sent);
    PyBuffer_Release(&self->data);
    PyMem_Free(self->groups);
    self->groups = NULL;
}

static PyObject *divide(Psend *self, PyObject *args) {
    PyObject *data;
    Py_ssize_t partitions, per_group;
    int aggregates;
    if (!PyArg_ParseTuple(args, "Onnpk", &data, &partitions, &per_group, &aggregates, &self->only_thread)) return NULL;
    if (per_group < 1 || per_group > partitions || partitions > INT32_MAX || self->groups)
        return PyErr_Format(PyExc_ValueError, "cannot divide into %zd partitions", partitions);
    if (PyObject_GetBuffer(data, &self->data, PyBUF_SIMPLE) < 0) return NULL;
    const size_t count = (size_t)partitions, groups = (count - 1) / (size_t)per_group + 1;
    self->groups = PyMem_Calloc(1, groups * sizeof(Group) + (2 * groups + count) * sizeof(Py_ssize_t) + count);
    if (!self->groups) return forget(self), PyErr_NoMemory();
    self->whole.items = (Py_ssize_t *)(self->groups + groups);
    self->closed.items = self->whole.items + groups;
    self->ready.items = self->closed.items + groups;
    self->is_ready = (char *)(self->ready.items + count);
    self->partitions = partitions;
    self->each = self->data.len / partitions;
    self->per_group = per_group;
    self->group_count = (Py_ssize_t)groups;
    self->aggregates = aggregates;
    Py_RETURN_NONE;
}

static PyObject *offer_lane(Psend *self, PyObject *lane) {
    return none_or_error(adopt_lane(&self->shared, lane, self->data.len));
}

static PyObject *forget_method(Psend *self, PyObject *unused) { return forget(self), Py_NewRef(Py_None); }
static PyObject *unwatch(Psend *self, PyObject *unused) { return PyBool_FromLong(!(self->watched = self->held)); }
static PyObject *get_unready(Psend *self, void *unused) {
    return PyLong_FromSsize_t(self->partitions - self->ready.length);
}

static PyObject *psend_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static const RequestOps ops = {psend_begin, psend_poll};
    return request_new(type, &ops);
}

static int psend_clear(Psend *self) { return forget(self), request_clear(&self->base); }

int init_psend(PyObject *module) {
    static PyMethodDef methods[] = {
        {"Pready", METHOD(pready), METH_FASTCALL | METH_KEYWORDS,
         "Pready($self, /, partition)\n--\n\nMark a partition ready to be sent. Local; it never blocks."},
        {"_ready_all", METHOD(ready_all), METH_O, NULL},
        {"_take_held", METHOD(take_held), METH_NOARGS, NULL},
        {"_use_groups", METHOD(use_groups), METH_VARARGS, NULL},
        {"_divide", METHOD(divide), METH_VARARGS, NULL},
        {"_offer_lane", METHOD(offer_lane), METH_O, NULL},
        {"_unwatch", METHOD(unwatch), METH_NOARGS, NULL},
        {"_forget", METHOD(forget_method), METH_NOARGS, NULL},
        {NULL},
    };
    static PyMemberDef members[] = {
        READ("_round", T_ULONGLONG, Psend, round), READ("_holds", T_ULONGLONG, Psend, holds),
        READ("_held", T_PYSSIZET, Psend, held),    READ("_starting", T_PYSSIZET, Psend, starting),
        READ("_in_lane", T_BOOL, Psend, in_lane),  {NULL}};
    static PyGetSetDef properties[] = {{"_unready", (getter)get_unready}, {NULL}};
    const PyTypeObject *type =
        ADD_CLASS("Psend", Psend, RequestType, .new = psend_new, .traverse = request_traverse, .clear = psend_clear,
                  .methods = methods, .members = members, .properties = properties);
    return type ? 0 : -1;
}
