/* What a profile needs from C: how long each thread has waited, and how many bytes its exchanges have sent. */
#include "binding.h"

_Thread_local Meter meter;

static PyObject *read_meter(PyObject *module, PyObject *unused) {
    return Py_BuildValue("(dL)", meter.waiting, meter.bytes);
}

static PyObject *add_to_meter(PyObject *module, PyObject *args) {
    Meter more;
    if (!PyArg_ParseTuple(args, "dL", &more.waiting, &more.bytes)) return NULL;
    meter.waiting += more.waiting;
    meter.bytes += more.bytes;
    Py_RETURN_NONE;
}

int init_meter(PyObject *module) {
    static PyMethodDef functions[] = {
        {"read_meter", read_meter, METH_NOARGS, NULL}, {"add_to_meter", add_to_meter, METH_VARARGS, NULL}, {NULL}};
    return PyModule_AddFunctions(module, functions);
}
