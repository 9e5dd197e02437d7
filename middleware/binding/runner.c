#include "runner.h"
#include "tally.h"

static void prepare_outputs(const Runner *self, char *const *buffers) {
    for (Py_ssize_t k = 0; k < self->outputs; k++) {
        char *output = buffers[self->inputs + k];
        const size_t bytes = (size_t)self->output_bytes[k];
        if (bytes && k >= self->in_place)
            memset(output, 0, bytes);
        else if (bytes && output != buffers[k])
            memcpy(output, buffers[k], bytes);
    }
}

static PyObject *list_of_addresses(const Runner *self, char *const *buffers) {
    PyObject *list = PyList_New(self->inputs + self->outputs);
    for (Py_ssize_t k = 0; list && k < self->inputs + self->outputs; k++) {
        PyObject *address = PyLong_FromVoidPtr(buffers[k]);
        if (!address || PyList_SetItem(list, k, address) < 0) Py_CLEAR(list);
    }
    return list;
}

/* With an `error`, which has ended a reduction or a round of `exchange`, it raises. Only HOOK_RUN_AT takes those two.
 */
static int run_by(Hook hook, Runner *self, char *const *buffers, uint32_t *number, PyObject *owner, PyObject *exchange,
                  PyObject *error) {
    PyObject *addresses = list_of_addresses(self, buffers);
    PyObject *result = addresses ? hook_result(self, hook, addresses, *number, owner, exchange, error) : NULL;
    Py_XDECREF(addresses);
    if (result) *number = (uint32_t)PyLong_AsUnsignedLongMask(result);
    return discard(result);
}

static bool can_run_alone(const Runner *self) {
    return !engine.closed && !engine.announces_starts && engine.replay_scope == self->scope &&
           (!self->only_thread || self->only_thread == PyThread_get_thread_ident());
}

static int fail(Runner *self, char *const *buffers, uint32_t *number, PyObject *owner, PyObject *exchange) {
    PyObject *error = take_error();
    run_by(HOOK_RUN_AT, self, buffers, number, owner, exchange, error);
    Py_DECREF(error);
    return -1;
}

/* In the scratch array, which may have to outlast an interrupt. */
static int reduce(Runner *self, char *const *buffers, uint32_t *number, PyObject *owner) {
    PyObject *part[6];
    for (int k = 0; k < 6; k++) part[k] = PyTuple_GetItem(self->reduction, k);
    const unsigned long long signature = self->signature ^ (self->is_derivative ? *number : 0);
    memcpy(self->scratch, buffers[1], (size_t)self->output_bytes[0]);
    if (discard(PyObject_CallFunction(part[0], "OOOKOO", part[1], part[2], part[3], signature, part[4], part[5])) < 0)
        return fail(self, buffers, number, owner, Py_None);
    memcpy(buffers[1], self->scratch, (size_t)self->output_bytes[0]);
    if (!self->is_derivative) *number = (uint32_t)(((Turns *)part[1])->begun % CALL_NUMBERS);
    return 0;
}

static int pass_messages(Runner *self, char *const *buffers, uint32_t *number, PyObject *owner) {
    Messenger *messenger = (Messenger *)Py_NewRef((PyObject *)self->messenger);
    const int result = messenger_run(messenger, buffers[0], buffers[1], number);
    Py_DECREF((PyObject *)messenger);
    return result < 0 ? fail(self, buffers, number, owner, Py_None) : 0;
}

/* `owner` keeps the buffers, or is None. */
static int run(Runner *self, char *const *buffers, uint32_t *number, PyObject *owner) {
    prepare_outputs(self, buffers);
    if (self->reduction && can_run_alone(self)) return reduce(self, buffers, number, owner);
    if (self->messenger && can_run_alone(self) && messenger_is_ready(self->messenger))
        return pass_messages(self, buffers, number, owner);
    Work *work = self->work;
    if (!work || !work->exchange || !can_run_alone(self) || !claim_exchange(work->exchange, work))
        return run_by(HOOK_RUN_AT, self, buffers, number, owner, Py_None, Py_None);
    for (Py_ssize_t slot = 0; slot < work->pinned; slot++)
        if (self->buffers[slot] >= 0) ((char **)work->round.arrays)[slot] = buffers[self->buffers[slot]];
    work->round.signature = self->signature ^ (self->is_derivative ? *number : 0);
    if (!self->is_derivative) *number = ++*self->count % CALL_NUMBERS;
    Request *exchange = (Request *)Py_NewRef(work->exchange);
    const int result = request_start(exchange) < 0 ? -1 : request_wait(exchange, Py_None);
    if (result < 0) fail(self, buffers, number, owner, (PyObject *)exchange);
    Py_DECREF((PyObject *)exchange);
    return result;
}

int runner_run(Runner *self, char *const *buffers, uint32_t *number) {
    return engine.is_metering ? run_by(HOOK_RUN_TIMED, self, buffers, number, Py_None, NULL, NULL)
                              : run(self, buffers, number, Py_None);
}

