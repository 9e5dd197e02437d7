#include "shortcuts.h"

static const Shortcut *const shortcuts[] = {&reduction_shortcut, &bcast_shortcut,        &barrier_shortcut,
                                            &combine_shortcut,   &vote_shortcut,         &gmove_shortcut,
                                            &reflect_shortcut,   &reduce_shadow_shortcut};
enum { COUNT = sizeof shortcuts / sizeof *shortcuts };

static struct {
    PyObject *body, *name, *parameters[MOST_PARAMETERS];
} made[COUNT];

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
static bool sort_arguments(int number, PyObject **given, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    if (count > shortcuts[number]->positional) return false;
    for (Py_ssize_t k = 0; k < count; k++) given[k] = args[k];
    for (Py_ssize_t k = 0; keywords && k < Py_SIZE(keywords); k++) {
        Py_ssize_t place = count;
        while (place < MOST_PARAMETERS && made[number].parameters[place] != PyTuple_GetItem(keywords, k)) place++;
        if (place == MOST_PARAMETERS) return false;
        given[place] = args[count + k];
    }
    for (int k = 0; k < shortcuts[number]->required; k++)
        if (!given[k]) return false;
    return true;
}

static PyObject *call(int number, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *given[MOST_PARAMETERS] = {NULL}, *begun = NULL, *result = NULL;
    const bool is_unchecked = engine.settings && PyDict_GetItem(engine.settings, engine.check_name) == Py_False;
    if (is_unchecked && !engine.closed && shortcuts[number]->attempt_as_given)
        result = shortcuts[number]->attempt_as_given(made[number].name, args, count, keywords);
    else if (is_unchecked && !engine.closed && sort_arguments(number, given, args, count, keywords))
        result = shortcuts[number]->attempt(made[number].name, given, &begun);
    if (!result && !PyErr_Occurred()) result = call_body(made[number].body, NULL, args, count, keywords);
    if (begun) shortcuts[number]->after_body(begun);
    return result;
}

/* A compiled function has no closure, so each gets an entry point of its own. */
#define ENTRY(k)                                                                                                \
    static PyObject *entry_##k(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords) { \
        return call(k, args, count, keywords);                                                                  \
    }
ENTRY(0)
ENTRY(1)
ENTRY(2)
ENTRY(3)
ENTRY(4)
ENTRY(5)
ENTRY(6)
ENTRY(7)

static PyObject *shortcut(PyObject *module, PyObject *args) {
    static PyMethodDef definitions[COUNT] = {{.ml_meth = METHOD(entry_0)}, {.ml_meth = METHOD(entry_1)},
                                             {.ml_meth = METHOD(entry_2)}, {.ml_meth = METHOD(entry_3)},
                                             {.ml_meth = METHOD(entry_4)}, {.ml_meth = METHOD(entry_5)},
                                             {.ml_meth = METHOD(entry_6)}, {.ml_meth = METHOD(entry_7)}};
    PyObject *body, *home;
    const char *name, *doc;
    if (!PyArg_ParseTuple(args, "OssU", &body, &name, &doc, &home)) return NULL;
    for (int number = 0; number < COUNT; number++) {
        if (strcmp(shortcuts[number]->name, name)) continue;
        Py_INCREF(args); /* for good: it owns the body and both strings */
        made[number].body = body;
        if (!(made[number].name = PyUnicode_InternFromString(name))) return NULL;
        for (int k = 0; k < MOST_PARAMETERS && shortcuts[number]->parameters[k]; k++)
            if (!(made[number].parameters[k] = PyUnicode_InternFromString(shortcuts[number]->parameters[k])))
                return NULL;
        definitions[number] = (PyMethodDef){name, definitions[number].ml_meth, METH_FASTCALL | METH_KEYWORDS, doc};
        return PyCFunction_NewEx(&definitions[number], NULL, home);
    }
    return PyErr_Format(PyExc_ValueError, "shortcuts.c has none for %s", name);
}

int init_shortcuts(PyObject *module) {
    static PyMethodDef functions[] = {{"shortcut", shortcut, METH_VARARGS, NULL}, {NULL}};
    return PyModule_AddFunctions(module, functions);
}
