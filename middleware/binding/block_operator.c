/* The MPI operator of compat/collective_buffers.py. It is for Open MPI, whose handles are pointers. */
#include "binding.h"

#include <stdio.h>

enum { LONGEST_NAME = 256 };

static int (*get_name)(void *datatype, char *name, int *length);
static int (*reduce_local)(const void *from, void *into, int count, void *datatype, void *op);

/* A block's name is the number of its cells, their datatype and the operator for them. */
static void reduce_blocks(void *from, void *into, int *blocks, void **datatype) {
    char name[LONGEST_NAME];
    int length, cells;
    void *cell_type, *op;
    if (get_name(*datatype, name, &length) || sscanf(name, "%d %p %p", &cells, &cell_type, &op) != 3 ||
        reduce_local(from, into, *blocks * cells, cell_type, op))
        abort(); /* an operator has no way to fail, and the result would be wrong */
}

static PyObject *block_operator(PyObject *module, PyObject *args) {
    unsigned long long first, second;
    if (!PyArg_ParseTuple(args, "KK", &first, &second)) return NULL;
    get_name = (int (*)(void *, char *, int *))(uintptr_t)first;
    reduce_local = (int (*)(const void *, void *, int, void *, void *))(uintptr_t)second;
    return PyLong_FromUnsignedLongLong((uintptr_t)reduce_blocks);
}

int init_block_operator(PyObject *module) {
    static PyMethodDef functions[] = {{"block_operator", block_operator, METH_VARARGS, NULL}, {NULL}};
    return PyModule_AddFunctions(module, functions);
}
