/* Methods that remember what a call with the same literal arguments came to, and repeat it with no Python. */
#include "binding.h"

enum { REMEMBERED = 8, MOST_METHODS = 3, DEEPEST_NESTING = 3 };

typedef struct {
    PyObject *method, *arguments, *keywords, *action;
    long scope;
} Call;

typedef struct {
    PyObject_HEAD
    Call calls[REMEMBERED];
    unsigned oldest;
} Replayer;

static PyTypeObject *ReplayerType;

static bool is_sequence(PyObject *value) { return PyTuple_CheckExact(value) || PyList_CheckExact(value); }

static PyObject *item_of(PyObject *sequence, Py_ssize_t k) {
    return PyTuple_CheckExact(sequence) ? PyTuple_GetItem(sequence, k) : PyList_GetItem(sequence, k);
}

/* Stricter than ==, since True, 1 and 1.0 are not validated alike. */
static bool same(PyObject *kept, PyObject *given) {
    if (kept == given) return true;
    if (!kept || !given || Py_TYPE(kept) != Py_TYPE(given)) return false;
    if (is_sequence(kept)) {
        bool equal = Py_SIZE(kept) == Py_SIZE(given);
        for (Py_ssize_t k = 0; equal && k < Py_SIZE(kept); k++) equal = same(item_of(kept, k), item_of(given, k));
        return equal;
    }
    if (PyFloat_CheckExact(kept)) {
        const double values[] = {PyFloat_AsDouble(kept), PyFloat_AsDouble(given)};
        return memcmp(&values[0], &values[1], sizeof *values) == 0;
    }
    return PyObject_RichCompareBool(kept, given, Py_EQ) == 1;
}

/* A copy that the caller cannot change; NULL, perhaps with no exception, if `value` is no literal. */
static PyObject *snapshot(PyObject *value, int depth) {
    if (value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
        PyUnicode_CheckExact(value) || 
        (PyObject_TypeCheck(value, (PyTypeObject *)engine.integer_type) && PyIndex_Check(value)))
        return Py_NewRef(value);
    if (!is_sequence(value) || depth > DEEPEST_NESTING) return NULL;
    PyObject *copy = PySequence_List(value);
    for (Py_ssize_t k = 0; copy && k < Py_SIZE(copy); k++) {
        PyObject *item = snapshot(PyList_GetItem(copy, k), depth + 1);
        if (!item || PyList_SetItem(copy, k, item) < 0) Py_CLEAR(copy);
    }
    if (!copy || PyList_CheckExact(value)) return copy;
    PyObject *tuple = PyList_AsTuple(copy);
    Py_DECREF(copy);
    return tuple;
}

static void forget(Call *call) {
    const Call old = *call;
    *call = (Call){NULL};
    Py_XDECREF(old.arguments);
    Py_XDECREF(old.keywords);
    Py_XDECREF(old.action);
}

static Call *recall(Replayer *self, PyObject *method, PyObject *const *args, Py_ssize_t total, PyObject *keywords) {
    for (Call *call = self->calls; call < self->calls + REMEMBERED; call++) {
        bool equal = call->method == method && call->scope == engine.replay_scope && Py_SIZE(call->arguments) == total &&
                     same(call->keywords, keywords);
        for (Py_ssize_t k = 0; equal && k < total; k++) equal = same(PyTuple_GetItem(call->arguments, k), args[k]);
        if (equal) return call;
    }
    return NULL;
}

static PyObject *tuple_of(PyObject *first, PyObject *const *rest, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count + !!first);
    if (tuple && first) PyTuple_SetItem(tuple, 0, Py_NewRef(first));
    for (Py_ssize_t k = 0; tuple && k < count; k++) PyTuple_SetItem(tuple, k + !!first, Py_NewRef(rest[k]));
    return tuple;
}

static PyObject *ask(Replayer *self, PyObject *method, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *positional = tuple_of((PyObject *)self, args, count), *named = PyDict_New();
    for (Py_ssize_t k = 0; named && keywords && k < Py_SIZE(keywords); k++)
        if (PyDict_SetItem(named, PyTuple_GetItem(keywords, k), args[count + k]) < 0) Py_CLEAR(named);
    PyObject *action = positional && named ? PyObject_Call(method, positional, named) : NULL;
    Py_XDECREF(positional);
    Py_XDECREF(named);
    return action;
}

static void remember(Replayer *self, PyObject *method, PyObject *const *args, Py_ssize_t total, PyObject *keywords,
                     PyObject *action) {
    PyObject *given = tuple_of(NULL, args, total), *arguments = given ? snapshot(given, 0) : NULL;
    Py_XDECREF(given);
    if (!arguments) return PyErr_Clear();
    Call *call = &self->calls[self->oldest++ % REMEMBERED];
    Call old = *call;
    *call = (Call){method, arguments, Py_XNewRef(keywords), Py_NewRef(action), engine.replay_scope};
    forget(&old);
}

static int replayer_clear(Replayer *self) {
    for (int k = 0; k < REMEMBERED; k++) forget(&self->calls[k]);
    return 0;
}

static PyObject *replay(PyObject *object, PyObject *method, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    Replayer *self = (Replayer *)object;
    const Py_ssize_t total = count + (keywords ? Py_SIZE(keywords) : 0);
    const Call *call = recall(self, method, args, total, keywords);
    PyObject *action = call ? Py_NewRef(call->action) : ask(self, method, args, count, keywords);
    if (!action) return NULL;
    if (!call) remember(self, method, args, total, keywords, action);
    const int result = discard(PyObject_CallNoArgs(action));
    Py_DECREF(action);
    return none_or_error(result);
}

/* A compiled method has no closure, so each Python body gets an entry point of its own. */
static PyObject *bodies[MOST_METHODS];
#define ENTRY(k)                                                                                          \
    static PyObject *entry_##k(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) { \
        return replay(self, bodies[k], args, count, keywords);                                            \
    }
ENTRY(0)
ENTRY(1)
ENTRY(2)

static PyObject *replayed(PyObject *module, PyObject *args) {
    static PyMethodDef definitions[MOST_METHODS] = {
        {.ml_meth = METHOD(entry_0)}, {.ml_meth = METHOD(entry_1)}, {.ml_meth = METHOD(entry_2)}};
    static int used;
    PyObject *body;
    const char *name, *doc;
    if (!PyArg_ParseTuple(args, "Oss", &body, &name, &doc)) return NULL;
    if (used == MOST_METHODS) return PyErr_Format(PyExc_RuntimeError, "replay.c has no entry point left for %s", name);
    Py_INCREF(args); /* for good: it owns the body and both strings */
    bodies[used] = body;
    definitions[used].ml_name = name;
    definitions[used].ml_doc = doc;
    definitions[used].ml_flags = METH_FASTCALL | METH_KEYWORDS;
    return PyDescr_NewMethod(ReplayerType, &definitions[used++]);
}

static int replayer_traverse(Replayer *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    for (int k = 0; k < REMEMBERED; k++) Py_VISIT(self->calls[k].action);
    return 0;
}

int init_replay(PyObject *module) {
    static PyMethodDef functions[] = {{"replayed", replayed, METH_VARARGS, NULL}, {NULL}};
    PyType_Slot slots[] = {{Py_tp_traverse, replayer_traverse}, {Py_tp_clear, replayer_clear},
                           {Py_tp_dealloc, collectable_dealloc}, {0}};
    PyType_Spec spec = {"middleware.binding._core.Replayer", sizeof(Replayer), 0, COLLECTABLE, slots};
    return (ReplayerType = add_type(module, &spec, NULL)) ? PyModule_AddFunctions(module, functions) : -1;
}
