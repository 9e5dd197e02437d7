/* Startall and the wait of Waitall, over any mix of our requests and mpi4py's. */
#include "shortcuts.h"

enum { PASSES_PER_SWEEP = 1024, PASSES_PER_SWEPT_ENTRY = 8 };

typedef struct {
    PyObject *entries;  /* a consumed request gives way to None, or to its error */
    PyObject *statuses; /* or None */
    Py_ssize_t count, next, passes;
    bool peek, failed;
} Batch;

static bool is_native(PyObject *entry) { return PyObject_TypeCheck(entry, (PyTypeObject *)engine.native_type); }

/* `Request(other)` is null to the engine, and only names `other`. */
static int replace_with_original(PyObject *entries, Py_ssize_t k) {
    PyObject *original = PyObject_GetAttr(PyList_GetItem(entries, k), engine.hook_names[HOOK_ORIGINAL]);
    return original && original != Py_None ? PyList_SetItem(entries, k, original) : discard(original);
}

/* A list of our own, which no callback or other thread can change. */
PyObject *list_of_requests(PyObject *requests) {
    PyObject *entries = PySequence_List(requests);
    const Py_ssize_t count = entries ? PyList_Size(entries) : 0;
    for (Py_ssize_t k = 0; entries && k < count; k++) {
        PyObject *entry = PyList_GetItem(entries, k);
        if (is_ours(entry)) {
            const bool never_started = ((Request *)entry)->state == NULL_REQUEST && !((Request *)entry)->start_serial;
            if (never_started && replace_with_original(entries, k) < 0) Py_CLEAR(entries);
        } else if (!is_native(entry)) {
            PyErr_Format(PyExc_TypeError, "requests[%zd]=%R: pass a request, or MPI.REQUEST_NULL", k, entry);
            Py_CLEAR(entries);
        }
    }
    return entries;
}

static PyObject *status_at(Batch *batch, Py_ssize_t k) {
    return batch->statuses == Py_None ? Py_None : PyList_GetItem(batch->statuses, k);
}

/* Records how the consumption of entry `k` went. */
static int record(Batch *batch, Py_ssize_t k, int result) {
    PyObject *error = NULL;
    if (result < 0 && keep_first_error(&error) < 0) return -1;
    batch->failed |= result < 0;
    return PyList_SetItem(batch->entries, k, error ? error : Py_NewRef(Py_None));
}

static int poll_native(Batch *batch, Py_ssize_t k, PyObject *entry) {
    engine.called_mpi = true;
    PyObject *test = batch->peek ? engine.native_peek : engine.native_test;
    const int over = truth_of(PyObject_CallFunctionObjArgs(test, entry, status_at(batch, k), NULL));
    if (over == 0 || (over > 0 && batch->peek)) return over;
    if (!batch->peek) return record(batch, k, over) < 0 ? -1 : 1;
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    PyErr_Clear(); /* the test that consumes it raises again */
    return batch->failed = true;
}

/* Only the entry whose turn it is gets finished, so that sums are made in the order of the list. */
static int poll_entry(Batch *batch, Py_ssize_t k) {
    PyObject *entry = PyList_GetItem(batch->entries, k);
    if (!is_ours(entry)) return is_native(entry) ? poll_native(batch, k, entry) : 1;
    Request *request = (Request *)entry;
    const int over = k == batch->next ? request_settle(request) : request_advance(request);
    batch->failed |= request->error && !request->freed;
    return over;
}

/* A pass costs one poll. Now and then a sweep looks for a failure that a pending request would hide. */
static int batch_is_over(PyObject *argument) {
    Batch *batch = (Batch *)argument;
    for (; batch->next < batch->count && !batch->failed; batch->next++, batch->passes = 0) {
        if (!batch->passes) test_natives(batch->entries, batch->next);
        const int over = poll_entry(batch, batch->next);
        if (over < 0) return -1;
        if (over) continue;
        if (++batch->passes < PASSES_PER_SWEEP + PASSES_PER_SWEPT_ENTRY * (batch->count - batch->next)) return 0;
        batch->passes = 0;
        for (Py_ssize_t k = batch->next + 1; k < batch->count; k++)
            if (poll_entry(batch, k) < 0) return -1;
        return batch->failed;
    }
    return 1;
}

static int consume_ours(Batch *batch) {
    for (Py_ssize_t k = 0; k < batch->count; k++) {
        PyObject *entry = PyList_GetItem(batch->entries, k);
        if (is_ours(entry) && record(batch, k, request_consume((Request *)entry, status_at(batch, k))) < 0) return -1;
    }
    return 0;
}

