/* The sending side of a partitioned transfer: which partitions are ready, and which of them are due to leave.
 * Python sends the messages; a round that goes through a lane runs here alone. */
#include "lane.h"

#include <string.h>

typedef struct {
    Py_ssize_t unready;
    bool split; /* some of it was taken early, so it cannot leave whole */
    bool whole;
} Group;

typedef struct {
    Request base;
    Py_buffer data;
    Py_ssize_t partitions, per_group, group_count;
    bool aggregates;
    Lane *lane;
    bool in_lane;
    uint64_t round, idle_polls;
    char *is_ready;
    Group *groups;
    Py_ssize_t *queue, marked, taken; /* the partitions in the order of their Pready */
    Py_ssize_t *full, full_count;     /* groups that are all ready, and not yet taken */
    Py_ssize_t held;                  /* ready, not taken, and not part of a whole group */
    uint64_t holds;                   /* how often `held` has left zero */
    bool watched, due;
} Psend;

static Py_ssize_t group_size(Psend *self, Py_ssize_t group) {
    return Py_MIN(self->per_group, self->partitions - group * self->per_group);
}

static int psend_begin(Request *request) {
    Psend *self = (Psend *)request;
    memset(self->is_ready, 0, (size_t)self->partitions);
    self->round++;
    self->marked = self->taken = self->full_count = self->held = 0;
    if (!self->in_lane && self->lane && atomic_load(&self->lane->header->joined)) {
        atomic_store(&self->lane->header->rounds_read, self->round - 1);
        atomic_store(&self->lane->header->first_round, self->round);
        self->in_lane = true;
    }
    if (self->in_lane) return self->lane->logged = 0;
    /* The receiver has posted nothing in the first round, and an empty message means a split group. */
    for (Py_ssize_t k = 0; k < self->group_count; k++)
        self->groups[k] = (Group){.unready = group_size(self, k), .split = self->round == 1 || !self->data.len};
    return 0;
}

static int psend_poll(Request *request) {
    Psend *self = (Psend *)request;
    int over;
    if (self->in_lane) /* the next round needs the other slot */
        over = self->marked == self->partitions && atomic_load(&self->lane->header->rounds_read) + 1 >= self->round;
    else
        over = call_hook(request, "_poll", NULL);
    if (over || ++self->idle_polls % IDLE_POLLS_PER_PEER_CHECK) return over;
    return call_hook(request, "_check_peer", NULL);
}

static void enqueue(Psend *self, Py_ssize_t partition) {
    const Py_ssize_t number = partition / self->per_group;
    Group *group = self->groups + number;
    self->queue[self->marked++] = partition;
    self->holds += self->held++ == 0;
    if (--group->unready > 0) return;
    self->full[self->full_count++] = number;
    self->due = true;
    if ((group->whole = !group->split)) self->held -= group_size(self, number);
}

/* For partitions first..stop that have just been claimed. */
static void mark(Psend *self, Py_ssize_t first, Py_ssize_t stop) {
    if (self->in_lane) {
        const size_t each = (size_t)(self->data.len / self->partitions);
        lane_write(self->lane, self->round, self->data.buf, (size_t)first * each, (size_t)stop * each);
        self->marked += stop - first;
    } else {
        for (Py_ssize_t k = first; k < stop; k++) enqueue(self, k);
    }
}

static PyObject *dispatch(Psend *self) {
    if (self->due || (self->held && !self->aggregates)) {
        self->due = false;
        if (call_hook(&self->base, "_send_due", NULL) < 0) return NULL;
    }
    if (!self->held || self->watched) Py_RETURN_NONE;
    self->watched = true;
    return none_or_error(call_hook(&self->base, "_watch", NULL));
}

/* The index of a partition that is now claimed, or -1 if it may not be marked. */
static Py_ssize_t claim(Psend *self, PyObject *partition) {
    const Py_ssize_t k = PyLong_CheckExact(partition) ? PyLong_AsSsize_t(partition) : PyNumber_AsSsize_t(partition, NULL);
    if (k < 0) PyErr_Clear();
    if (k < 0 || k >= self->partitions || self->base.state < ACTIVE || engine.closed || self->is_ready[k]) return -1;
    self->is_ready[k] = true;
    return k;
}

