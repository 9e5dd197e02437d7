/* MPI_Start and MPI_Test take only pointers, so they look the same in every MPI and can be called by address.
 * Through mpi4py's methods, a small message takes a quarter longer. */
#include "binding.h"

enum { LARGEST_STATUS = 128 };

static struct {
    int (*start)(void *request);
    int (*test)(void *request, int *flag, void *status);
    PyObject *exception;
} mpi;

/* Tests if there is a `status`, and else starts. */
static int call_mpi(void *request, void *status) {
    int over = 0;
    if (!mpi.exception) {
        PyErr_SetString(PyExc_RuntimeError, "use_mpi has not been called");
        return -1;
    }
    /* Another thread may hold MPI's lock and need the GIL, as for an MPI.Op written in Python. */
    PyThreadState *thread = PyEval_SaveThread();
    const int code = status ? mpi.test(request, &over, status) : mpi.start(request);
    PyEval_RestoreThread(thread);
    engine.called_mpi = true;
    if (!code) return over != 0;
    PyObject *error = PyObject_CallFunction(mpi.exception, "i", code);
    if (error) PyErr_SetObject(mpi.exception, error);
    Py_XDECREF(error);
    return -1;
}

int start_by_address(void *request) { return call_mpi(request, NULL); }

int test_by_address(void *request, void *status) {
    _Alignas(16) char ignored[LARGEST_STATUS];
    return call_mpi(request, status ? status : ignored);
}

static PyObject *use_mpi(PyObject *module, PyObject *args) {
    unsigned long long start, test;
    PyObject *exception;
    if (!PyArg_ParseTuple(args, "KKO", &start, &test, &exception)) return NULL;
    mpi.start = (int (*)(void *))(uintptr_t)start;
    mpi.test = (int (*)(void *, int *, void *))(uintptr_t)test;
    replace(&mpi.exception, exception);
    Py_RETURN_NONE;
}

int init_by_address(PyObject *module) {
    static PyMethodDef functions[] = {{"use_mpi", use_mpi, METH_VARARGS, NULL}, {NULL}};
    return PyModule_AddFunctions(module, functions);
}
