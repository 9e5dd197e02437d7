/* Methods that remember what a call with the same literal arguments came to, and repeat it with no Python. */
#include "replay.h"
#include "shortcuts.h"

enum { REMEMBERED = 8, MOST_VARIANTS = 3, MOST_METHODS = 4, DEEPEST_NESTING = 3 };

struct Method {
    const char *name;
    PyObject *body, *varying; /* the name of the argument that an action may take anew */
    Py_ssize_t varying_place;
};

typedef struct Call {
    const Method *method;
    PyObject *arguments, *keywords, *action;
    PyObject *varied; /* the action's attribute, or NULL */
    long scope;
} Call;

/* A call as it is made. */
typedef struct {
    const Method *method;
    PyObject *const *args, *keywords;
    Py_ssize_t count, total;
} Given;

PyTypeObject *ReplayerType;

static bool is_sequence(PyObject *value) { return PyTuple_CheckExact(value) || PyList_CheckExact(value); }

static PyObject *item_of(PyObject *sequence, Py_ssize_t k) {
    return PyTuple_CheckExact(sequence) ? PyTuple_GetItem(sequence, k) : PyList_GetItem(sequence, k);
}

/* Stricter than ==, since True, 1 and 1.0 are not validated alike. Comparing two walls or seams runs Python, so
 * a `quick` look takes them to differ. */
static bool same(PyObject *kept, PyObject *given, bool quick) {
    if (kept == given) return true;
    if (!kept || !given || Py_TYPE(kept) != Py_TYPE(given)) return false;
    if (is_sequence(kept)) {
        bool equal = Py_SIZE(kept) == Py_SIZE(given);
        for (Py_ssize_t k = 0; equal && k < Py_SIZE(kept); k++)
            equal = same(item_of(kept, k), item_of(given, k), quick);
        return equal;
    }
    if (PyFloat_Check(kept)) {
        const double values[] = {PyFloat_AsDouble(kept), PyFloat_AsDouble(given)};
        return memcmp(&values[0], &values[1], sizeof *values) == 0;
    }
    if (quick && PyObject_TypeCheck(kept, (PyTypeObject *)engine.literal_type)) return false;
    return PyObject_RichCompareBool(kept, given, Py_EQ) == 1;
}

