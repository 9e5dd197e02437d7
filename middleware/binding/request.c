/* The one state machine of every request: inactive -> active -> arrived -> complete -> inactive or null. */
#include "binding.h"

PyTypeObject *RequestType;

int truth_of(PyObject *result) {
    if (!result) return -1;
    const int truth = PyObject_IsTrue(result);
    Py_DECREF(result);
    return truth;
}

int call_for_truth(PyObject *callable, PyObject *argument) {
    return truth_of(argument ? PyObject_CallFunctionObjArgs(callable, argument, NULL) : PyObject_CallNoArgs(callable));
}

/* The current exception, if there is one, which is then no longer raised. */
PyObject *take_error(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

void raise_error(PyObject *taken) {
    PyErr_SetObject((PyObject *)Py_TYPE(taken), taken);
    Py_DECREF(taken);
}

/* Moves the current exception into `kept`, for whoever waits. Ctrl-C, exits and whatever else a signal
 * handler raises are not the request's doing, and stay raised: -1. */
int keep_first_error(PyObject **kept) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    PyObject *error = take_error();
    const int interrupts = engine.is_interrupt ? call_for_truth(engine.is_interrupt, error) : 0;
    if (interrupts > 0) return raise_error(error), -1;
    if (!*kept && !interrupts) *kept = Py_NewRef(error);
    Py_DECREF(error);
    return interrupts;
}

static int refuse(Request *self, const char *action) {
    call_hook(self, HOOK_REFUSE, action);
    return -1;
}

static int raise_kept(Request *self) {
    PyObject *error = self->error;
    if (!error) return 0;
    self->error = NULL;
    raise_error(error);
    return -1;
}

/* For an error that no wait will ever raise. */
void report_unawaited_error(Request *self) {
    if (raise_kept(self) < 0) PyErr_WriteUnraisable((PyObject *)self);
}

void request_end_start(Request *self, bool has_begun) {
    self->busy = false;
    self->state = has_begun ? ACTIVE : INACTIVE;
    if (!has_begun) return;
    self->start_serial = ++engine.starts;
    enlist(self, self->driven || self->listeners);
}

int request_start(Request *self) {
    if (self->state != INACTIVE || engine.closed) return refuse(self, "Start");
    self->state = ACTIVE;
    self->busy = true;
    const int result = self->ops->begin(self);
    request_end_start(self, result >= 0);
    return result < 0 ? -1 : reap_dropped();
}

static int notify(Request *self) {
    PyObject *listeners = self->listeners;
    int result = 0;
    self->listeners = NULL;
    for (Py_ssize_t k = 0; result == 0 && k < PyList_Size(listeners); k++)
        if (discard(PyObject_CallFunctionObjArgs(PyList_GetItem(listeners, k), self, NULL)) < 0)
            result = keep_first_error(&self->error);
    Py_DECREF(listeners);
    if (result == 0 && self->state != COMPLETE) report_unawaited_error(self); /* a listener ended the round */
    return result;
}

static int release(Request *self) {
    self->state = NULL_REQUEST;
    return call_hook(self, HOOK_RELEASE) < 0 ? keep_first_error(&self->error) : 0;
}

/* A wait that comes back after the interrupt must not take half a result for a whole one. */
static void mark_as_cut_short(Request *self) {
    PyObject *interrupt = take_error();
    if (!self->error)
        self->error =
            PyObject_CallFunction(PyExc_RuntimeError, "s", "a signal broke this call off as it wrote its result");
    raise_error(interrupt);
}

static int finish(Request *self) {
    self->busy = true;
    int result = self->error || !self->ops->finish ? 0 : self->ops->finish(self);
    self->busy = false;
    self->state = COMPLETE;
    if (result < 0 && (result = keep_first_error(&self->error)) < 0) mark_as_cut_short(self);
    if (result == 0 && self->listeners) result = notify(self);
    if (result < 0 || !self->freed || self->state != COMPLETE) return result;
    if (release(self) < 0) return -1;
    report_unawaited_error(self);
    return 0;
}

/* Polls once. The caller holds a reference, since the list's may go. */
int request_advance(Request *self) {
    if (self->state != ACTIVE || self->busy)
        return self->lent && self->state == INACTIVE ? call_hook(self, HOOK_JOIN_ROUND) : 0;
    self->busy = true;
    const int over = self->ops->poll(self);
    self->busy = false;
    if (over == 0) return 0;
    if (over < 0 && keep_first_error(&self->error) < 0) return -1;
    self->state = ARRIVED;
    delist(self);
    return self->listeners || self->freed ? finish(self) : 0;
}

/* 1 if a wait for this request would return now. */
int request_settle(Request *self) {
    if (request_advance(self) < 0) return -1;
    if (self->state == ARRIVED && !self->busy && finish(self) < 0) return -1;
    return self->freed || (self->state != ACTIVE && self->state != ARRIVED);
}

