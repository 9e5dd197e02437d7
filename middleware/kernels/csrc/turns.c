/* The "any" calls. Of the requests that are over, they take the one that has been passed over the longest.
 * A request's ticket is the number of the first such call that saw it since it was last served. */
#include "core.h"

enum { MOST_NATIVE_TICKETS = 1 << 16 };
enum { BUFFERS, OBJECTS, PEEK }; /* as `Mode` in runtime/attempts.py */
enum { PENDING, IDLE, SERVED };

typedef struct {
    uint64_t ticket;
    Py_ssize_t index;
} Turn;

typedef struct {
    PyObject *entries, *status, *mode, *nudge;
    Turn *turns; /* of those that may be active, oldest first */
    Py_ssize_t count, served;
    PyObject *value;
} Choice;

static PyObject *attempt, *pending_mark, *idle_mark;
static PyObject *native_tickets; /* by address: mpi4py's requests have no room for one, and no hash */

static int draw_native_ticket(PyObject *entry, PyObject *call, PyObject *earlier, uint64_t *ticket) {
    PyObject *key = PyLong_FromVoidPtr(entry);
    if (!key) return -1;
    PyObject *held = PyDict_GetItem(earlier, key);
    *ticket = PyLong_AsUnsignedLongLong(held ? held : call);
    const int result = held && earlier == native_tickets ? 0 : PyDict_SetItem(native_tickets, key, held ? held : call);
    Py_DECREF(key);
    return result;
}

static int drop_ticket(PyObject *entry) {
    if (is_ours(entry)) return ((Request *)entry)->ticket = 0;
    PyObject *key = PyLong_FromVoidPtr(entry);
    const int result = !key ? -1 : PyDict_GetItem(native_tickets, key) ? PyDict_DelItem(native_tickets, key) : 0;
    Py_XDECREF(key);
    return result;
}

static int oldest_first(const void *one, const void *other) {
    const Turn *a = one, *b = other;
    return a->ticket != b->ticket ? (a->ticket > b->ticket ? 1 : -1) : (a->index > b->index) - (a->index < b->index);
}

/* The tickets that are known so far. If they are too many, only those that this call draws again are kept. */
static PyObject *earlier_tickets(Py_ssize_t entries) {
    PyObject *earlier = native_tickets;
    if (PyDict_Size(earlier) <= MOST_NATIVE_TICKETS + 2 * entries) return Py_NewRef(earlier);
    PyObject *fresh = PyDict_New();
    if (!fresh) return NULL;
    native_tickets = fresh;
    return earlier;
}

static int line_up(Choice *choice) {
    static uint64_t calls;
    const uint64_t number = ++calls;
    const Py_ssize_t length = PyList_Size(choice->entries);
    if (!(choice->turns = PyMem_New(Turn, (size_t)length + 1))) return PyErr_NoMemory(), -1;
    PyObject *call = PyLong_FromUnsignedLongLong(number), *earlier = call ? earlier_tickets(length) : NULL;
    int result = earlier ? 0 : -1;
    for (Py_ssize_t k = 0; result >= 0 && k < length; k++) {
        PyObject *entry = PyList_GetItem(choice->entries, k);
        Request *ours = is_ours(entry) ? (Request *)entry : NULL;
        if ((result = ours ? request_is_active(ours) : PyObject_IsTrue(entry)) <= 0) continue;
        if (ours && !ours->ticket) ours->ticket = number;
        Turn *turn = choice->turns + choice->count++;
        *turn = (Turn){ours ? ours->ticket : 0, k};
        if (!ours) result = draw_native_ticket(entry, call, earlier, &turn->ticket);
    }
    Py_XDECREF(call);
    Py_XDECREF(earlier);
    qsort(choice->turns, (size_t)choice->count, sizeof(Turn), oldest_first);
    return result < 0 ? -1 : 0;
}

