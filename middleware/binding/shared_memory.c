#include "shared_memory.h"

#include "../core/atomics.h"

#include <errno.h>

typedef struct {
    PyObject_HEAD
    Segment segment;
} SegmentObject;

static PyTypeObject *SegmentType, *LaneType;
PyTypeObject *MailboxType;

static PyObject *or_os_error(PyObject *made, int error) {
    if (!error) return made;
    Py_DECREF(made);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *segment_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int file;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "in", &file, &size)) return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    return self ? or_os_error(self, segment_map_file(&((SegmentObject *)self)->segment, file, (size_t)size)) : NULL;
}

static int segment_buffer(SegmentObject *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->segment.base, (Py_ssize_t)self->segment.size, 0, flags);
}

static void segment_dealloc(SegmentObject *self) {
    segment_close(&self->segment);
    free_object((PyObject *)self);
}

static PyObject *mailbox_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *segment;
    int rank, size;
    Py_ssize_t room;
    if (!PyArg_ParseTuple(args, "O!iin", SegmentType, &segment, &rank, &size, &room)) return NULL;
    MailboxObject *self = (MailboxObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->segment = Py_NewRef(segment);
    const int error = mailbox_open(&self->mailbox, &((SegmentObject *)segment)->segment, rank, size, (size_t)room);
    return or_os_error((PyObject *)self, error);
}

static void mailbox_dealloc(MailboxObject *self) {
    mailbox_close(self->mailbox);
    Py_DECREF(self->segment);
    free_object((PyObject *)self);
}

static PyObject *get_room(MailboxObject *self, void *unused) { return PyLong_FromSize_t(mailbox_room(self->mailbox)); }

static PyObject *revoke_method(MailboxObject *self, PyObject *unused) {
    mailbox_revoke(self->mailbox);
    Py_RETURN_NONE;
}

static PyObject *open_lane(PyObject *module, PyObject *args) {
    Py_ssize_t size, partitions;
    unsigned long long secret;
    int number = -1;
    if (!PyArg_ParseTuple(args, "nnK|i", &size, &partitions, &secret, &number)) return NULL;
    PyObject *self = PyType_GenericAlloc(LaneType, 0);
    if (!self || !lane_open(&((LaneObject *)self)->lane, (size_t)size, (size_t)partitions, secret, number)) return self;
    Py_DECREF(self);
    Py_RETURN_NONE;
}

static void lane_dealloc(LaneObject *self) {
    lane_close(&self->lane);
    free_object((PyObject *)self);
}

static PyObject *get_segment(LaneObject *self, void *unused) { return PyLong_FromLong(self->lane.segment.number); }

int adopt_lane(LaneObject **field, PyObject *lane, Py_ssize_t size) {
    if (*field || !Py_IS_TYPE(lane, LaneType) || ((LaneObject *)lane)->lane.size != (size_t)size) {
        PyErr_SetString(PyExc_ValueError, "a request takes one lane, of its own size");
        return -1;
    }
    *field = (LaneObject *)Py_NewRef(lane);
    return 0;
}

static PyObject *apply_to_cell(PyObject *module, PyObject *args) {
    Py_buffer cell;
    int operation;
    unsigned long long value;
    if (!PyArg_ParseTuple(args, "w*CK", &cell, &operation, &value)) return NULL;
    const bool usable = (cell.len == 4 || cell.len == 8) && (uintptr_t)cell.buf % (uintptr_t)cell.len == 0;
    PyObject *before = usable
                           ? PyLong_FromUnsignedLongLong(fetch_and_apply(cell.buf, (size_t)cell.len, operation, value))
                           : PyErr_Format(PyExc_ValueError, "an atomic cell must be 4 or 8 aligned bytes");
    PyBuffer_Release(&cell);
    return before;
}

static PyObject *memory_fence(PyObject *module, PyObject *unused) {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    Py_RETURN_NONE;
}

static PyObject *addresses_left(PyObject *module, PyObject *unused) {
    return PyLong_FromSize_t(segments_addresses_left());
}
static PyObject *reserved_bytes(PyObject *module, PyObject *unused) { return PyLong_FromSize_t(segments_reserved()); }

static PyObject *limit_reserved_bytes(PyObject *module, PyObject *most) {
    const size_t bytes = PyLong_AsSize_t(most);
    if (PyErr_Occurred()) return NULL;
    segments_limit_reserved(bytes);
    Py_RETURN_NONE;
}

int init_shared_memory(PyObject *module) {
    static PyMethodDef functions[] = {{"addresses_left", addresses_left, METH_NOARGS, NULL},
                                      {"reserved_bytes", reserved_bytes, METH_NOARGS, NULL},
                                      {"limit_reserved_bytes", limit_reserved_bytes, METH_O, NULL},
                                      {"open_lane", open_lane, METH_VARARGS, NULL},
                                      {"fetch_and_apply", apply_to_cell, METH_VARARGS, NULL},
                                      {"memory_fence", memory_fence, METH_NOARGS, NULL},
                                      {NULL}};
    static PyMethodDef methods[] = {{"revoke", METHOD(revoke_method), METH_NOARGS, NULL}, {NULL}};
    static PyGetSetDef properties[] = {{"room", (getter)get_room}, {NULL}};
    static PyGetSetDef lane_properties[] = {{"segment", (getter)get_segment}, {NULL}};
    if (segments_guard_forks()) return PyErr_NoMemory(), -1;
    if (!(SegmentType = ADD_CLASS("Segment", SegmentObject, .new = segment_new, .dealloc = segment_dealloc,
                                  .get_buffer = segment_buffer)) ||
        !(MailboxType = ADD_CLASS("Mailbox", MailboxObject, .new = mailbox_new, .dealloc = mailbox_dealloc,
                                  .methods = methods, .properties = properties)) ||
        !(LaneType = ADD_CLASS("Lane", LaneObject, .dealloc = lane_dealloc, .properties = lane_properties)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
