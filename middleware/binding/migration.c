/* `split_rows` and `join_rows`, the two halves of a migration. `arrays/migration.py` checks their arguments. */
#include "../core/migration.h"
#include "binding.h"

static Py_ssize_t row_bytes_of(const Py_buffer *column) {
    Py_ssize_t bytes = column->itemsize;
    for (int k = 1; k < column->ndim; k++) bytes *= column->shape[k];
    return bytes;
}

static void release_all(Py_buffer *views, Py_ssize_t count) {
    while (count--) PyBuffer_Release(&views[count]);
    PyMem_Free(views);
}

/* The buffers of a list of contiguous arrays, and the `width` of a row of them all; or NULL. */
static Py_buffer *pin_all(PyObject *arrays, Py_ssize_t *width) {
    Py_buffer *views = PyMem_New(Py_buffer, (size_t)Py_SIZE(arrays));
    if (!views) return PyErr_NoMemory(), NULL;
    *width = 0;
    for (Py_ssize_t k = 0; k < Py_SIZE(arrays); k++) {
        if (PyObject_GetBuffer(PyList_GetItem(arrays, k), &views[k], PyBUF_ND) < 0) return release_all(views, k), NULL;
        *width += row_bytes_of(&views[k]);
    }
    return views;
}

static PyObject *packet_of(const Py_buffer *columns, Py_ssize_t column_count, Py_ssize_t width, const int64_t *rows,
                           Py_ssize_t count) {
    PyObject *packet = PyBytes_FromStringAndSize(NULL, count * width);
    char *to = packet ? PyBytes_AsString(packet) : NULL;
    for (Py_ssize_t k = 0; to && k < column_count; k++)
        to = copy_listed_rows(to, columns[k].buf, row_bytes_of(&columns[k]), rows, count);
    return packet;
}

/* A counting sort of the leavers by rank, over only the span of ranks that they go to. */
static PyObject *packets_of(const int64_t *ranks, const int64_t *leavers, Py_ssize_t count, int64_t low, int64_t high,
                            PyObject *arrays) {
    const Py_ssize_t span = Py_MAX(high - low + 1, 0);
    Py_ssize_t width;
    Py_buffer *columns = pin_all(arrays, &width);
    if (!columns) return NULL;
    int64_t *ends = PyMem_New(int64_t, (size_t)(span + 1 + count)), *sorted = ends ? ends + span + 1 : NULL;
    PyObject *packets = ends ? PyDict_New() : PyErr_NoMemory();
    if (packets) {
        memset(ends, 0, (size_t)(span + 1) * sizeof *ends);
        for (Py_ssize_t k = 0; k < count; k++)
            if (ranks[leavers[k]] >= 0) ends[ranks[leavers[k]] - low + 1]++;
        for (Py_ssize_t r = 0; r < span; r++) ends[r + 1] += ends[r];
        for (Py_ssize_t k = 0; k < count; k++)
            if (ranks[leavers[k]] >= 0) sorted[ends[ranks[leavers[k]] - low]++] = leavers[k];
    }
    for (Py_ssize_t r = 0, first = 0; packets && r < span; first = ends[r++])
        if (ends[r] > first)
            store_new(&packets, low + r, packet_of(columns, Py_SIZE(arrays), width, sorted + first, ends[r] - first));
    PyMem_Free(ends);
    release_all(columns, Py_SIZE(arrays));
    return packets;
}

static PyObject *split_rows(PyObject *module, PyObject *args) {
    Py_buffer given, room;
    Py_ssize_t own, size, no_rank;
    PyObject *columns;
    if (!PyArg_ParseTuple(args, "y*w*nnnO!", &given, &room, &own, &size, &no_rank, &PyList_Type, &columns)) return NULL;
    const int64_t *ranks = given.buf, *leavers = room.buf;
    const Py_ssize_t count = find_leavers(ranks, given.len / 8, own, room.buf);
    int64_t low = size, high = -1;
    Py_ssize_t k = 0;
    for (; k < count; k++) {
        const int64_t rank = ranks[leavers[k]];
        if (rank == -1 || rank == no_rank) continue;
        if (rank < 0 || rank >= size) break;
        low = Py_MIN(low, rank), high = Py_MAX(high, rank);
    }
    PyObject *result = k < count ? Py_BuildValue("LO", (long long)leavers[k], Py_None)
                                 : Py_BuildValue("nN", count, packets_of(ranks, leavers, count, low, high, columns));
    PyBuffer_Release(&given);
    PyBuffer_Release(&room);
    return result;
}

/* Appends the packets of the ranks below `own`, or of those above it, to a column that begins `before` bytes into
 * a row. */
static char *append_packets(char *to, PyObject *packets, long own, bool below, Py_ssize_t width, Py_ssize_t before,
                            Py_ssize_t row_bytes) {
    PyObject *rank, *packet;
    Py_buffer view;
    for (Py_ssize_t place = 0; to && PyDict_Next(packets, &place, &rank, &packet);) {
        if ((PyLong_AsLong(rank) < own) != below) continue;
        if (PyObject_GetBuffer(packet, &view, PyBUF_SIMPLE) < 0) return NULL;
        const Py_ssize_t count = view.len / width;
        memcpy(to, (char *)view.buf + count * before, (size_t)(count * row_bytes));
        to += count * row_bytes;
        PyBuffer_Release(&view);
    }
    return to;
}

static PyObject *join_rows(PyObject *module, PyObject *args) {
    Py_buffer leavers;
    Py_ssize_t count, width, before = 0;
    long own;
    PyObject *old, *packets, *new;
    if (!PyArg_ParseTuple(args, "y*nlO!O!O!", &leavers, &count, &own, &PyList_Type, &old, &PyDict_Type, &packets,
                          &PyList_Type, &new))
        return NULL;
    Py_buffer *sources = pin_all(old, &width), *targets = sources ? pin_all(new, &width) : NULL;
    for (Py_ssize_t k = 0; targets && k < Py_SIZE(old) && !PyErr_Occurred(); k++) {
        const Py_ssize_t row_bytes = row_bytes_of(&sources[k]);
        char *to = append_packets(targets[k].buf, packets, own, true, width, before, row_bytes);
        if (to) to = copy_other_rows(to, sources[k].buf, row_bytes, sources[k].shape[0], leavers.buf, count);
        append_packets(to, packets, own, false, width, before, row_bytes);
        before += row_bytes;
    }
    if (sources) release_all(sources, Py_SIZE(old));
    if (targets) release_all(targets, Py_SIZE(new));
    PyBuffer_Release(&leavers);
    return none_or_error(PyErr_Occurred() ? -1 : 0);
}

int init_migration(PyObject *module) {
    static PyMethodDef functions[] = {
        {"split_rows", split_rows, METH_VARARGS, NULL}, {"join_rows", join_rows, METH_VARARGS, NULL}, {NULL}};
    return PyModule_AddFunctions(module, functions);
}
