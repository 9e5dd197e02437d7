/* The Python type `Handle`, which is what middleware.h calls. */
#include "../include/middleware.h"
#include "binding.h"

#include <stddef.h>

typedef struct {
    PyObject_HEAD
    mw_request calls;
    PyObject *request; /* NULL while it is closed */
    PyObject *start, *wait, *error;
} Handle;

/* By the methods' names, since a subclass may have its own. A loop in C would otherwise never see Ctrl-C. */
static int call(mw_request *calls, bool starts) {
    Handle *self = (Handle *)((char *)calls - offsetof(Handle, calls));
    const PyGILState_STATE state = PyGILState_Ensure();
    int result = -1;
    if (self->request && !self->error) {
        result = starts && PyErr_CheckSignals() < 0
                     ? -1
                     : discard(PyObject_CallMethodObjArgs(self->request, starts ? self->start : self->wait, NULL));
        if (result < 0) self->error = take_error();
    }
    PyGILState_Release(state);
    return result;
}

static int start_request(mw_request *calls) { return call(calls, true); }
static int wait_for_request(mw_request *calls) { return call(calls, false); }

static PyObject *handle_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Handle *self = (Handle *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->calls = (mw_request){start_request, wait_for_request};
    if (!(self->start = PyUnicode_InternFromString("Start")) || !(self->wait = PyUnicode_InternFromString("Wait")))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *open_handle(Handle *self, PyObject *request) {
    return replace(&self->request, request), Py_NewRef(Py_None);
}

static PyObject *close_handle(Handle *self, PyObject *unused) {
    PyObject *error = self->error;
    self->error = NULL;
    Py_CLEAR(self->request);
    return error ? (raise_error(error), NULL) : Py_NewRef(Py_None);
}

static PyObject *get_address(Handle *self, void *unused) { return PyLong_FromVoidPtr(&self->calls); }

static void handle_dealloc(Handle *self) {
    Py_XDECREF(self->request);
    Py_XDECREF(self->start);
    Py_XDECREF(self->wait);
    Py_XDECREF(self->error);
    free_object((PyObject *)self);
}

int init_handle(PyObject *module) {
    static PyMethodDef methods[] = {
        {"open", METHOD(open_handle), METH_O, NULL}, {"close", METHOD(close_handle), METH_NOARGS, NULL}, {NULL}};
    static PyGetSetDef properties[] = {{"address", (getter)get_address}, {NULL}};
    const PyTypeObject *type = ADD_CLASS("Handle", Handle, .new = handle_new, .dealloc = handle_dealloc,
                                         .methods = methods, .properties = properties);
    return type ? 0 : -1;
}