static PyObject *refuse_ready(Psend *self, PyObject *partition) {
    return none_or_error(call_hook(&self->base, "_refuse_ready", partition));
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

static int append_index(PyObject *list, Py_ssize_t index) {
    PyObject *item = PyLong_FromSsize_t(index);
    const int result = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return result;
}

static PyObject *take(Psend *self, PyObject *flush) {
    PyObject *whole = PyList_New(0), *loose = PyList_New(0), *closed = PyList_New(0), *result = NULL;
    if (!whole || !loose || !closed) goto out;
    for (Py_ssize_t k = 0; k < self->full_count; k++)
        if (append_index(self->groups[self->full[k]].whole ? whole : closed, self->full[k]) < 0) goto out;
    self->full_count = 0;
    if (flush == Py_True || PyList_Size(closed)) {
        for (; self->held; self->taken++) {
            Group *group = self->groups + self->queue[self->taken] / self->per_group;
            if (group->whole) continue;
            if (append_index(loose, self->queue[self->taken]) < 0) goto out;
            group->split = true;
            self->held--;
        }
    }
    result = PyTuple_Pack(3, whole, loose, closed);
out:
    Py_XDECREF(whole);
    Py_XDECREF(loose);
    Py_XDECREF(closed);
    return result;
}

static void forget(Psend *self) {
    self->partitions = self->group_count = self->full_count = self->held = 0;
    self->in_lane = false;
    Py_CLEAR(self->lane);
    PyBuffer_Release(&self->data);
    PyMem_Free(self->groups);
    self->groups = NULL;
}

static PyObject *divide(Psend *self, PyObject *args) {
    PyObject *data;
    Py_ssize_t partitions, per_group;
    int aggregates;
    if (!PyArg_ParseTuple(args, "Onnp", &data, &partitions, &per_group, &aggregates)) return NULL;
    if (partitions < 1 || partitions > INT32_MAX || per_group < 1 || self->groups)
        return PyErr_Format(PyExc_ValueError, "cannot divide into %zd partitions", partitions);
    if (PyObject_GetBuffer(data, &self->data, PyBUF_SIMPLE) < 0) return NULL;
    const size_t count = (size_t)partitions, groups = (count - 1) / (size_t)per_group + 1;
    self->groups = PyMem_Calloc(1, groups * sizeof(Group) + (groups + count) * sizeof(Py_ssize_t) + count);
    if (!self->groups) return forget(self), PyErr_NoMemory();
    self->full = (Py_ssize_t *)(self->groups + groups);
    self->queue = self->full + groups;
    self->is_ready = (char *)(self->queue + count);
    self->partitions = partitions;
    self->per_group = per_group;
    self->group_count = (Py_ssize_t)groups;
    self->aggregates = aggregates;
    Py_RETURN_NONE;
}

static PyObject *offer_lane(Psend *self, PyObject *lane) {
    return none_or_error(lane_adopt(&self->lane, lane, self->data.len));
}

static PyObject *forget_method(Psend *self, PyObject *unused) { return forget(self), Py_NewRef(Py_None); }
static PyObject *unwatch(Psend *self, PyObject *unused) { return PyBool_FromLong(!(self->watched = self->held)); }
static PyObject *get_round(Psend *self, void *unused) { return PyLong_FromUnsignedLongLong(self->round); }
static PyObject *get_holds(Psend *self, void *unused) { return PyLong_FromUnsignedLongLong(self->holds); }
static PyObject *get_unready(Psend *self, void *unused) { return PyLong_FromSsize_t(self->partitions - self->marked); }
static PyObject *has_untaken(Psend *self, void *unused) { return PyBool_FromLong(self->held || self->full_count); }
static PyObject *get_in_lane(Psend *self, void *unused) { return PyBool_FromLong(self->in_lane); }
static int psend_finish(Request *request) { return 0; }

static PyObject *psend_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static const RequestOps ops = {psend_begin, psend_poll, psend_finish};
    return request_new(type, &ops);
}

static int psend_clear(Psend *self) { return forget(self), request_clear(&self->base); }

int init_psend(PyObject *module) {
    static PyMethodDef methods[] = {
        {"Pready", METHOD(pready), METH_FASTCALL | METH_KEYWORDS,
         "Pready($self, /, partition)\n--\n\nMark a partition ready to be sent. Local; it never blocks."},
        {"_ready_all", METHOD(ready_all), METH_O, NULL},
        {"_take", METHOD(take), METH_O, NULL},
        {"_divide", METHOD(divide), METH_VARARGS, NULL},
        {"_offer_lane", METHOD(offer_lane), METH_O, NULL},
        {"_unwatch", METHOD(unwatch), METH_NOARGS, NULL},
        {"_forget", METHOD(forget_method), METH_NOARGS, NULL},
        {NULL},
    };
    static PyGetSetDef properties[] = {
        {"_round", (getter)get_round},         {"_holds", (getter)get_holds},     {"_unready", (getter)get_unready},
        {"_has_untaken", (getter)has_untaken}, {"_in_lane", (getter)get_in_lane}, {NULL},
    };
    PyType_Slot slots[] = {{Py_tp_new, psend_new},     {Py_tp_traverse, request_traverse},
                           {Py_tp_clear, psend_clear}, {Py_tp_dealloc, collectable_dealloc},
                           {Py_tp_methods, methods},   {Py_tp_getset, properties},
                           {0}};
    PyType_Spec spec = {"middleware.kernels._core.Psend", sizeof(Psend), 0, COLLECTABLE, slots};
    return add_type(module, &spec, RequestType) ? 0 : -1;
}