static PyObject *wait_all(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "wait_all takes four arguments");
    Batch batch = {list_of_requests(args[1]), args[2], .peek = args[3] == Py_True};
    if (!batch.entries) return NULL;
    batch.count = PyList_Size(batch.entries);
    int result = 0;
    if (batch.statuses != Py_None && PyList_Size(batch.statuses) != batch.count) {
        PyErr_SetString(PyExc_ValueError, "wait_all takes a list of one status for each request");
        result = -1;
    }
    PyObject *subject = result < 0 ? NULL : PyTuple_Pack(2, args[0], batch.entries);
    result = subject ? wait_until(batch_is_over, (PyObject *)&batch, subject) : -1;
    Py_XDECREF(subject);
    if (result >= 0 && !batch.failed && !batch.peek) result = consume_ours(&batch);
    if (result >= 0 && (batch.failed || batch.peek)) return batch.entries;
    Py_DECREF(batch.entries);
    return none_or_error(result);
}

static bool can_start(PyObject *entry) {
    if (!is_ours(entry)) return PyObject_HasAttrString(entry, "Startall");
    return ((Request *)entry)->state == INACTIVE && ((Request *)entry)->persistent;
}

static int refuse_start(PyObject *entry, Py_ssize_t k) {
    if (is_ours(entry) && (((Request *)entry)->persistent || ((Request *)entry)->state == NULL_REQUEST))
        return call_hook(entry, HOOK_REFUSE, "Startall");
    PyErr_Format(PyExc_TypeError, "requests[%zd]=%R: Startall takes only persistent requests", k, entry);
    return -1;
}

/* A subclass may have a Start of its own, so it is called by name. */
static PyObject *start_all(PyObject *module, PyObject *requests) {
    PyObject *entries = list_of_requests(requests);
    if (!entries) return NULL;
    const Py_ssize_t count = PyList_Size(entries);
    int result = 0;
    for (Py_ssize_t k = 0; result == 0 && k < count; k++)
        if (!can_start(PyList_GetItem(entries, k))) result = refuse_start(PyList_GetItem(entries, k), k);
    for (Py_ssize_t k = 0; result == 0 && k < count;) {
        const Py_ssize_t started = start_natives(entries, k);
        result = started < 0 ? -1 : started ? 0 : discard(hook_result(PyList_GetItem(entries, k), HOOK_START));
        k += Py_MAX(started, 1);
    }
    Py_DECREF(entries);
    return none_or_error(result);
}

static uint64_t serial_of(PyObject *entry) { return is_ours(entry) ? ((Request *)entry)->start_serial : 0; }

static PyObject *rounds_of(PyObject *module, PyObject *requests) {
    PyObject *rounds = list_of_requests(requests);
    for (Py_ssize_t k = 0; rounds && k < PyList_Size(rounds); k++) {
        PyObject *entry = PyList_GetItem(rounds, k), *serial = PyLong_FromUnsignedLongLong(serial_of(entry));
        PyObject *round = serial ? PyTuple_Pack(2, entry, serial) : NULL;
        Py_XDECREF(serial);
        if (!round || PyList_SetItem(rounds, k, round) < 0) Py_CLEAR(rounds);
    }
    return rounds;
}

int join_async(PyObject *async_id, Request *request) {
    PyObject *pool = Py_XNewRef(PyDict_GetItem(engine.async_pools, async_id));
    if (!pool && (pool = PyList_New(0)) && PyDict_SetItem(engine.async_pools, async_id, pool) < 0) Py_CLEAR(pool);
    PyObject *round = pool ? Py_BuildValue("(OK)", request, (unsigned long long)request->start_serial) : NULL;
    const int result = round ? PyList_Append(pool, round) : -1;
    Py_XDECREF(round);
    Py_XDECREF(pool);
    return result;
}

static PyObject *still_current(PyObject *module, PyObject *rounds) {
    PyObject *requests = PyList_Check(rounds) ? PyList_New(0) : PyErr_Format(PyExc_TypeError, "pass a list");
    for (Py_ssize_t k = 0; requests && k < PyList_Size(rounds); k++) {
        PyObject *round = PyList_GetItem(rounds, k);
        PyObject *serial = PyTuple_GetItem(round, 1), *entry = serial ? PyTuple_GetItem(round, 0) : NULL;
        if (!entry || (PyLong_AsUnsignedLongLongMask(serial) == serial_of(entry) && PyList_Append(requests, entry) < 0))
            Py_CLEAR(requests);
    }
    return requests;
}

static PyObject *checked_requests(PyObject *module, PyObject *requests) { return list_of_requests(requests); }

int init_lists(PyObject *module) {
    static PyMethodDef functions[] = {
        {"wait_all", METHOD(wait_all), METH_FASTCALL, NULL},  {"start_all", start_all, METH_O, NULL},
        {"checked_requests", checked_requests, METH_O, NULL}, {"rounds_of", rounds_of, METH_O, NULL},
        {"still_current", still_current, METH_O, NULL},       {NULL}};
    return PyModule_AddFunctions(module, functions);
}
