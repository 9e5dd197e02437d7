/* Subscripts of arrays, and the shortcut of a gmove, which finds its work in the cache by a key of plain words. */
#include "offers.h"
#include "replay.h"
#include "shortcuts.h"
#include "work.h"

#include <structmember.h>

enum { CODE_BYTES = 16 };

typedef struct {
    Replayer base;
    PyObject *array; /* NULL in the array itself */
    PyObject *share, *selection;
    PyObject *code; /* CODE_BYTES that stand for the selection */
} Subscriptable;

enum { MOST_WORDS = 48, MOST_SUBSCRIPTS = 4096 };
enum { AN_INDEX, A_SLICE, DOTS, NEW_AXIS, A_SECTION, AN_NDARRAY };

typedef struct {
    int64_t words[MOST_WORDS];
    int count;
} Key;

static PyTypeObject *SubscriptableType;
static PyObject *subscripts; /* by key, the selection and its code */

static bool put(Key *key, int64_t word) { return key->count < MOST_WORDS && (key->words[key->count++] = word, true); }
static PyObject *bytes_of(const Key *key) {
    return PyBytes_FromStringAndSize((const char *)key->words, key->count * 8);
}

static bool put_code(Key *key, PyObject *code) {
    int64_t words[CODE_BYTES / 8];
    if (!code || !PyBytes_CheckExact(code) || Py_SIZE(code) != CODE_BYTES) return false;
    memcpy(words, PyBytes_AsString(code), CODE_BYTES);
    return put(key, words[0]) && put(key, words[1]);
}

static bool put_index(Key *key, PyObject *index) {
    if (!PyLong_CheckExact(index) && !PyObject_TypeCheck(index, (PyTypeObject *)engine.integer_type)) return false;
    const Py_ssize_t number = PyNumber_AsSsize_t(index, PyExc_IndexError);
    return number == -1 && PyErr_Occurred() ? (PyErr_Clear(), false) : put(key, AN_INDEX) && put(key, number);
}

static bool put_entry(Key *key, PyObject *entry) {
    Py_ssize_t start, stop, step;
    if (entry == Py_Ellipsis || entry == Py_None) return put(key, entry == Py_None ? NEW_AXIS : DOTS);
    if (!PySlice_Check(entry)) return put_index(key, entry);
    if (PySlice_Unpack(entry, &start, &stop, &step) < 0) return PyErr_Clear(), false;
    return put(key, A_SLICE) && put(key, start) && put(key, stop) && put(key, step);
}

/* The selection and its code. */
static PyObject *narrowed(Subscriptable *self, PyObject *subscript) {
    Key key;
    key.count = 0;
    const bool is_tuple = PyTuple_CheckExact(subscript);
    bool is_plain = put_code(&key, self->code);
    for (Py_ssize_t k = 0; is_plain && k < (is_tuple ? Py_SIZE(subscript) : 1); k++)
        is_plain = put_entry(&key, is_tuple ? PyTuple_GetItem(subscript, k) : subscript);
    PyObject *bytes = is_plain ? bytes_of(&key) : Py_NewRef(Py_None);
    PyObject *found = bytes ? Py_XNewRef(PyDict_GetItem(subscripts, bytes)) : NULL;
    if (bytes && !found && (found = hook_result(self, HOOK_NARROWED, subscript)) && is_plain) {
        if (PyDict_Size(subscripts) >= MOST_SUBSCRIPTS) PyDict_Clear(subscripts);
        if (PyDict_SetItem(subscripts, bytes, found) < 0) Py_CLEAR(found);
    }
    Py_XDECREF(bytes);
    return found;
}

static PyObject *subscript(Subscriptable *self, PyObject *given) {
    PyObject *pair = narrowed(self, given);
    Subscriptable *section = pair ? (Subscriptable *)PyType_GenericAlloc((PyTypeObject *)engine.section_type, 0) : NULL;
    if (section) {
        section->array = Py_NewRef(self->array ? self->array : (PyObject *)self);
        section->share = Py_XNewRef(self->share);
        section->selection = Py_XNewRef(PyTuple_GetItem(pair, 0));
        section->code = Py_XNewRef(PyTuple_GetItem(pair, 1));
    }
    Py_XDECREF(pair);
    return (PyObject *)section;
}

