/* The shortcuts of reductions, broadcasts and barriers. If a tally ends with no result, or its wait is interrupted,
 * it is handed to the body, which goes on as if it had started the tally itself. */
#include "shortcuts.h"
#include "tally.h"

typedef struct {
    PyObject *operation, *value, *async_id;
    uint64_t signature;
    int op, root;
} Collective;

static void check_handed(PyObject *handed_over) {
    Turns *turns = (Turns *)handed_over;
    if (!is_none(turns->handed)) turns->is_out_of_step = true;
    Py_DECREF(handed_over);
}

static PyObject *hand_over(Turns *turns, TallyObject *tally, PyObject **handed_over) {
    PyObject *interrupt = take_error();
    replace(&turns->handed, (PyObject *)tally);
    replace(&turns->interrupt, interrupt);
    Py_XDECREF(interrupt);
    turns->begun--; /* the body counts it again */
    *handed_over = Py_NewRef((PyObject *)turns);
    let_go_of_value(tally);
    return NULL;
}

static PyObject *deliver(TallyObject *tally, PyObject *value) {
    const Tally *core = &tally->core;
    switch (tally->part.kind) {
    case NO_VALUE: Py_RETURN_NONE;
    case ARRAY: return write_result(tally), Py_NewRef(value);
    case PICKLE:
        return tally->part.is_root
                   ? Py_NewRef(value)
                   : PyObject_CallFunction(engine.unpickle, "N",
                                           PyBytes_FromStringAndSize(core->result, (Py_ssize_t)core->result_bytes));
    default: return numbers_of(&tally->part, core);
    }
}

static PyObject *start(Turns *turns, TallyObject *tally, const Collective *call, PyObject **handed_over) {
    replace(&tally->operation, call->operation);
    tally->turn = turns->begun;
    work_in_place(tally);
    const int started = request_start(&tally->base);
    if (tally->base.state == INACTIVE) return NULL;
    turns->begun++;
    if (call->async_id) {
        tally->turns = (Turns *)Py_NewRef((PyObject *)turns);
        return started < 0 || join_async(call->async_id, &tally->base) < 0 ? NULL : Py_NewRef(call->value);
    }
    if (started < 0 || request_wait(&tally->base, Py_None) < 0) {
        if (request_is_active(&tally->base)) return hand_over(turns, tally, handed_over);
        if (tally->core.offer.saved) tally_restore_room(&tally->core);
        return NULL;
    }
    /* A signal that came during the work is raised now, while the call can still be resumed. */
    if (PyErr_CheckSignals() < 0 || !has_result(&tally->core)) return hand_over(turns, tally, handed_over);
    PyObject *result = deliver(tally, call->value);
    if (result) put_back(turns, tally);
    return result;
}

/* Those that always pickle, and are surely no arrays. */
static bool is_plain(PyObject *value) {
    return value == Py_None || PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyBool_Check(value) ||
           PyUnicode_CheckExact(value) || PyComplex_CheckExact(value);
}

static PyObject *attempt(PyObject *given_turns, const Collective *call, PyObject **handed_over) {
    Turns *turns = (Turns *)given_turns;
    if (!turns || !PyObject_TypeCheck(given_turns, TurnsType) || !is_none(turns->pending)) return NULL;
    const bool is_array = Py_IS_TYPE(call->value, (PyTypeObject *)engine.ndarray_type), is_async = call->async_id;
    const bool is_object = call->root >= 0 && !is_array;
    if ((is_object && !is_plain(call->value)) || (is_async && !PyLong_CheckExact(call->async_id))) return NULL;
    if (is_async && !is_array && (call->op >= 0 || call->root >= 0)) return NULL;
    TallyObject *tally = take_tally(turns);
    if (!tally) return NULL;
    Py_INCREF(given_turns);
    PyObject *result = NULL;
    PyObject *sent = is_object && call->root == tally->rank
                         ? PyObject_CallFunctionObjArgs(engine.pickle, call->value, NULL)
                         : Py_NewRef(call->value);
    if (sent && call->root < tally->core.ranks &&
        prepare_tally(tally, call->signature, sent, call->op, call->root, is_async))
        result = start(turns, tally, call, handed_over);
    else
        put_back(turns, tally);
    Py_XDECREF(sent);
    Py_DECREF((PyObject *)tally);
    Py_DECREF(given_turns);
    return result;
}

