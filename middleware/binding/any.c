/* Waitany and its kin: take the first request that is over, but prefer those that an earlier call passed over.
 * No more are marked as passed over while one of the marked is over, so none starves. */
#include "binding.h"

enum { BUFFERS, OBJECTS, PEEK }; /* as `Mode` in requests/polling.py */
enum { PENDING, IDLE, SERVED };

typedef struct {
    Py_ssize_t index;
    bool idle;
} Candidate;

typedef struct {
    PyObject *entries, *status, *mode, *value;
    Candidate *candidates; /* the entries that are not null: first the `marked`, then the others */
    Py_ssize_t count, marked, served;
    bool block;
} Choice;

/* mpi4py's requests have no room for a mark and no hash. Theirs are kept by address, and go when they do. */
static PyObject *forget(PyObject *address, PyObject *unused) {
    return none_or_error(PyDict_GetItem(engine.native_marks, address) ? PyDict_DelItem(engine.native_marks, address)
                                                                      : 0);
}

static int set_mark(PyObject *entry, bool marked) {
    static PyMethodDef on_drop = {"forget", forget, METH_O, NULL};
    if (is_ours(entry)) {
        ((Request *)entry)->passed_over = marked ? ((Request *)entry)->start_serial : 0;
        return 0;
    }
    PyObject *address = PyLong_FromVoidPtr(entry);
    if (!address) return -1;
    int result = marked ? 0 : discard(forget(address, NULL));
    if (marked && !PyDict_GetItem(engine.native_marks, address)) {
        PyObject *callback = PyCFunction_NewEx(&on_drop, address, NULL);
        PyObject *reference = callback ? PyWeakref_NewRef(entry, callback) : NULL;
        result = reference ? PyDict_SetItem(engine.native_marks, address, reference) : -1;
        Py_XDECREF(reference);
        Py_XDECREF(callback);
    }
    Py_DECREF(address);
    return result;
}

enum { IS_NULL, UNMARKED, MARKED };

static int standing_of(PyObject *entry) {
    if (is_ours(entry)) {
        const Request *request = (Request *)entry;
        if (request->freed || request->state == NULL_REQUEST) return IS_NULL;
        return request->passed_over && request->passed_over == request->start_serial ? MARKED : UNMARKED;
    }
    const int live = PyObject_IsTrue(entry);
    if (live <= 0) return live < 0 ? -1 : IS_NULL;
    PyObject *address = PyLong_FromVoidPtr(entry);
    const int standing = !address ? -1 : PyDict_GetItem(engine.native_marks, address) ? MARKED : UNMARKED;
    Py_XDECREF(address);
    return standing;
}

static int line_up(Choice *choice) {
    const Py_ssize_t length = PyList_Size(choice->entries);
    if (!(choice->candidates = PyMem_New(Candidate, 2 * (size_t)length))) return PyErr_NoMemory(), -1;
    Candidate *others = choice->candidates + length;
    Py_ssize_t unmarked = 0;
    for (Py_ssize_t k = 0; k < length; k++) {
        const int standing = standing_of(PyList_GetItem(choice->entries, k));
        if (standing < 0) return -1;
        if (standing == MARKED) choice->candidates[choice->marked++] = (Candidate){k, false};
        if (standing == UNMARKED) others[unmarked++] = (Candidate){k, false};
    }
    memcpy(choice->candidates + choice->marked, others, (size_t)unmarked * sizeof *others);
    choice->count = choice->marked + unmarked;
    return 0;
}

static PyObject *entry_at(const Choice *choice, Py_ssize_t place) {
    return PyList_GetItem(choice->entries, choice->candidates[place].index);
}

static int look_at(Choice *choice, PyObject *entry, long mode) {
    if (mode == BUFFERS && is_ours(entry)) {
        Request *request = (Request *)entry;
        const int over = request_settle(request);
        if (over <= 0) return over < 0 ? -1 : PENDING;
        return !request_is_active(request) ? IDLE : request_consume(request, choice->status) < 0 ? -1 : SERVED;
    }
    PyObject *value = PyObject_CallFunctionObjArgs(engine.attempt, entry, choice->status, choice->mode, NULL);
    if (!value) return -1;
    const int outcome = value == engine.pending ? PENDING : value == engine.idle ? IDLE : SERVED;
    if (outcome == SERVED) replace(&choice->value, value);
    Py_DECREF(value);
    return outcome;
}

/* The candidate at `place` has been served, or has failed: its error stays raised. */
static int end_turn(const Choice *choice, Py_ssize_t place) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int result = 0;
    if (place >= choice->marked)
        for (Py_ssize_t other = choice->marked; result == 0 && other < choice->count; other++)
            if (other != place) result = set_mark(entry_at(choice, other), true);
    if (result == 0) result = set_mark(entry_at(choice, place), false);
    if (!type) return result;
    PyErr_Restore(type, value, traceback);
    return -1;
}

static int is_decided(PyObject *argument) {
    Choice *choice = (Choice *)argument;
    const long mode = PyLong_AsLong(choice->mode);
    bool waiting = false;
    for (Py_ssize_t place = 0; place < choice->count; place++) {
        Candidate *candidate = choice->candidates + place;
        const int outcome = candidate->idle ? IDLE : look_at(choice, entry_at(choice, place), mode);
        if (outcome < 0) return mode != PEEK && PyErr_ExceptionMatches(PyExc_Exception) ? end_turn(choice, place) : -1;
        if (outcome == SERVED) {
            choice->served = candidate->index;
            return mode != PEEK && end_turn(choice, place) < 0 ? -1 : 1;
        }
        candidate->idle = outcome == IDLE;
        waiting |= outcome == PENDING;
    }
    if (!waiting) return 1;
    if (!choice->block || !PySet_Size(engine.sleepers)) return 0;
    return discard(PyObject_CallFunctionObjArgs(engine.nudge, choice->entries, NULL));
}

static int decide(Choice *choice, PyObject *name) {
    if (!choice->block) {
        const int over = progress() < 0 ? -1 : is_decided((PyObject *)choice);
        return over ? over : give_way();
    }
    PyObject *subject = PyTuple_Pack(2, name, choice->entries);
    const int over = subject ? wait_until(is_decided, (PyObject *)choice, subject) : -1;
    Py_XDECREF(subject);
    return over;
}

static PyObject *take_any(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 5 || !engine.attempt || !PyLong_Check(args[3]))
        return PyErr_Format(PyExc_TypeError, "take_any takes five arguments, once the engine has its `attempt`");
    Choice choice = {list_of_requests(args[1]), args[2], args[3], .served = -1, .block = args[4] == Py_True};
    const int over = !choice.entries || line_up(&choice) < 0 ? -1 : decide(&choice, args[0]);
    PyObject *index = over < 0 ? NULL : choice.served < 0 ? Py_NewRef(Py_None) : PyLong_FromSsize_t(choice.served);
    PyObject *value = choice.value ? choice.value : Py_None;
    PyObject *result = index ? PyTuple_Pack(3, index, over ? Py_True : Py_False, value) : NULL;
    PyMem_Free(choice.candidates);
    Py_XDECREF(index);
    Py_XDECREF(choice.value);
    Py_XDECREF(choice.entries);
    return result;
}

int init_any(PyObject *module) {
    static PyMethodDef functions[] = {{"take_any", METHOD(take_any), METH_FASTCALL, NULL}, {NULL}};
    return PyModule_AddFunctions(module, functions);
}
