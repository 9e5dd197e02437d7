/* The shortcuts of halo calls on several arrays. They find the `Fields` of those arrays in the cache, by their
 * addresses, and that replays the call. */
#include "replay.h"
#include "shortcuts.h"

static PyObject *exchange(PyObject *name, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    static const Method *method;
    PyObject *given[MOST_PARAMETERS + 2] = {name};
    const Py_ssize_t named = keywords ? Py_SIZE(keywords) : 0;
    if (named > MOST_PARAMETERS + 1 || (!method && !(method = method_named("exchange")))) return NULL;
    PyObject *key = PyBytes_FromStringAndSize((const char *)args, count * (Py_ssize_t)sizeof *args);
    PyObject *entry = key ? PyDict_GetItem(engine.cache_entries, key) : NULL;
    PyObject *fields = entry ? Py_NewRef(PyTuple_GetItem(entry, 0)) : NULL;
    Py_XDECREF(key);
    if (!fields) return NULL;
    for (Py_ssize_t k = 0; k < named; k++) given[1 + k] = args[count + k];
    PyObject *result = replay(fields, method, given, 1, keywords);
    Py_DECREF(fields);
    return result;
}

const Shortcut reflect_shortcut = {"reflect", .attempt_as_given = exchange};
const Shortcut reduce_shadow_shortcut = {"reduce_shadow", .attempt_as_given = exchange};