static int consume_observed(Request *self, PyObject *status) {
    PyObject *own = status == Py_None ? PyObject_CallNoArgs(engine.status_type) : Py_NewRef(status);
    if (!own) return -1;
    int result = call_hook(self, HOOK_REPORT, own) < 0 ? keep_first_error(&self->error) : 0;
    if (result == 0 && call_hook(self, HOOK_CONSUMED, own) < 0) result = keep_first_error(&self->error);
    Py_DECREF(own);
    return result;
}

static int report(Request *self, PyObject *status) {
    if (self->observed) return consume_observed(self, status);
    if (status == Py_None && self->persistent) return 0;
    return call_hook(self, HOOK_REPORT, status) < 0 ? keep_first_error(&self->error) : 0;
}

/* Raises the error of a request that stays active. 0 if it is not such a one. */
static int raise_and_resume(Request *self) {
    const int resumes = call_hook(self, HOOK_OUTLASTS_ERROR);
    if (resumes < 0) return -1;
    if (!resumes || self->state != COMPLETE) return 0;
    self->state = ACTIVE;
    enlist(self, self->driven);
    return raise_kept(self);
}

/* Ends the round of a settled request, as a successful Wait does. `status` may be None. */
int request_consume(Request *self, PyObject *status) {
    if (self->error && raise_and_resume(self) < 0) return -1;
    if (self->state != COMPLETE || self->freed)
        return status == Py_None ? 0 : call_hook(self, HOOK_REPORT_NOTHING, status);
    self->state = self->persistent ? INACTIVE : NULL_REQUEST;
    if (report(self, status) < 0 || (!self->persistent && release(self) < 0)) return -1;
    return raise_kept(self);
}

int request_wait(Request *self, PyObject *status) {
    if (wait_until((int (*)(PyObject *))request_settle, (PyObject *)self, (PyObject *)self) < 0) return -1;
    return request_consume(self, status);
}

/* The `status=None` of Wait and Test. */
static PyObject *parse_status(Request *self, const char *action, PyObject *const *args, Py_ssize_t count,
                              PyObject *keywords) {
    if (engine.closed) return refuse(self, action), NULL;
    if (keywords) count += PyTuple_Size(keywords);
    if (count == 0) return Py_None;
    if (count > 1 || (keywords && PyTuple_Size(keywords) &&
                      PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, 0), "status")))
        return PyErr_Format(PyExc_TypeError, "%s takes one optional argument, status", action);
    if (args[0] != Py_None && !PyObject_TypeCheck(args[0], (PyTypeObject *)engine.status_type))
        return PyErr_Format(PyExc_TypeError, "status=%R: pass an MPI.Status() or None", args[0]);
    return args[0];
}

static PyObject *wait_method(Request *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *status = parse_status(self, "Wait", args, count, keywords);
    if (!status) return NULL;
    const int result = !await_native(self)        ? request_wait(self, status)
                       : request_settle(self) < 0 ? -1
                                                  : request_consume(self, status);
    return result < 0 ? NULL : Py_NewRef(Py_True);
}

static PyObject *test_method(Request *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *status = parse_status(self, "Test", args, count, keywords);
    if (!status || progress() < 0) return NULL;
    const int over = request_settle(self);
    if (over < 0 || (over ? request_consume(self, status) : give_way()) < 0) return NULL;
    return PyBool_FromLong(over);
}

static PyObject *free_method(Request *self, PyObject *unused) {
    if (self->state == NULL_REQUEST || self->freed || engine.closed) return none_or_error(refuse(self, "Free"));
    if (request_settle(self) < 0) return NULL;
    self->freed = true;
    if (self->state == ACTIVE || self->state == ARRIVED || self->state == NULL_REQUEST) Py_RETURN_NONE;
    return none_or_error(release(self) < 0 ? -1 : raise_kept(self));
}

static PyObject *open_method(Request *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"persistent", "driven", NULL};
    int persistent, driven;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "pp", names, &persistent, &driven)) return NULL;
    if (self->state != NULL_REQUEST || self->freed || engine.closed) return none_or_error(refuse(self, "init"));
    PyObject *hook = PyObject_GetAttr((PyObject *)self, engine.hook_names[HOOK_CONSUMED]);
    if (!hook) return NULL;
    self->observed = hook != Py_None;
    Py_DECREF(hook);
    self->state = INACTIVE;
    self->persistent = persistent;
    self->driven = driven;
    Py_RETURN_NONE;
}

static PyObject *listen_method(Request *self, PyObject *listener) {
    if (!self->listeners && !(self->listeners = PyList_New(0))) return NULL;
    if (PyList_Append(self->listeners, listener) < 0) return NULL;
    if (self->state == COMPLETE) return none_or_error(notify(self));
    if (self->state == ACTIVE && self->list) enlist(self, true);
    return none_or_error(self->state == ARRIVED ? request_settle(self) : 0);
}

