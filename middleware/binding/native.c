/* A request of ours around one of MPI's, started and tested with no Python in between. */
#include "binding.h"

enum { MOST_AT_ONCE = 32, MOST_FAILED_TESTS = 100, PREFETCH_STEP = 4 };

typedef struct {
    Request base;
    PyObject *start; /* None for a request that is already under way */
    PyObject *test, *status;
    void *handle, *raw_status; /* what those own, if the calls may go by address */
    long long most_bytes;      /* that the status may count, or -1; see compat/overlong_messages.py */
    bool is_over;              /* as a test has found, ahead of the poll, */
    int code;                  /* with this result */
} Native;

static int native_begin(Request *request) {
    Native *self = (Native *)request;
    if (self->handle) return start_by_address(self->handle);
    if (self->test) return self->start == Py_None ? 0 : discard(PyObject_CallNoArgs(self->start));
    PyErr_SetString(PyExc_RuntimeError, "no native request is attached");
    return -1;
}

static int require_fit(Native *self, int over) {
    int bytes = 0;
    if (over > 0 && self->most_bytes >= 0) engine.mpi_get_count(self->raw_status, engine.mpi_byte, &bytes);
    return bytes > 0 && bytes > self->most_bytes && call_hook(self, HOOK_REQUIRE_FIT) < 0 ? -1 : over;
}

static int native_poll(Request *request) {
    Native *self = (Native *)request;
    if (self->is_over) return self->is_over = false, self->code ? raise_code(self->code) : require_fit(self, 1);
    if (self->handle) return require_fit(self, test_by_address(self->handle, self->raw_status));
    engine.called_mpi = true;
    PyObject *test = Py_NewRef(self->test), *status = Py_NewRef(self->status);
    const int over = call_for_truth(test, status);
    Py_DECREF(test);
    Py_DECREF(status);
    return over;
}

static const RequestOps ops = {native_begin, native_poll};

static bool goes_by_address(const Request *request, RequestState state) {
    const Native *self = (const Native *)request;
    return request->ops == &ops && self->handle && request->state == state && !request->busy && !self->is_over;
}

/* Those in a row that are in this state become active and busy, so that other threads leave them alone. */
static int take(Native **taken, PyObject *list, Py_ssize_t first, RequestState state) {
    int count = 0;
    for (const Py_ssize_t most = Py_MIN(Py_SIZE(list) - first, MOST_AT_ONCE); count < most; count++) {
        Request *request = (Request *)PyList_GetItem(list, first + count);
        if (!is_ours((PyObject *)request) || !goes_by_address(request, state) || engine.closed) break;
        request->state = ACTIVE, request->busy = true;
        taken[count] = (Native *)request;
        __builtin_prefetch(taken[count]->handle);
        __builtin_prefetch(taken[count]->raw_status);
    }
    return count;
}

Py_ssize_t start_natives(PyObject *list, Py_ssize_t first) {
    Native *taken[MOST_AT_ONCE];
    const int count = take(taken, list, first, INACTIVE);
    if (!count) return 0;
    int started = 0, code = 0;
    Py_BEGIN_ALLOW_THREADS
    while (started < count && !(code = engine.mpi_start(taken[started]->handle))) started++;
    Py_END_ALLOW_THREADS
    for (int k = 0; k < count; k++) request_end_start(&taken[k]->base, k < started);
    return code ? raise_code(code) : reap_dropped() < 0 ? -1 : count;
}

/* The requests of a long list are out of the cache. If MPI's handles are no pointers, this does no harm. */
static void prefetch_from_mpi(const Native *self) {
    uintptr_t handle; /* mpi4py's object goes on after a narrower one */
    memcpy(&handle, self->handle, sizeof handle);
    for (uintptr_t at = 0; at < 192; at += 64) __builtin_prefetch((const void *)(handle + at));
}

/* Tests them in turn. It lingers only while no other request needs the wait loop. */
static void test_ahead(Native *const *taken, int count) {
    AnyStatus ignored;
    int tests_left = engine.driven.length ? 1 : MOST_FAILED_TESTS, done = 0, code = 0;
    const double began = engine.is_metering && tests_left > 1 ? now() : 0;
    Py_BEGIN_ALLOW_THREADS
    while (done < count && tests_left && !code) {
        const Native *self = taken[done];
        int over = 0;
        if (done + PREFETCH_STEP < count) prefetch_from_mpi(taken[done + PREFETCH_STEP]);
        code = engine.mpi_test(self->handle, &over, self->raw_status ? self->raw_status : &ignored);
        over || code ? done++ : tests_left--;
    }
    Py_END_ALLOW_THREADS
    if (began && tests_left < MOST_FAILED_TESTS) meter.waiting += now() - began;
    for (int k = 0; k < count; k++) {
        taken[k]->base.busy = false;
        taken[k]->is_over = k < done;
        taken[k]->code = k == done - 1 ? code : 0;
    }
}

void test_natives(PyObject *list, Py_ssize_t first) {
    Native *taken[MOST_AT_ONCE];
    const int count = take(taken, list, first, ACTIVE);
    if (count) test_ahead(taken, count);
}

bool await_native(Request *request) {
    Native *self = (Native *)request;
    if (engine.driven.length || !goes_by_address(request, ACTIVE)) return false;
    request->busy = true;
    test_ahead(&self, 1);
    return self->is_over;
}

static PyObject *native_new(PyTypeObject *type, PyObject *args, PyObject *keywords) { return request_new(type, &ops); }

static PyObject *attach(Native *self, PyObject *args) {
    PyObject *start, *test, *status;
    unsigned long long handle = 0, raw_status = 0;
    long long most_bytes = -1;
    if (!PyArg_ParseTuple(args, "OOO|(KK)L", &start, &test, &status, &handle, &raw_status, &most_bytes)) return NULL;
    self->most_bytes = most_bytes;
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
    const PyTypeObject *type = ADD_CLASS("Native", Native, RequestType, .new = native_new, .traverse = native_traverse,
                                         .clear = native_clear, .methods = methods);
    return type ? 0 : -1;
}
