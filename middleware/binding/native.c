/* A request of ours around one of MPI's, started and tested with no Python in between. */
#include "binding.h"

typedef struct {
    Request base;
    PyObject *start; /* None for a request that is already under way */
    PyObject *test, *status;
    void *handle, *raw_status; /* what those own, if the calls may go by address */
} Native;

static int native_begin(Request *request) {
    Native *self = (Native *)request;
    if (self->handle) return start_by_address(self->handle);
    if (self->test) return self->start == Py_None ? 0 : discard(PyObject_CallNoArgs(self->start));
    PyErr_SetString(PyExc_RuntimeError, "no native request is attached");
    return -1;
}

static int native_poll(Request *request) {
    Native *self = (Native *)request;
    if (self->handle) return test_by_address(self->handle, self->raw_status);
    engine.called_mpi = true;
    PyObject *test = Py_NewRef(self->test), *status = Py_NewRef(self->status);
    const int over = call_for_truth(test, status);
    Py_DECREF(test);
    Py_DECREF(status);
    return over;
}

static int native_finish(Request *request) { return 0; }

static const RequestOps ops = {native_begin, native_poll, native_finish};

/* Depth 0 is mpi4py's objects. Depth 1 is MPI's own request, if its handles are pointers; else no harm. */
void prefetch_native(const Request *request, int depth) {
    const Native *self = (const Native *)request;
    if (request->ops != &ops || !self->handle) return;
    if (depth == 0) {
        __builtin_prefetch(self->handle);
        __builtin_prefetch(self->raw_status);
        return;
    }
    uintptr_t handle; /* mpi4py's object goes on after a narrower one */
    memcpy(&handle, self->handle, sizeof handle);
    for (uintptr_t at = 0; at < 192; at += 64) __builtin_prefetch((const void *)(handle + at));
}

static PyObject *native_new(PyTypeObject *type, PyObject *args, PyObject *keywords) { return request_new(type, &ops); }

static PyObject *attach(Native *self, PyObject *args) {
    PyObject *start, *test, *status;
    unsigned long long handle = 0, raw_status = 0;
    if (!PyArg_ParseTuple(args, "OOO|(KK)", &start, &test, &status, &handle, &raw_status)) return NULL;
    self->handle = (void *)(uintptr_t)handle;
    self->raw_status = (void *)(uintptr_t)raw_status;
    replace(&self->start, start);
    replace(&self->status, status);
    replace(&self->test, test);
    Py_RETURN_NONE;
}

static PyObject *lend(Native *self, PyObject *unused) {
    self->base.lent = true;
    return Py_NewRef(Py_None);
}

static int native_traverse(Native *self, visitproc visit, void *arg) {
    Py_VISIT(self->start);
    Py_VISIT(self->test);
    Py_VISIT(self->status);
    return request_traverse(&self->base, visit, arg);
}

static int native_clear(Native *self) {
    self->handle = NULL;
    Py_CLEAR(self->test);
    Py_CLEAR(self->start);
    Py_CLEAR(self->status);
    return request_clear(&self->base);
}

int init_native(PyObject *module) {
    static PyMethodDef methods[] = {
        {"_attach", METHOD(attach), METH_VARARGS, NULL}, {"_lend", METHOD(lend), METH_NOARGS, NULL}, {NULL}};
    PyType_Slot slots[] = {{Py_tp_new, native_new},     {Py_tp_traverse, native_traverse},
                           {Py_tp_clear, native_clear}, {Py_tp_dealloc, collectable_dealloc},
                           {Py_tp_methods, methods},    {0}};
    PyType_Spec spec = {"middleware.binding._core.Native", sizeof(Native), 0, COLLECTABLE, slots};
    return add_type(module, &spec, RequestType) ? 0 : -1;
}