static int look_at(Choice *choice, PyObject *entry, long mode) {
    if (mode == BUFFERS && is_ours(entry)) {
        Request *request = (Request *)entry;
        const int over = request_settle(request);
        if (over <= 0) return over < 0 ? -1 : PENDING;
        return !request_is_active(request) ? IDLE : request_consume(request, choice->status) < 0 ? -1 : SERVED;
    }
    PyObject *value = PyObject_CallFunctionObjArgs(attempt, entry, choice->status, choice->mode, NULL);
    if (!value) return -1;
    const int outcome = value == pending_mark ? PENDING : value == idle_mark ? IDLE : SERVED;
    if (outcome == SERVED) replace(&choice->value, value);
    Py_DECREF(value);
    return outcome;
}

/* A request that fails has had its turn too. */
static int fail_turn(PyObject *entry) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    drop_ticket(entry);
    PyErr_Restore(type, value, traceback);
    return -1;
}

static int is_decided(PyObject *argument) {
    Choice *choice = (Choice *)argument;
    const long mode = PyLong_AsLong(choice->mode);
    Py_ssize_t pending = 0;
    for (Py_ssize_t k = 0; k < choice->count; k++) {
        const Turn turn = choice->turns[k];
        PyObject *entry = PyList_GetItem(choice->entries, turn.index);
        const int outcome = look_at(choice, entry, mode);
        if (outcome < 0) return fail_turn(entry);
        if (outcome != PENDING && mode != PEEK && drop_ticket(entry) < 0) return -1;
        if (outcome == SERVED) return choice->served = turn.index, 1;
        if (outcome == PENDING) choice->turns[pending++] = turn;
    }
    if (!(choice->count = pending)) return 1;
    return choice->nudge == Py_None ? 0 : discard(PyObject_CallFunctionObjArgs(choice->nudge, choice->entries, NULL));
}

static int decide(Choice *choice, PyObject *name, bool block) {
    if (!block) {
        const int over = progress() < 0 ? -1 : is_decided((PyObject *)choice);
        return over ? over : give_way();
    }
    PyObject *subject = PyTuple_Pack(2, name, choice->entries);
    const int over = subject ? wait_until(is_decided, (PyObject *)choice, subject) : -1;
    Py_XDECREF(subject);
    return over;
}

static PyObject *take_any(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 6 || !attempt || !PyLong_Check(args[3]))
        return PyErr_Format(PyExc_TypeError, "take_any takes six arguments, after use_attempt");
    Choice choice = {list_of_requests(args[1]), args[2], args[3], args[5], .served = -1};
    const int over = !choice.entries || line_up(&choice) < 0 ? -1 : decide(&choice, args[0], args[4] == Py_True);
    PyObject *index = over < 0 ? NULL : choice.served < 0 ? Py_NewRef(Py_None) : PyLong_FromSsize_t(choice.served);
    PyObject *value = choice.value ? choice.value : Py_None;
    PyObject *result = index ? PyTuple_Pack(3, index, over ? Py_True : Py_False, value) : NULL;
    PyMem_Free(choice.turns);
    Py_XDECREF(index);
    Py_XDECREF(choice.value);
    Py_XDECREF(choice.entries);
    return result;
}

static PyObject *use_attempt(PyObject *module, PyObject *args) {
    PyObject *function, *pending, *idle;
    if (!PyArg_UnpackTuple(args, "use_attempt", 3, 3, &function, &pending, &idle)) return NULL;
    replace(&attempt, function);
    replace(&pending_mark, pending);
    replace(&idle_mark, idle);
    Py_RETURN_NONE;
}

int init_turns(PyObject *module) {
    static PyMethodDef functions[] = {{"take_any", METHOD(take_any), METH_FASTCALL, NULL},
                                      {"use_attempt", use_attempt, METH_VARARGS, NULL},
                                      {NULL}};
    return (native_tickets = PyDict_New()) ? PyModule_AddFunctions(module, functions) : -1;
}