static bool put_side(Key *key, PyObject *side) {
    if (PyObject_TypeCheck(side, SubscriptableType))
        return put(key, A_SECTION) && put(key, (intptr_t)((Subscriptable *)side)->share) &&
               put_code(key, ((Subscriptable *)side)->code);
    Py_buffer view;
    const int type = cell_type_of(side);
    if (type < 0 || PyObject_GetBuffer(side, &view, PyBUF_STRIDES) < 0) return PyErr_Clear(), false;
    bool fits = put(key, AN_NDARRAY) && put(key, type << 1 | view.readonly) && put(key, view.ndim);
    for (int k = 0; k < view.ndim; k++) fits = fits && put(key, view.shape[k]) && put(key, view.strides[k]);
    return PyBuffer_Release(&view), fits;
}

/* None if it has none: one side must be distributed. */
static PyObject *gmove_key(PyObject *target, PyObject *source) {
    Key key;
    key.count = 0;
    const bool has_section =
        PyObject_TypeCheck(target, SubscriptableType) || PyObject_TypeCheck(source, SubscriptableType);
    return has_section && put(&key, engine.replay_scope) && put_side(&key, target) && put_side(&key, source)
               ? bytes_of(&key)
               : Py_NewRef(Py_None);
}

static PyObject *gmove_key_function(PyObject *module, PyObject *args) {
    PyObject *target, *source;
    return PyArg_UnpackTuple(args, "gmove_key", 2, 2, &target, &source) ? gmove_key(target, source) : NULL;
}

/* As `Cache.get` for an entry that is there: it becomes the most recently used. */
static PyObject *recall_work(PyObject *key) {
    PyObject *entry = Py_XNewRef(PyDict_GetItem(engine.cache_entries, key));
    if (!entry) return NULL;
    const bool is_moved =
        PyDict_DelItem(engine.cache_entries, key) == 0 && PyDict_SetItem(engine.cache_entries, key, entry) == 0;
    PyObject *work = is_moved ? Py_XNewRef(PyTuple_GetItem(entry, 0)) : NULL;
    Py_DECREF(entry);
    return work;
}

static PyObject *gmove(PyObject *name, PyObject *const *given, PyObject **handed_over) {
    PyObject *target = given[0], *source = given[1], *async_id = is_none(given[2]) ? NULL : given[2];
    if (!is_none(given[3]) || (async_id && !PyLong_CheckExact(async_id))) return NULL;
    PyObject *key = gmove_key(target, source), *work = key ? recall_work(key) : NULL;
    Py_XDECREF(key);
    const int slot = !PyObject_TypeCheck(source, SubscriptableType)   ? 0
                     : !PyObject_TypeCheck(target, SubscriptableType) ? 1
                                                                      : -1;
    if (work && slot >= 0) {
        PyObject *pattern = work;
        work = work_on((Work *)pattern, slot, slot ? target : source);
        Py_DECREF(pattern);
    }
    if (!work) return NULL;
    PyObject *result = work == Py_None ? NULL : async_id ? start_work((Work *)work, async_id) : run_work((Work *)work);
    Py_DECREF(work);
    return result;
}

const Shortcut gmove_shortcut = {"gmove", {"target", "source", "async_id", "mode"}, 2, 3, gmove, NULL};

static int subscriptable_traverse(Subscriptable *self, visitproc visit, void *arg) {
    Py_VISIT(self->array);
    Py_VISIT(self->share);
    return replayer_traverse(&self->base, visit, arg);
}

static int subscriptable_clear(Subscriptable *self) {
    Py_CLEAR(self->array);
    Py_CLEAR(self->share);
    Py_CLEAR(self->selection);
    Py_CLEAR(self->code);
    return replayer_clear(&self->base);
}

#define MEMBER(name) {"_" #name, T_OBJECT_EX, offsetof(Subscriptable, name)}

int init_sections(PyObject *module) {
    static PyMethodDef functions[] = {{"gmove_key", gmove_key_function, METH_VARARGS, NULL}, {NULL}};
    static PyMemberDef members[] = {MEMBER(array), MEMBER(share), MEMBER(selection), MEMBER(code), {NULL}};
    if (!(subscripts = PyDict_New())) return -1;
    SubscriptableType = ADD_CLASS("Subscriptable", Subscriptable, ReplayerType, .subscript = subscript,
                                  .traverse = subscriptable_traverse, .clear = subscriptable_clear, .members = members);
    return SubscriptableType ? PyModule_AddFunctions(module, functions) : -1;
}
