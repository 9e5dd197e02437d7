#include "shortcuts.h"

static const Shortcut *const shortcuts[] = {&reduction_shortcut, &bcast_shortcut,         &barrier_shortcut,
                                            &combine_shortcut,   &vote_shortcut,          &gmove_shortcut,
                                            &reflect_shortcut,   &reduce_shadow_shortcut, NULL};

/* A compiled function has no closure, so each has a module of its own, with this as its state. */
typedef struct {
    const Shortcut *shortcut;
    PyMethodDef definition;
    PyObject *body, *name, *parameters[MOST_PARAMETERS];
} Made;

PyObject *tuple_of(PyObject *first, PyObject *const *rest, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count + !!first);
    if (tuple && first) PyTuple_SetItem(tuple, 0, Py_NewRef(first));
    for (Py_ssize_t k = 0; tuple && k < count; k++) PyTuple_SetItem(tuple, k + !!first, Py_NewRef(rest[k]));
    return tuple;
}

PyObject *call_body(PyObject *body, PyObject *first, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *positional = tuple_of(first, args, count), *named = PyDict_New();
    for (Py_ssize_t k = 0; named && keywords && k < Py_SIZE(keywords); k++)
        if (PyDict_SetItem(named, PyTuple_GetItem(keywords, k), args[count + k]) < 0) Py_CLEAR(named);
    PyObject *result = positional && named ? PyObject_Call(body, positional, named) : NULL;
    Py_XDECREF(positional);
    Py_XDECREF(named);
    return result;
}

/* Keywords in a program's text are interned, so they are compared by identity. */
static bool sort_arguments(const Made *made, PyObject **given, PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords) {
    if (count > made->shortcut->positional) return false;
    for (Py_ssize_t k = 0; k < count; k++) given[k] = args[k];
    for (Py_ssize_t k = 0; keywords && k < Py_SIZE(keywords); k++) {
        Py_ssize_t place = count;
        while (place < MOST_PARAMETERS && made->parameters[place] != PyTuple_GetItem(keywords, k)) place++;
        if (place == MOST_PARAMETERS) return false;
        given[place] = args[count + k];
    }
    for (int k = 0; k < made->shortcut->required; k++)
        if (!given[k]) return false;
    return true;
}

static PyObject *call(PyObject *closure, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    const Made *made = PyModule_GetState(closure);
    PyObject *given[MOST_PARAMETERS] = {NULL}, *handed_over = NULL, *result = NULL;
    const bool is_unchecked = engine.settings && PyDict_GetItem(engine.settings, engine.check_name) == Py_False;
    if (is_unchecked && !engine.closed && made->shortcut->attempt_as_given)
        result = made->shortcut->attempt_as_given(made->name, args, count, keywords);
    else if (is_unchecked && !engine.closed && sort_arguments(made, given, args, count, keywords))
        result = made->shortcut->attempt(made->name, given, &handed_over);
    if (!result && !PyErr_Occurred()) result = call_body(made->body, NULL, args, count, keywords);
    if (handed_over) made->shortcut->after_body(handed_over);
    return result;
}

static PyObject *shortcut(PyObject *module, PyObject *args) {
    static PyModuleDef with_state = {PyModuleDef_HEAD_INIT, .m_name = "shortcut", .m_size = sizeof(Made)};
    PyObject *body, *home;
    const char *name, *doc;
    if (!PyArg_ParseTuple(args, "OssU", &body, &name, &doc, &home)) return NULL;
    const Shortcut *const *found = shortcuts;
    while (*found && strcmp((*found)->name, name)) found++;
    if (!*found) return PyErr_Format(PyExc_ValueError, "shortcuts.c has none for %s", name);
    PyObject *closure = PyModule_Create(&with_state);
    if (!closure) return NULL;
    Py_INCREF(args); /* for good, as is the closure: it owns the body and both strings */
    Made *made = PyModule_GetState(closure);
    *made = (Made){
        *found, {name, METHOD(call), METH_FASTCALL | METH_KEYWORDS, doc}, body, PyUnicode_InternFromString(name)};
    for (int k = 0; k < MOST_PARAMETERS && (*found)->parameters[k]; k++)
        made->parameters[k] = PyUnicode_InternFromString((*found)->parameters[k]);
    return PyErr_Occurred() ? NULL : PyCFunction_NewEx(&made->definition, closure, home);
}

int init_shortcuts(PyObject *module) {
    static PyMethodDef functions[] = {{"shortcut", shortcut, METH_VARARGS, NULL}, {NULL}};
    return PyModule_AddFunctions(module, functions);
}
