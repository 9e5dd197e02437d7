/* All that C knows of Python: the engine object, whose attributes Python sets, and the hooks of requests. */
#include "binding.h"

#include <structmember.h>

Engine engine;

#define HOOK_ROW(hook, method, arguments) {method, arguments},
static const struct {
    const char *method, *arguments;
} hooks[] = {HOOKS(HOOK_ROW)};

PyObject *hook_result(void *request, Hook hook, ...) {
    const char *format = hooks[hook].arguments;
    PyObject *name = engine.hook_names[hook], *result;
    va_list given;
    va_start(given, hook);
    if (format[0] != '(') { /* the frequent ones need neither a tuple nor a bound method */
        result = PyObject_CallMethodObjArgs(request, name, format[0] ? va_arg(given, PyObject *) : NULL, NULL);
    } else {
        PyObject *arguments = Py_VaBuildValue(format, given);
        PyObject *method = arguments ? PyObject_GetAttr(request, name) : NULL;
        result = method ? PyObject_CallObject(method, arguments) : NULL;
        Py_XDECREF(method);
        Py_XDECREF(arguments);
    }
    va_end(given);
    return result;
}

PyTypeObject *add_class(PyObject *module, Class class) {
    const PyType_Slot given[] = {{Py_tp_new, class.new},
                                 {Py_tp_init, class.init},
                                 {Py_tp_call, class.call},
                                 {Py_mp_subscript, class.subscript},
                                 {Py_tp_dealloc, class.clear ? collectable_dealloc : class.dealloc},
                                 {Py_tp_traverse, class.traverse},
                                 {Py_tp_clear, class.clear},
                                 {Py_tp_methods, class.methods},
                                 {Py_tp_members, class.members},
                                 {Py_tp_getset, class.properties},
                                 {Py_nb_bool, class.is_true},
                                 {Py_bf_getbuffer, class.get_buffer}};
    PyType_Slot slots[sizeof given / sizeof *given + 1] = {{0}}, *slot = slots;
    for (size_t k = 0; k < sizeof given / sizeof *given; k++)
        if (given[k].pfunc) *slot++ = given[k];
    const unsigned collectable = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC;
    const unsigned flags = class.clear ? collectable : class.new ? 0 : Py_TPFLAGS_DISALLOW_INSTANTIATION;
    PyType_Spec spec = {class.name, class.size, 0, flags, slots};
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, (PyObject *)class.base);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

void append_new(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) < 0) Py_CLEAR(*list);
    Py_XDECREF(item);
}

void store_new(PyObject **dict, Py_ssize_t rank, PyObject *item) {
    PyObject *key = item ? PyLong_FromSsize_t(rank) : NULL;
    if (!key || PyDict_SetItem(*dict, key, item) < 0) Py_CLEAR(*dict);
    Py_XDECREF(key);
    Py_XDECREF(item);
}

#define OBJECT(name) {#name, T_OBJECT_EX, offsetof(Engine, name)}
#define TABLE(name) {#name, T_OBJECT_EX, offsetof(Engine, name), READONLY}
#define ADDRESS(name) {#name, T_ULONG, offsetof(Engine, name)}
static PyMemberDef attributes[] = {
    OBJECT(poke),
    OBJECT(stalled),
    OBJECT(is_interrupt),
    OBJECT(integer_type),
    OBJECT(float_type),
    OBJECT(literal_type),
    OBJECT(scalar_type),
    OBJECT(ndarray_type),
    OBJECT(section_type),
    OBJECT(settings),
    OBJECT(cache_entries),
    {"executing", T_OBJECT, offsetof(Engine, executing)},
    OBJECT(pickle),
    OBJECT(unpickle),
    TABLE(cell_types),
    TABLE(operators),
    TABLE(async_pools),
    ADDRESS(mpi_isend),
    ADDRESS(mpi_irecv),
    ADDRESS(mpi_byte),
    OBJECT(status_type),
    OBJECT(native_type),
    OBJECT(native_test),
    OBJECT(native_peek),
    OBJECT(attempt),
    OBJECT(pending),
    OBJECT(idle),
    OBJECT(nudge),
    OBJECT(mpi_exception),
    ADDRESS(mpi_start),
    ADDRESS(mpi_test),
    ADDRESS(mpi_get_count),
    ADDRESS(mpi_type_get_name),
    ADDRESS(mpi_reduce_local),
    {"closed", T_BOOL, offsetof(Engine, closed)},
    {"announces_starts", T_BOOL, offsetof(Engine, announces_starts)},
    {"is_metering", T_BOOL, offsetof(Engine, is_metering)},
    {"replay_scope", T_LONG, offsetof(Engine, replay_scope)},
    {"sleepers", T_OBJECT_EX, offsetof(Engine, sleepers), READONLY},
    {"block_operator", T_ULONG, offsetof(Engine, block_operator), READONLY},
    {NULL},
};

int init_engine(PyObject *module) {
    for (int k = 0; k < HOOK_COUNT; k++)
        if (!(engine.hook_names[k] = PyUnicode_InternFromString(hooks[k].method))) return -1;
    if (!(engine.long_waits = PyList_New(0)) || !(engine.native_marks = PyDict_New()) ||
        !(engine.sleepers = PySet_New(NULL)))
        return -1;
    if (!(engine.cell_types = PyDict_New()) || !(engine.operators = PyDict_New()) ||
        !(engine.async_pools = PyDict_New()) || !(engine.dtype_name = PyUnicode_InternFromString("dtype")) ||
        !(engine.base_name = PyUnicode_InternFromString("base")) ||
        !(engine.turns_name = PyUnicode_InternFromString("_turns")) ||
        !(engine.check_name = PyUnicode_InternFromString("check")))
        return -1;
    engine.status_type = Py_NewRef((PyObject *)Py_TYPE(Py_None));
    engine.native_type = Py_NewRef((PyObject *)RequestType);
    engine.block_operator = reduce_blocks;
    PyTypeObject *type = ADD_CLASS("Engine", Engine, .members = attributes);
    /* The reference that PyObject_Init makes is never given up, since the object is static. */
    return type ? PyModule_AddObjectRef(module, "engine", PyObject_Init((PyObject *)&engine, type)) : -1;
}