static PyObject *attempt_on(PyObject *on, const Collective *call, PyObject **handed_over) {
    if (is_none(on)) return attempt(engine.executing, call, handed_over);
    if (engine.replay_scope) return NULL; /* Python checks that the nodes lie within the task's */
    PyObject *turns = PyObject_GetAttr(on, engine.turns_name);
    if (!turns) return PyErr_Clear(), NULL;
    PyObject *result = attempt(turns, call, handed_over);
    Py_DECREF(turns);
    return result;
}

static PyObject *or_null(PyObject *given) { return is_none(given) ? NULL : given; }

static int operator_of(PyObject *name) {
    PyObject *number = PyUnicode_CheckExact(name) ? PyDict_GetItem(engine.operators, name) : NULL;
    if (number) return (int)PyLong_AsLong(number);
    /* mpi4py's operators have no hash, so they are listed by their addresses. */
    PyObject *address = PyLong_FromVoidPtr(name);
    number = address ? PyDict_GetItem(engine.operators, address) : NULL;
    address ? Py_DECREF(address) : PyErr_Clear();
    return number ? (int)PyLong_AsLong(number) : -1;
}

static PyObject *reduction(PyObject *name, PyObject *const *given, PyObject **handed_over) {
    const Collective call = {name, given[0], or_null(given[3]), .op = given[1] ? operator_of(given[1]) : OP_SUM,
                             .root = -1};
    return call.op < 0 || !is_none(given[4]) ? NULL : attempt_on(given[2], &call, handed_over);
}

static PyObject *bcast(PyObject *name, PyObject *const *given, PyObject **handed_over) {
    int overflows;
    const long root = !given[1] ? 0 : PyLong_CheckExact(given[1]) ? PyLong_AsLongAndOverflow(given[1], &overflows) : -1;
    const Collective call = {name, given[0], or_null(given[3]), .op = -1, .root = (int)root};
    return root < 0 || root > INT_MAX ? NULL : attempt_on(given[2], &call, handed_over);
}

static PyObject *barrier(PyObject *name, PyObject *const *given, PyObject **handed_over) {
    const Collective call = {name, Py_None, or_null(given[1]), .op = -1, .root = -1};
    return attempt_on(given[0], &call, handed_over);
}

static PyObject *combine(PyObject *name, PyObject *const *given, PyObject **handed_over) {
    const Collective call = {given[1], given[4], NULL, PyLong_AsUnsignedLongLongMask(given[3]), operator_of(given[5]),
                             -1};
    return call.op < 0 || PyErr_Occurred() ? NULL : attempt(given[0], &call, handed_over);
}

static PyObject *vote(PyObject *name, PyObject *const *given, PyObject **handed_over) {
    const Collective call = {given[1], given[4], NULL, PyLong_AsUnsignedLongLongMask(given[3]), OP_MAX, -1};
    return PyErr_Occurred() ? NULL : attempt(given[0], &call, handed_over);
}

const Shortcut reduction_shortcut = {"reduction", {"value", "op", "on", "async_id", "location"}, 1, 4, reduction,
                                     check_handed};
const Shortcut bcast_shortcut = {"bcast", {"value", "root", "on", "async_id"}, 1, 4, bcast, check_handed};
const Shortcut barrier_shortcut = {"barrier", {"on", "async_id"}, 0, 2, barrier, check_handed};
const Shortcut combine_shortcut = {
    "combine", {"turns", "operation", "arguments", "signature", "value", "op"}, 6, 6, combine, check_handed};
const Shortcut vote_shortcut = {"vote",      {"turns", "operation", "arguments", "signature", "value"}, 5, 5, vote,
                                check_handed};
