/* Atomic access to integers in memory that several processes map. */
#include "core.h"

#define APPLY(type)                                                                  \
    (operation == 'r'   ? __atomic_exchange_n((type *)cell.buf, value, __ATOMIC_SEQ_CST) \
     : operation == '+' ? __atomic_fetch_add((type *)cell.buf, value, __ATOMIC_SEQ_CST)  \
                        : __atomic_load_n((type *)cell.buf, __ATOMIC_SEQ_CST))

static PyObject *fetch_and_apply(PyObject *module, PyObject *args) {
    Py_buffer cell;
    int operation;
    unsigned long long value;
    if (!PyArg_ParseTuple(args, "w*CK", &cell, &operation, &value)) return NULL;
    const bool usable = (cell.len == 4 || cell.len == 8) && (uintptr_t)cell.buf % (uintptr_t)cell.len == 0;
    PyObject *before = usable ? PyLong_FromUnsignedLongLong(cell.len == 4 ? APPLY(uint32_t) : APPLY(uint64_t))
                              : PyErr_Format(PyExc_ValueError, "an atomic cell must be 4 or 8 aligned bytes");
    PyBuffer_Release(&cell);
    return before;
}

static PyObject *memory_fence(PyObject *module, PyObject *unused) {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    Py_RETURN_NONE;
}

int init_atomics(PyObject *module) {
    static PyMethodDef functions[] = {
        {"fetch_and_apply", fetch_and_apply, METH_VARARGS, NULL},
        {"memory_fence", memory_fence, METH_NOARGS, NULL},
        {NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
