/* Calls to MPI by the addresses in the engine. They look the same in every MPI: a handle is an int or a pointer,
 * and either takes one register or one word of the stack. Through mpi4py's methods, a small message takes a quarter
 * longer. */
#include "binding.h"

#include <stdio.h>

enum { LONGEST_NAME = 256 };

int raise_code(int code) {
    PyObject *error = PyObject_CallFunction(engine.mpi_exception, "i", code);
    if (error) PyErr_SetObject(engine.mpi_exception, error);
    Py_XDECREF(error);
    return -1;
}

/* Tests if there is a `status`, and else starts. */
static int call_mpi(void *request, void *status) {
    int over = 0;
    if (!engine.mpi_exception) {
        PyErr_SetString(PyExc_RuntimeError, "the engine has no addresses of MPI's functions yet");
        return -1;
    }
    /* Another thread may hold MPI's lock and need the GIL, as for an MPI.Op written in Python. */
    PyThreadState *thread = PyEval_SaveThread();
    const int code = status ? engine.mpi_test(request, &over, status) : engine.mpi_start(request);
    PyEval_RestoreThread(thread);
    engine.called_mpi = true;
    return code ? raise_code(code) : over != 0;
}

int message_by_address(bool sends, void *buffer, int bytes, int peer, int tag, uintptr_t comm, void *request) {
    PyThreadState *thread = PyEval_SaveThread();
    const int code =
        (sends ? engine.mpi_isend : engine.mpi_irecv)(buffer, bytes, engine.mpi_byte, peer, tag, comm, request);
    PyEval_RestoreThread(thread);
    return code ? raise_code(code) : 0;
}

int start_by_address(void *request) { return call_mpi(request, NULL); }

int test_by_address(void *request, void *status) {
    AnyStatus ignored;
    return call_mpi(request, status ? status : &ignored);
}

/* The MPI operator of compat/collective_buffers.py. It is for Open MPI, whose handles are pointers.
 * A block's name is the number of its cells, their datatype and the operator for them. */
void reduce_blocks(void *from, void *into, int *blocks, void **datatype) {
    char name[LONGEST_NAME];
    int length, cells;
    void *cell_type, *op;
    if (engine.mpi_type_get_name(*datatype, name, &length) || sscanf(name, "%d %p %p", &cells, &cell_type, &op) != 3 ||
        engine.mpi_reduce_local(from, into, *blocks * cells, cell_type, op))
        abort(); /* an operator has no way to fail, and the result would be wrong */
}
