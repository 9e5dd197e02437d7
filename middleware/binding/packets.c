/* Packets through the mailbox, for `transfer/sparse_exchange.py`. A note's signature is the number of its call. */
#include "../core/box.h"
#include "shared_memory.h"

typedef struct {
    Mailbox *mailbox;
    PyObject *neighbours; /* a list: each rank's place in the mailbox */
    unsigned long long stream;
} Route;

static int find_route(PyObject *given, Route *route) {
    MailboxObject *mailbox;
    if (!PyArg_Parse(given, "(O!O!K)", MailboxType, &mailbox, &PyList_Type, &route->neighbours, &route->stream))
        return 0;
    route->mailbox = mailbox->mailbox, route->stream |= UNCOUNTED_STREAM;
    return 1;
}

static int neighbour_of(const Route *route, Py_ssize_t rank) {
    return (int)PyLong_AsLong(PyList_GetItem(route->neighbours, rank));
}

static bool post(const Route *route, Py_ssize_t rank, uint64_t number, const Py_buffer *packet) {
    Note note = {.stream = route->stream, .signature = number, .bytes = (uint64_t)packet->len};
    Parcel *parcel = mailbox_take(route->mailbox, note.bytes, &note.slot);
    if (!parcel) return false;
    if (note.slot >= 0) copy_bytes(mailbox_address(route->mailbox, note.slot), packet->buf, note.bytes);
    /* Posted even with no slot, to get the note back. */
    mailbox_post(route->mailbox, neighbour_of(route, rank), parcel, &note, NULL);
    return note.slot >= 0;
}

static PyObject *post_packets(PyObject *module, PyObject *args) {
    Route route;
    unsigned long long number;
    PyObject *packets, *rank, *packet;
    if (!PyArg_ParseTuple(args, "O&KO!", find_route, &route, &number, &PyDict_Type, &packets)) return NULL;
    bool has_room = true;
    for (Py_ssize_t place = 0; has_room && PyDict_Next(packets, &place, &rank, &packet);) {
        Py_buffer view;
        if (PyObject_GetBuffer(packet, &view, PyBUF_SIMPLE) < 0) return NULL;
        has_room = post(&route, PyLong_AsSsize_t(rank), number, &view);
        PyBuffer_Release(&view);
    }
    return PyBool_FromLong(has_room);
}

/* What earlier calls that failed have left is thrown away. */
static PyObject *collect_packets(PyObject *module, PyObject *args) {
    Route route;
    unsigned long long number;
    if (!PyArg_ParseTuple(args, "O&K", find_route, &route, &number)) return NULL;
    PyObject *packets = PyDict_New();
    for (Py_ssize_t rank = 0; packets && rank < Py_SIZE(route.neighbours); rank++)
        for (Note *note;
             packets && (note = mailbox_find(route.mailbox, neighbour_of(&route, rank), route.stream, number));
             acknowledge(note))
            if (note->signature == number && note->slot >= 0)
                store_new(
                    &packets, rank,
                    PyBytes_FromStringAndSize(mailbox_address(route.mailbox, note->slot), (Py_ssize_t)note->bytes));
    return packets;
}

static PyObject *count_user(PyObject *module, PyObject *args) {
    Route route;
    Py_ssize_t bytes;
    int change;
    if (!PyArg_ParseTuple(args, "O&ni", find_route, &route, &bytes, &change)) return NULL;
    mailbox_count_user(route.mailbox, (size_t)bytes, change);
    Py_RETURN_NONE;
}

int init_packets(PyObject *module) {
    static PyMethodDef functions[] = {{"post_packets", post_packets, METH_VARARGS, NULL},
                                      {"collect_packets", collect_packets, METH_VARARGS, NULL},
                                      {"count_user", count_user, METH_VARARGS, NULL},
                                      {NULL}};
    return PyModule_AddFunctions(module, functions);
}