/* A copy that the caller cannot change; NULL, perhaps with no exception, if `value` is no literal. */
static PyObject *snapshot(PyObject *value, int depth) {
    if (value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
        PyUnicode_CheckExact(value) || value == Py_Ellipsis || Py_IS_TYPE(value, (PyTypeObject *)engine.float_type) ||
        PyObject_TypeCheck(value, (PyTypeObject *)engine.literal_type) ||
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
    Py_XDECREF(old.varied);
}

#define EACH_CALL(call, self) for (Call *call = self->calls; call && call < self->calls + REMEMBERED; call++)

/* The argument at `ignored` may differ. */
static bool matches(const Call *call, const Given *given, Py_ssize_t ignored, bool quick) {
    bool equal = call->method == given->method && call->scope == engine.replay_scope &&
                 Py_SIZE(call->arguments) == given->total && same(call->keywords, given->keywords, quick);
    for (Py_ssize_t k = 0; equal && k < given->total; k++)
        equal = k == ignored || same(PyTuple_GetItem(call->arguments, k), given->args[k], quick);
    return equal;
}

static void remember(Replayer *self, const Given *given, PyObject *action, bool may_vary) {
    PyObject *all = tuple_of(NULL, given->args, given->total), *arguments = all ? snapshot(all, 0) : NULL;
    PyObject *varied = arguments && may_vary ? PyObject_GetAttrString(action, "varied") : NULL;
    Py_XDECREF(all);
    PyErr_Clear();
    if (varied == Py_None) Py_CLEAR(varied);
    if (!self->calls) self->calls = PyMem_Calloc(REMEMBERED, sizeof(Call));
    Call old = {given->method, arguments, Py_XNewRef(given->keywords), Py_NewRef(action), varied, engine.replay_scope};
    if (arguments && self->calls) {
        Call made = old, *call = &self->calls[self->oldest++ % REMEMBERED];
        old = *call;
        *call = made;
    }
    forget(&old);
}

int replayer_clear(Replayer *self) {
    Call *calls = self->calls;
    self->calls = NULL;
    for (int k = 0; calls && k < REMEMBERED; k++) forget(&calls[k]);
    PyMem_Free(calls);
    return 0;
}

static Py_ssize_t place_of_varying(const Given *given) {
    const Method *method = given->method;
    for (Py_ssize_t k = given->count; method->varying_place >= 0 && k < given->total; k++)
        if (PyTuple_GetItem(given->keywords, k - given->count) == method->varying) return k;
    return method->varying_place < given->count ? method->varying_place : -1;
}

/* A few variants are remembered like other calls, but one that changes at every step must not push those out. */
static PyObject *find_action(Replayer *self, const Given *given) {
    for (int quick = 1; quick >= 0; quick--)
        EACH_CALL(call, self) if (matches(call, given, -1, quick)) return Py_NewRef(call->action);
    const Py_ssize_t varying = place_of_varying(given);
    Call earlier = {NULL};
    int variants = 0;
    EACH_CALL(call, self) {
        if (varying < 0 || !matches(call, given, varying, false)) continue;
        variants++;
        if (call->varied) earlier = *call;
    }
    PyObject *action = Py_NewRef(Py_None);
    if (earlier.varied) {
        Py_INCREF(earlier.varied), Py_INCREF(earlier.action), Py_DECREF(action);
        action = PyObject_CallFunctionObjArgs(earlier.varied, earlier.action, given->args[varying], NULL);
        Py_DECREF(earlier.varied), Py_DECREF(earlier.action);
    }
    const bool is_new = action == Py_None;
    if (is_new) {
        Py_DECREF(action);
        action = call_body(given->method->body, (PyObject *)self, given->args, given->count, given->keywords);
    }
    if (action && (is_new || variants < MOST_VARIANTS)) remember(self, given, action, is_new && varying >= 0);
    return action;
}

PyObject *replay(PyObject *self, const Method *method, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    const Given given = {method, args, keywords, count, count + (keywords ? Py_SIZE(keywords) : 0)};
    PyObject *action = find_action((Replayer *)self, &given);
    if (!action) return NULL;
    const int result = discard(PyObject_CallNoArgs(action));
    Py_DECREF(action);
    return none_or_error(result);
}

/* A compiled method has no closure, so each Python body gets an entry point of its own. */
static Method methods[MOST_METHODS];
#define ENTRY(k)                                                                                              \
    static PyObject *entry_##k(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) { \
        return replay(self, &methods[k], args, count, keywords);                                              \
    }
ENTRY(0)
ENTRY(1)
ENTRY(2)
ENTRY(3)

const Method *method_named(const char *name) {
    for (const Method *method = methods; method < methods + MOST_METHODS; method++)
        if (method->name && !strcmp(method->name, name)) return method;
    return NULL;
}

static PyObject *replayed(PyObject *module, PyObject *args) {
    static PyMethodDef definitions[MOST_METHODS] = {{.ml_meth = METHOD(entry_0)},
                                                    {.ml_meth = METHOD(entry_1)},
                                                    {.ml_meth = METHOD(entry_2)},
                                                    {.ml_meth = METHOD(entry_3)}};
    static int used;
    Method method;
    const char *name, *doc;
    if (!PyArg_ParseTuple(args, "OssUn", &method.body, &name, &doc, &method.varying, &method.varying_place))
        return NULL;
    if (used == MOST_METHODS) return PyErr_Format(PyExc_RuntimeError, "replay.c has no entry point left for %s", name);
    Py_INCREF(args); /* for good: it owns the body and the strings */
    method.name = name;
    methods[used] = method;
    definitions[used].ml_name = name;
    definitions[used].ml_doc = doc;
    definitions[used].ml_flags = METH_FASTCALL | METH_KEYWORDS;
    return PyDescr_NewMethod(ReplayerType, &definitions[used++]);
}

int replayer_traverse(Replayer *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    EACH_CALL(call, self) Py_VISIT(call->action);
    return 0;
}

int init_replay(PyObject *module) {
    static PyMethodDef functions[] = {{"replayed", replayed, METH_VARARGS, NULL}, {NULL}};
    ReplayerType = ADD_CLASS("Replayer", Replayer, .traverse = replayer_traverse, .clear = replayer_clear);
    return ReplayerType ? PyModule_AddFunctions(module, functions) : -1;
}
