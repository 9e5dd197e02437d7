/* The function by which a program that XLA has compiled runs a Runner, whose address is its one attribute.
 *
 *     operands:  a token, the inputs, and for a derivative the number of its call
 *     results:   a token, the outputs, and for any other call its number
 */
#include "runner.h"
#include "xla_frame.h"

static void *error_of(const XlaFrame *frame, const char *message) {
    XlaNewError error = {{sizeof error, NULL}, message, XLA_UNKNOWN_ERROR};
    return frame->api->make_error(&error);
}

/* XLA carries nothing but text. */
static void *pass_on_exception(const XlaFrame *frame, Runner *runner) {
    PyObject *exception = take_error(), *text = hook_result(runner, HOOK_SPELL_OUT, exception);
    const char *message = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    void *error = error_of(frame, message ? message : "a call of middleware.jax has failed");
    PyErr_Clear();
    Py_XDECREF(text);
    Py_DECREF(exception);
    return error;
}

static void *run(const XlaFrame *frame, Runner *runner) {
    XlaBuffer *const *operands = frame->operands.buffers + 1, *const *results = frame->results.buffers + 1;
    char *buffers[runner->inputs + runner->outputs + 1];
    for (Py_ssize_t k = 0; k < runner->inputs; k++) buffers[k] = operands[k]->data;
    for (Py_ssize_t k = 0; k < runner->outputs; k++) buffers[runner->inputs + k] = results[k]->data;
    uint32_t number = runner->is_derivative ? (uint32_t)*(float *)operands[runner->inputs]->data : 0;
    const PyGILState_STATE state = PyGILState_Ensure();
    void *error = runner_run(runner, buffers, &number) < 0 ? pass_on_exception(frame, runner) : NULL;
    if (!runner->is_derivative) *(float *)results[runner->outputs]->data = (float)number;
    PyGILState_Release(state);
    return error;
}

/* Gives NULL, or an error. With no runner it only shows that XLA accepts it. */
static void *handle(const XlaFrame *frame) {
    const XlaExtension *extension = frame->head.extension;
    if (extension && extension->kind == XLA_ASKS_VERSION) {
        extension->metadata->version = (XlaVersion){{sizeof(XlaVersion), NULL}, XLA_MAJOR, XLA_MINOR};
        extension->metadata->traits = 0;
        return NULL;
    }
    if (frame->head.size < sizeof *frame || frame->api->version.major != XLA_MAJOR || frame->attributes.count != 1)
        return error_of(frame, "middleware does not know this version of XLA's foreign function interface");
    Runner *runner = (Runner *)(uintptr_t)*(uint64_t *)frame->attributes.values[0]->value;
    return runner ? run(frame, runner) : NULL;
}

int init_xla(PyObject *module) {
    PyObject *capsule = PyCapsule_New((void *)handle, NULL, NULL);
    const int result = PyModule_AddObjectRef(module, "xla_handler", capsule);
    Py_XDECREF(capsule);
    return result;
}