static PyObject *drive_method(Request *self, PyObject *unused) {
    if (self->state == ACTIVE && self->list) enlist(self, true);
    Py_RETURN_NONE;
}

static PyObject *start_method(Request *self, PyObject *unused) { return none_or_error(request_start(self)); }
static PyObject *settle_method(Request *self, PyObject *unused) { return bool_or_error(request_settle(self)); }

static PyObject *advance_method(Request *self, PyObject *unused) {
    return bool_or_error(request_advance(self) < 0 ? -1 : self->freed || self->state != ACTIVE);
}

static PyObject *consume_method(Request *self, PyObject *status) {
    return none_or_error(request_consume(self, status));
}

static int is_live(Request *self) { return !self->freed && self->state != NULL_REQUEST; }
static PyObject *is_null(Request *self, void *unused) { return PyBool_FromLong(!is_live(self)); }
static PyObject *get_serial(Request *self, void *unused) { return PyLong_FromUnsignedLongLong(self->start_serial); }

static PyObject *is_active(Request *self, void *unused) { return PyBool_FromLong(request_is_active(self)); }
static PyObject *get_error(Request *self, void *unused) { return Py_NewRef(self->error ? self->error : Py_None); }

static int begin_in_python(Request *self) { return call_hook(self, HOOK_BEGIN); }
static int poll_in_python(Request *self) { return call_hook(self, HOOK_POLL); }
static int finish_in_python(Request *self) { return call_hook(self, HOOK_FINISH); }

PyObject *request_new(PyTypeObject *type, const RequestOps *ops) {
    Request *self = (Request *)PyType_GenericAlloc(type, 0);
    if (self) self->ops = ops;
    return (PyObject *)self;
}

static PyObject *new_in_python(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static const RequestOps ops = {begin_in_python, poll_in_python, finish_in_python};
    return request_new(type, &ops);
}

int request_traverse(Request *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->error);
    Py_VISIT(self->listeners);
    return 0;
}

int request_clear(Request *self) {
    Py_CLEAR(self->error);
    Py_CLEAR(self->listeners);
    return 0;
}

/* For every type of ours whose tp_clear lets go of all it has. */
void collectable_dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    ((inquiry)PyType_GetSlot(type, Py_tp_clear))(self);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"Wait", METHOD(wait_method), METH_FASTCALL | METH_KEYWORDS,
     "Wait($self, /, status=None)\n--\n\nWait until the operation is complete. Local.\n\n"
     "The parameters are as in mpi4py's method."},
    {"Test", METHOD(test_method), METH_FASTCALL | METH_KEYWORDS,
     "Test($self, /, status=None)\n--\n\nIf the operation is over, act as Wait and return True. Local.\n\n"
     "The parameters are as in mpi4py's method."},
    {"Free", METHOD(free_method), METH_NOARGS,
     "Free($self, /)\n--\n\nMake the request null; an active operation still finishes. Local."},
    {"_start", METHOD(start_method), METH_NOARGS, "_start($self, /)\n--\n\nStart one round. Local."},
    {"_open", METHOD(open_method), METH_VARARGS | METH_KEYWORDS, NULL},
    {"_drive", METHOD(drive_method), METH_NOARGS, NULL},
    {"_settle", METHOD(settle_method), METH_NOARGS, NULL},
    {"_advance", METHOD(advance_method), METH_NOARGS, NULL},
    {"_consume", METHOD(consume_method), METH_O, NULL},
    {"_listen", METHOD(listen_method), METH_O, NULL},
    {NULL},
};

static PyGetSetDef properties[] = {
    {"_is_null", (getter)is_null},
    {"_is_active", (getter)is_active},
    {"_error", (getter)get_error},
    {"_start_serial", (getter)get_serial},
    {NULL},
};

/* The compiled method with that name, as if `type` itself had defined it. */
static PyObject *own_method(PyObject *module, PyObject *args) {
    PyTypeObject *type;
    const char *name;
    if (!PyArg_ParseTuple(args, "O!s", &PyType_Type, &type, &name)) return NULL;
    for (PyTypeObject *base = type; base; base = PyType_GetSlot(base, Py_tp_base))
        for (PyMethodDef *method = PyType_GetSlot(base, Py_tp_methods); method && method->ml_name; method++)
            if (!strcmp(method->ml_name, name)) return PyDescr_NewMethod(type, method);
    return PyErr_Format(PyExc_AttributeError, "%R has no compiled method %s", type, name);
}

int init_request(PyObject *module) {
    static PyMethodDef functions[] = {{"own_method", own_method, METH_VARARGS, NULL}, {NULL}};
    RequestType = ADD_CLASS("Request", Request, .new = new_in_python, .traverse = request_traverse,
                            .clear = request_clear, .methods = methods, .properties = properties, .is_true = is_live);
    return RequestType ? PyModule_AddFunctions(module, functions) : -1;
}
