/* The receiving side of a partitioned transfer: how much of each partition is missing, and the order of arrival.
 * A round that goes through a lane, or in whole groups, runs here alone. Python receives pieces. */
#include "shared_memory.h"

#include <structmember.h>

/* Reading right behind a sender of small partitions takes away the cache lines that it is writing. */
enum { SMALL_READ = 4096, QUIET_NANOSECONDS = 3000 };

/* The order of the tuple that `_use_groups` takes. */
enum { START_ALL, TEST_ANY, STATUS, PROBE, PIECES, NOTE_ARRIVING, GROUP_TOOLS };

typedef struct {
    Request base;
    Py_buffer data;
    Py_ssize_t partitions, each; /* an empty partition still counts as one unit */
    bool unpacks;
    LaneObject *shared;
    bool in_lane;
    PyObject *tools;
    Py_ssize_t group_bytes, group_count, posted;
    uint64_t round, idle_polls;
    double quiet_until;
    Py_ssize_t *missing, *order, arrived;
} Precv;

static bool sender_uses_lane(Precv *self) {
    const uint64_t first = self->shared ? atomic_load(&self->shared->lane.header->first_round) : 0;
    return first && first <= self->round;
}

static PyObject *tool(Precv *self, int which) { return PyTuple_GetItem(self->tools, which); }

static int precv_begin(Request *request) {
    Precv *self = (Precv *)request;
    for (Py_ssize_t k = 0; k < self->partitions; k++) self->missing[k] = self->each;
    self->arrived = self->posted = 0;
    self->quiet_until = 0;
    if (self->in_lane) {
        lane_begin_reading(&self->shared->lane);
    } else {
        if (!self->tools && call_hook(request, HOOK_BEGIN) < 0) return -1;
        if (self->tools && discard(PyObject_CallNoArgs(tool(self, START_ALL))) < 0) return -1;
        if (self->tools) self->posted = self->group_count;
    }
    self->round++;
    return 0;
}

static Py_ssize_t overlap(Precv *self, Py_ssize_t partition, Py_ssize_t begin, Py_ssize_t end) {
    return Py_MIN(end, (partition + 1) * self->each) - Py_MAX(begin, partition * self->each);
}

/* Counts the units begin..end as present. Only the first and the last partition that they touch can stay short. */
static int arrive(Precv *self, Py_ssize_t begin, Py_ssize_t end) {
    Py_ssize_t first = begin / self->each, stop = (end - 1) / self->each + 1, part;
    if ((part = overlap(self, first, begin, end)) < self->missing[first]) self->missing[first++] -= part;
    if (first < stop && (part = overlap(self, stop - 1, begin, end)) < self->missing[stop - 1])
        self->missing[--stop] -= part;
    if (first < stop && self->unpacks && call_hook(self, HOOK_UNPACK, first, stop) < 0) return -1;
    for (Py_ssize_t k = first; k < stop; k++) {
        if (self->missing[k]) self->order[self->arrived++] = k;
        self->missing[k] = 0;
    }
    return 0;
}

static int poll_lane(Precv *self) {
    const bool all_written = atomic_load(&self->shared->lane.header->rounds_written) >= self->round;
    if (!all_written && self->quiet_until && now() < self->quiet_until) return 0;
    self->quiet_until = 0;
    size_t begin, end;
    while (!self->quiet_until && self->arrived < self->partitions &&
           lane_read(&self->shared->lane, self->round, self->data.buf, &begin, &end)) {
        if (arrive(self, (Py_ssize_t)begin, (Py_ssize_t)end) < 0) return -1;
        if (!all_written && end - begin < SMALL_READ) self->quiet_until = now() + 1e-9 * QUIET_NANOSECONDS;
    }
    if (self->arrived < self->partitions) return 0;
    lane_end_reading(&self->shared->lane, self->round);
    return 1;
}

/* 1 if a group's receive has ended. An empty message says that the group comes in pieces. */
static int collect_group(Precv *self) {
    PyObject *found = PyObject_CallNoArgs(tool(self, TEST_ANY));
    if (!found) return -1;
    const Py_ssize_t group = PyLong_AsSsize_t(PyTuple_GetItem(found, 0));
    Py_DECREF(found);
    if (group < 0) return PyErr_Occurred() ? -1 : 0;
    self->posted--;
    PyObject *count = PyObject_GetAttrString(tool(self, STATUS), "count");
    if (!count) return -1;
    const bool whole = PyObject_IsTrue(count);
    Py_DECREF(count);
    const Py_ssize_t begin = group * self->group_bytes, end = Py_MIN(begin + self->group_bytes, self->data.len);
    return whole && begin < end && arrive(self, begin, end) < 0 ? -1 : 1;
}

static int has_notes(Precv *self) {
    if (!self->tools || PyObject_IsTrue(tool(self, PIECES)) || PyObject_IsTrue(tool(self, NOTE_ARRIVING))) return 1;
    return call_for_truth(tool(self, PROBE), NULL);
}

static int poll_messages(Precv *self) {
    engine.called_mpi = true;
    int result = 1;
    while (self->posted && self->tools && result > 0) result = collect_group(self);
    if (result < 0) return -1;
    /* The offer of a lane comes just before the data of the second round. */
    result = self->round == 2 ? 1 : self->arrived < self->partitions ? has_notes(self) : 0;
    if (result < 0 || (result && call_hook(&self->base, HOOK_POLL) < 0)) return -1;
    return self->arrived == self->partitions && !self->posted;
}

