/* `core/indices.h` for Python. `arrays/index_arrays.py` and `arrays/ghost_lists.py` make the buffers. */
#include "../core/indices.h"
#include "binding.h"

static PyObject *locate_function(PyObject *module, PyObject *args) {
    Py_buffer starts, indices, found;
    Py_ssize_t size, parts, length, offset;
    if (!PyArg_ParseTuple(args, "(nnnny*)y*w*", &size, &parts, &length, &offset, &starts, &indices, &found))
        return NULL;
    const Deal deal = {size, parts, length, offset, starts.len ? starts.buf : NULL};
    const Py_ssize_t count = indices.len / 8;
    const Py_ssize_t done = locate(&deal, indices.buf, count, found.buf, (int64_t *)found.buf + count);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&indices);
    PyBuffer_Release(&found);
    return PyLong_FromSsize_t(done);
}

static PyObject *group_by_part_function(PyObject *module, PyObject *args) {
    Py_buffer indices, stops, numbers, turns;
    Py_ssize_t size, parts, length, offset;
    PyObject *starts;
    if (!PyArg_ParseTuple(args, "(nnnnO)y*w*w*w*", &size, &parts, &length, &offset, &starts, &indices, &stops, &numbers,
                          &turns))
        return NULL;
    group_by_part(&(Deal){size, parts, length, offset, NULL}, indices.buf, indices.len / 8, stops.buf, numbers.buf,
                  turns.buf);
    PyBuffer_Release(&indices);
    PyBuffer_Release(&stops);
    PyBuffer_Release(&numbers);
    PyBuffer_Release(&turns);
    Py_RETURN_NONE;
}

static PyObject *find_runs_function(PyObject *module, PyObject *args) {
    Py_buffer rows, runs;
    Py_ssize_t shortest;
    if (!PyArg_ParseTuple(args, "y*nw*", &rows, &shortest, &runs)) return NULL;
    const Py_ssize_t found = find_runs(rows.buf, rows.len / 4, shortest, runs.buf);
    PyBuffer_Release(&rows);
    PyBuffer_Release(&runs);
    return PyLong_FromSsize_t(found);
}

int init_indices(PyObject *module) {
    static PyMethodDef functions[] = {{"locate", locate_function, METH_VARARGS, NULL},
                                      {"group_by_part", group_by_part_function, METH_VARARGS, NULL},
                                      {"find_runs", find_runs_function, METH_VARARGS, NULL},
                                      {NULL}};
    return PyModule_AddFunctions(module, functions);
}
