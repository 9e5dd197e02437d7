#include "messenger.h"
#include "runner.h"
#include "shortcuts.h"

PyTypeObject *MessengerType;

static uint64_t signature_of(const Messenger *self, bool is_outgoing) {
    const uint32_t digit = is_outgoing != self->is_reverse ? self->number / COUNTS : self->number % COUNTS;
    return 0x9e3779b97f4a7c15 * (2 * digit + (uint32_t)self->is_reverse + 1);
}

static int start_sending(Messenger *self, const char *data) {
    const uint64_t signature = signature_of(self, true);
    Request *send = self->sends[self->is_derivative && self->to->has_greeted];
    if (is_none((PyObject *)send)) return 0;
    if (self->sent_bytes) memcpy(self->outgoing, data, (size_t)self->sent_bytes);
    memcpy(self->outgoing + self->sent_bytes, &signature, sizeof signature);
    const int result = request_start(send);
    self->sending = request_is_active(send) ? send : NULL;
    return result;
}

static int refuse_message(Messenger *self, bool is_received) {
    PyObject *error = hook_result(self, HOOK_EXPLAIN, (int)is_received, Py_None);
    if (error) raise_error(error);
    return -1;
}

static int has_come(PyObject *probe) { return engine.called_mpi = true, call_for_truth(probe, NULL); }

/* It looks first, since Open MPI would write an overlong message past the buffer. */
static int start_receiving(Messenger *self) {
    if (wait_until(has_come, self->probe, (PyObject *)self->receive) < 0) return -1;
    PyObject *bytes = PyObject_CallNoArgs(self->measure);
    if (!bytes) return -1;
    self->arrived_bytes = PyLong_AsSsize_t(bytes);
    Py_DECREF(bytes);
    const Py_ssize_t beyond = self->arrived_bytes - self->received_bytes;
    if (beyond && !(self->is_derivative && beyond == sizeof(uint64_t))) return refuse_message(self, false);
    const int result = request_start(self->receive);
    self->is_receiving = request_is_active(self->receive);
    return result;
}

/* A partner that has signed a derivative signs all later ones. */
static bool is_expected(Messenger *self) {
    if (!self->is_derivative) return true;
    if (self->arrived_bytes == self->received_bytes) return !self->from->has_signed;
    const uint64_t signature = signature_of(self, false);
    self->from->has_signed = true;
    return !memcmp(self->incoming + self->received_bytes, &signature, sizeof signature);
}

static int pass_messages(Messenger *self, const char *data, char *result) {
    const bool receives = !is_none((PyObject *)self->receive);
    if (!self->sending && start_sending(self, data) < 0) return -1;
    if (receives && !self->is_receiving && start_receiving(self) < 0) return -1;
    if (receives && request_wait(self->receive, Py_None) < 0) return -1;
    if (self->sending && request_wait(self->sending, Py_None) < 0) return -1;
    self->sending = NULL, self->is_receiving = false;
    if (receives && !is_expected(self)) return refuse_message(self, true);
    if (receives && self->received_bytes) memcpy(result, self->incoming, (size_t)self->received_bytes);
    return 0;
}

static int is_free(PyObject *self) { return !((Messenger *)self)->is_busy; }

int messenger_run(Messenger *self, const char *data, char *result, uint32_t *number) {
    if (self->is_busy && wait_until(is_free, (PyObject *)self, (PyObject *)self) < 0)
        return -1; /* for another thread */
    self->is_busy = true;
    if (!self->has_begun)
        self->number =
            self->is_derivative ? *number : ++self->to->sent % COUNTS * COUNTS + ++self->from->received % COUNTS;
    self->has_begun = pass_messages(self, data, result) < 0;
    self->is_busy = false;
    return self->has_begun ? -1 : (*number = self->number, 0);
}

static PyObject *bind(Messenger *self, PyObject *args) {
    if (self->parts) return PyErr_Format(PyExc_ValueError, "a messenger is bound once");
    if (!PyArg_ParseTuple(args, "OO!(OO)(OOO)(kkkk)(nn)pp", &self->comm, &PyDict_Type, &self->held, &self->sends[0],
                          &self->sends[1], &self->receive, &self->probe, &self->measure, &self->outgoing,
                          &self->incoming, &self->to, &self->from, &self->sent_bytes, &self->received_bytes,
                          &self->is_derivative, &self->is_reverse))
        return NULL;
    self->parts = Py_NewRef(args);
    Py_RETURN_NONE;
}

static PyObject *run(Messenger *self, PyObject *args) {
    unsigned long data, result;
    uint32_t number;
    if (!PyArg_ParseTuple(args, "kkI", &data, &result, &number)) return NULL;
    if (!self->parts) return PyErr_Format(PyExc_ValueError, "the messenger is not bound");
    return messenger_run(self, (char *)data, (char *)result, &number) < 0 ? NULL : PyLong_FromUnsignedLong(number);
}

static int messenger_traverse(Messenger *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->parts);
    return 0;
}

static int messenger_clear(Messenger *self) {
    Py_CLEAR(self->parts);
    return 0;
}

int init_messenger(PyObject *module) {
    static PyMethodDef methods[] = {
        {"_bind", METHOD(bind), METH_VARARGS, NULL}, {"_run", METHOD(run), METH_VARARGS, NULL}, {NULL}};
    MessengerType = ADD_CLASS("Messenger", Messenger, .new = PyType_GenericNew, .traverse = messenger_traverse,
                              .clear = messenger_clear, .methods = methods);
    return MessengerType ? PyModule_AddIntMacro(module, COUNTS) : -1;
}