static int precv_poll(Request *request) {
    Precv *self = (Precv *)request;
    if (!self->in_lane && sender_uses_lane(self)) {
        if (call_hook(request, HOOK_LEAVE_MESSAGES) < 0) return -1;
        self->in_lane = true;
    }
    const int over = self->in_lane ? poll_lane(self) : poll_messages(self);
    if (over || ++self->idle_polls % IDLE_POLLS_PER_PEER_CHECK) return over;
    return call_hook(request, HOOK_CHECK_PEER);
}

static PyObject *arrive_method(Precv *self, PyObject *args) {
    Py_ssize_t begin, end;
    if (!PyArg_ParseTuple(args, "nn", &begin, &end)) return NULL;
    if (begin < 0 || begin >= end || end > self->partitions * self->each)
        return PyErr_Format(PyExc_ValueError, "%zd..%zd is no part of the buffer", begin, end);
    return none_or_error(arrive(self, begin, end));
}

static Py_ssize_t index_below(PyObject *index, Py_ssize_t limit) {
    const Py_ssize_t k = PyLong_AsSsize_t(index);
    if (k >= 0 && k < limit) return k;
    if (!PyErr_Occurred()) PyErr_SetObject(PyExc_IndexError, index);
    return -1;
}

static PyObject *has_arrived(Precv *self, PyObject *partition) {
    const Py_ssize_t k = index_below(partition, self->partitions);
    return k < 0 ? NULL : PyBool_FromLong(!self->missing[k]);
}

static PyObject *arrival(Precv *self, PyObject *place) {
    const Py_ssize_t k = index_below(place, self->arrived);
    return k < 0 ? NULL : PyLong_FromSsize_t(self->order[k]);
}

static PyObject *use_groups(Precv *self, PyObject *args) {
    PyObject *tools = NULL;
    if (!PyArg_ParseTuple(args, "|nnO!", &self->group_count, &self->group_bytes, &PyTuple_Type, &tools)) return NULL;
    if (tools && PyTuple_Size(tools) != GROUP_TOOLS)
        return PyErr_Format(PyExc_ValueError, "pass %d tools", GROUP_TOOLS);
    replace(&self->tools, tools);
    Py_RETURN_NONE;
}

static void forget(Precv *self) {
    self->partitions = self->arrived = 0;
    self->in_lane = false;
    Py_CLEAR(self->shared);
    Py_CLEAR(self->tools);
    PyBuffer_Release(&self->data);
    PyMem_Free(self->missing);
    self->missing = NULL;
}

static PyObject *divide(Precv *self, PyObject *args) {
    PyObject *data;
    Py_ssize_t partitions;
    int unpacks;
    if (!PyArg_ParseTuple(args, "Onp", &data, &partitions, &unpacks)) return NULL;
    if (partitions < 1 || partitions > INT32_MAX || self->missing)
        return PyErr_Format(PyExc_ValueError, "cannot divide into %zd partitions", partitions);
    if (PyObject_GetBuffer(data, &self->data, PyBUF_WRITABLE) < 0) return NULL;
    if (!(self->missing = PyMem_Calloc(2 * (size_t)partitions, sizeof(Py_ssize_t))))
        return forget(self), PyErr_NoMemory();
    self->order = self->missing + partitions;
    self->partitions = partitions;
    self->each = Py_MAX(1, self->data.len / partitions);
    self->unpacks = unpacks;
    Py_RETURN_NONE;
}

static PyObject *join_lane(Precv *self, PyObject *lane) {
    if (adopt_lane(&self->shared, lane, self->data.len) < 0) return NULL;
    atomic_store(&self->shared->lane.header->joined, 1);
    Py_RETURN_NONE;
}

static PyObject *forget_method(Precv *self, PyObject *unused) { return forget(self), Py_NewRef(Py_None); }

static PyObject *precv_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static const RequestOps ops = {precv_begin, precv_poll};
    return request_new(type, &ops);
}

static int precv_clear(Precv *self) { return forget(self), request_clear(&self->base); }

int init_precv(PyObject *module) {
    static PyMethodDef methods[] = {
        {"_arrive", METHOD(arrive_method), METH_VARARGS, NULL},
        {"_has_arrived", METHOD(has_arrived), METH_O, NULL},
        {"_arrival", METHOD(arrival), METH_O, NULL},
        {"_divide", METHOD(divide), METH_VARARGS, NULL},
        {"_use_groups", METHOD(use_groups), METH_VARARGS, NULL},
        {"_join_lane", METHOD(join_lane), METH_O, NULL},
        {"_forget", METHOD(forget_method), METH_NOARGS, NULL},
        {NULL},
    };
    static PyMemberDef members[] = {
        READ("_round", T_ULONGLONG, Precv, round), READ("_arrived", T_PYSSIZET, Precv, arrived), {NULL}};
    const PyTypeObject *type = ADD_CLASS("Precv", Precv, RequestType, .new = precv_new, .traverse = request_traverse,
                                         .clear = precv_clear, .methods = methods, .members = members);
    return type ? 0 : -1;
}