/* A copy of a tuple of integers. */
static Py_ssize_t *integers_of(PyObject *tuple) {
    Py_ssize_t *integers = PyMem_New(Py_ssize_t, (size_t)Py_SIZE(tuple));
    if (!integers) return PyErr_NoMemory(), NULL;
    for (Py_ssize_t k = 0; k < Py_SIZE(tuple); k++)
        if ((integers[k] = PyLong_AsSsize_t(PyTuple_GetItem(tuple, k))) == -1 && PyErr_Occurred())
            return PyMem_Free(integers), NULL;
    return integers;
}

static int runner_init(Runner *self, PyObject *args, PyObject *keywords) {
    PyObject *sizes;
    if (self->output_bytes) return PyErr_SetString(PyExc_ValueError, "a runner is given its buffers once"), -1;
    if (!PyArg_ParseTuple(args, "nO!np", &self->inputs, &PyTuple_Type, &sizes, &self->in_place, &self->is_derivative) ||
        !(self->output_bytes = integers_of(sizes)))
        return -1;
    self->outputs = Py_SIZE(sizes);
    return 0;
}

static PyObject *learn(Runner *self, PyObject *args) {
    Work *work;
    PyObject *buffers;
    unsigned long long count;
    if (!PyArg_ParseTuple(args, "O!O!Kk", WorkType, &work, &PyTuple_Type, &buffers, &count, &self->only_thread))
        return NULL;
    if (Py_SIZE(buffers) != work->pinned) return PyErr_Format(PyExc_ValueError, "%R must name each slot", buffers);
    Py_ssize_t *numbers = integers_of(buffers);
    if (!numbers) return NULL;
    PyMem_Free(self->buffers);
    self->buffers = numbers;
    self->count = (uint32_t *)(uintptr_t)count;
    self->signature = work->round.signature;
    self->scope = engine.replay_scope;
    replace((PyObject **)&self->work, (PyObject *)work);
    Py_RETURN_NONE;
}

static PyObject *learn_reduction(Runner *self, PyObject *args) {
    PyObject *reduction;
    unsigned long long scratch, signature;
    if (!PyArg_ParseTuple(args, "O!KKk", &PyTuple_Type, &reduction, &scratch, &signature, &self->only_thread))
        return NULL;
    if (self->reduction) Py_RETURN_NONE; /* another thread may be using it */
    self->scratch = (char *)(uintptr_t)scratch;
    self->signature = signature;
    self->scope = engine.replay_scope;
    self->reduction = Py_NewRef(reduction);
    Py_RETURN_NONE;
}

static PyObject *learn_messenger(Runner *self, PyObject *args) {
    PyObject *messenger;
    if (!PyArg_ParseTuple(args, "Ok", &messenger, &self->only_thread)) return NULL;
    self->scope = engine.replay_scope;
    replace((PyObject **)&self->messenger, PyObject_TypeCheck(messenger, MessengerType) ? messenger : NULL);
    Py_RETURN_NONE;
}

static PyObject *run_at(Runner *self, PyObject *args) {
    PyObject *addresses, *owner;
    uint32_t number;
    if (!PyArg_ParseTuple(args, "O!IO", &PyList_Type, &addresses, &number, &owner)) return NULL;
    const Py_ssize_t count = self->inputs + self->outputs;
    if (Py_SIZE(addresses) != count) return PyErr_Format(PyExc_ValueError, "pass %zd addresses", count);
    char *buffers[count + 1];
    for (Py_ssize_t k = 0; k < count; k++)
        if (!(buffers[k] = PyLong_AsVoidPtr(PyList_GetItem(addresses, k))) && PyErr_Occurred()) return NULL;
    return run(self, buffers, &number, owner) < 0 ? NULL : PyLong_FromUnsignedLong(number);
}

static int runner_traverse(Runner *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->work);
    Py_VISIT(self->reduction);
    Py_VISIT(self->messenger);
    return 0;
}

static int runner_clear(Runner *self) {
    Py_CLEAR(self->work);
    Py_CLEAR(self->reduction);
    Py_CLEAR(self->messenger);
    PyMem_Free(self->buffers);
    PyMem_Free(self->output_bytes);
    self->buffers = self->output_bytes = NULL;
    self->outputs = 0;
    return 0;
}

int init_runner(PyObject *module) {
    static PyMethodDef methods[] = {{"run_at", METHOD(run_at), METH_VARARGS, NULL},
                                    {"_learn", METHOD(learn), METH_VARARGS, NULL},
                                    {"_learn_reduction", METHOD(learn_reduction), METH_VARARGS, NULL},
                                    {"_learn_messenger", METHOD(learn_messenger), METH_VARARGS, NULL},
                                    {NULL}};
    if (!ADD_CLASS("Runner", Runner, .new = PyType_GenericNew, .init = runner_init, .traverse = runner_traverse,
                   .clear = runner_clear, .methods = methods))
        return -1;
    return init_messenger(module) < 0 ? -1 : PyModule_AddIntMacro(module, CALL_NUMBERS);
}
