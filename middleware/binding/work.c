#include "work.h"
#include "shortcuts.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    Program program;
    PyObject *moves; /* if some have lists, which lie in them */
} ProgramObject;

static PyTypeObject *ProgramType;
PyTypeObject *WorkType;

/* A converter for None, or the rows and runs of a `RowList` and whether it is the target's. */
static int find_list(PyObject *given, RowList *list) {
    Py_buffer rows, runs;
    int is_of_target;
    if (given == Py_None) return 1;
    if (!PyArg_Parse(given, "(y*y*p)", &rows, &runs, &is_of_target)) return 0;
    *list = (RowList){rows.buf, runs.buf, runs.len / (Py_ssize_t)sizeof *list->runs, is_of_target};
    return PyBuffer_Release(&rows), PyBuffer_Release(&runs), 1;
}

static int add_move(Program *program, PyObject *description) {
    Box move = {0};
    PyObject *loops;
    int operation;
    if (!PyArg_Parse(description, "(inininiiniO!O&)", &operation, &move.run, &move.to.base, &move.to.offset,
                     &move.from.base, &move.from.offset, &move.from_weight, &move.with.base, &move.with.offset,
                     &move.with_weight, &PyTuple_Type, &loops, find_list, &move.list))
        return -1;
    for (Loop *loop = move.loops; move.depth < Py_MIN(Py_SIZE(loops), MOST_LOOPS); loop++)
        if (!PyArg_Parse(PyTuple_GetItem(loops, move.depth++), "(nnnn)", &loop->length, &loop->to, &loop->from,
                         &loop->with))
            return -1;
    if (move.depth == Py_SIZE(loops) && program_add(program, operation, &move) == 0) return 0;
    PyErr_Format(PyExc_ValueError, "%R has too many cells or loops", description);
    return -1;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *moves;
    int in_order;
    if (!PyArg_ParseTuple(args, "O!p", &PyTuple_Type, &moves, &in_order)) return NULL;
    ProgramObject *self = (ProgramObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->program = (Program){.boxes = PyMem_New(Box, (size_t)Py_SIZE(moves)), .in_order = in_order};
    int result = self->program.boxes ? 0 : (PyErr_NoMemory(), -1);
    for (Py_ssize_t k = 0; result == 0 && k < Py_SIZE(moves); k++)
        result = add_move(&self->program, PyTuple_GetItem(moves, k));
    for (Py_ssize_t k = 0; k < self->program.count; k++)
        if (self->program.boxes[k].list.rows) replace(&self->moves, moves);
    if (result < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void program_dealloc(ProgramObject *self) {
    PyMem_Free(self->program.boxes);
    Py_XDECREF(self->moves);
    free_object((PyObject *)self);
}

static PyObject *program_call(ProgramObject *self, PyObject *args, PyObject *keywords) {
    Py_buffer buffer;
    Work *work;
    if (!PyArg_ParseTuple(args, "w*O!", &buffer, WorkType, &work)) return NULL;
    if (buffer.len >= self->program.buffer_bytes)
        program_run(&self->program, (Bases){work->round.arrays, buffer.buf});
    else
        PyErr_Format(PyExc_ValueError, "a buffer of %zd bytes cannot hold %zd", buffer.len, self->program.buffer_bytes);
    PyBuffer_Release(&buffer);
    return none_or_error(PyErr_Occurred() ? -1 : 0);
}

Task task_of(PyObject *program) {
    return (Task){Py_IS_TYPE(program, ProgramType) ? &((ProgramObject *)program)->program : NULL,
                  program == Py_None ? NULL : program};
}

static char **addresses_of(Work *self) { return (char **)self->round.arrays; }

static int take_arrays(Work *self, PyObject *arrays) {
    if (!(self->views = PyMem_Calloc((size_t)Py_SIZE(arrays), sizeof(Py_buffer) + sizeof(char *))))
        return PyErr_NoMemory(), -1;
    self->pinned = Py_SIZE(arrays);
    self->round.arrays = (char **)(self->views + self->pinned);
    self->arrays = Py_NewRef(arrays);
    return 0;
}

static int pin(Work *self, Py_ssize_t slot, bool is_written) {
    PyObject *array = PyTuple_GetItem(self->arrays, slot);
    if (array != Py_None &&
        PyObject_GetBuffer(array, &self->views[slot], PyBUF_STRIDES | (is_written ? PyBUF_WRITABLE : 0)) < 0)
        return -1;
    addresses_of(self)[slot] = self->views[slot].buf;
    return 0;
}

static int work_init(Work *self, PyObject *args, PyObject *keywords) {
    PyObject *arrays;
    int runs_ahead = 0;
    if (self->views) return PyErr_SetString(PyExc_ValueError, "a work is given its arrays once"), -1;
    if (!PyArg_ParseTuple(args, "O!nn|KKp", &PyTuple_Type, &arrays, &self->first_written, &self->stop_written,
                          &self->round.stream, &self->round.signature, &runs_ahead) ||
        take_arrays(self, arrays) < 0)
        return -1;
    self->round.runs_ahead = runs_ahead;
    for (Py_ssize_t k = 0; k < self->pinned; k++)
        if (pin(self, k, self->first_written <= k && k < self->stop_written) < 0) return -1;
    return 0;
}

static PyObject *arrays_with(Work *self, int slot, PyObject *array) {
    if (slot < 0 || slot >= self->pinned || self->pattern)
        return PyErr_Format(PyExc_IndexError, "this is no pattern with a slot %d", slot);
    PyObject *arrays = PyTuple_New(self->pinned);
    for (Py_ssize_t k = 0; arrays && k < self->pinned; k++)
        PyTuple_SetItem(arrays, k, Py_NewRef(k == slot ? array : PyTuple_GetItem(self->arrays, k)));
    return arrays;
}

typedef struct {
    const char *low, *high;
} Bounds;

static Bounds bounds_of(const Py_buffer *view) {
    if (!view->obj || !view->len) return (Bounds){NULL, NULL};
    Bounds bounds = {view->buf, (const char *)view->buf + view->itemsize};
    for (int k = 0; k < view->ndim; k++)
        *(view->strides[k] < 0 ? &bounds.low : &bounds.high) += (view->shape[k] - 1) * view->strides[k];
    return bounds;
}

PyObject *work_on(Work *pattern, int slot, PyObject *array) {
    PyObject *arrays = arrays_with(pattern, slot, array),
             *attributes = arrays ? PyObject_GenericGetDict((PyObject *)pattern, NULL) : NULL;
    Work *self = attributes ? (Work *)PyType_GenericAlloc(Py_TYPE((PyObject *)pattern), 0) : NULL;
    if (self) self->round = pattern->round, self->pattern = (Work *)Py_NewRef((PyObject *)pattern);
    if (self && (PyObject_GenericSetDict((PyObject *)self, attributes, NULL) < 0 || take_arrays(self, arrays) < 0 ||
                 pin(self, slot, pattern->first_written <= slot && slot < pattern->stop_written) < 0))
        Py_CLEAR(self);
    Py_XDECREF(arrays);
    Py_XDECREF(attributes);
    if (!self) return NULL;
    const Bounds ours = bounds_of(&self->views[slot]);
    for (Py_ssize_t k = 0; k < self->pinned; k++) {
        if (k == slot) continue;
        const Bounds theirs = bounds_of(&pattern->views[k]);
        if (ours.low < theirs.high && theirs.low < ours.high) return Py_DECREF((PyObject *)self), Py_NewRef(Py_None);
        addresses_of(self)[k] = pattern->round.arrays[k];
    }
    return (PyObject *)self;
}

static PyObject *on_method(Work *self, PyObject *args) {
    int slot;
    PyObject *array;
    unsigned long long signature = self->round.signature;
    PyObject *copy = PyArg_ParseTuple(args, "iO|K", &slot, &array, &signature) ? work_on(self, slot, array) : NULL;
    if (copy && copy != Py_None) ((Work *)copy)->round.signature = signature;
    return copy;
}

static PyObject *drop_array(Work *self, PyObject *args) {
    int slot;
    PyObject *arrays = PyArg_ParseTuple(args, "i", &slot) ? arrays_with(self, slot, Py_None) : NULL;
    if (!arrays) return NULL;
    self->lacks_array = true;
    PyBuffer_Release(&self->views[slot]);
    replace(&self->arrays, arrays);
    return none_or_error(discard(arrays));
}

static PyObject **exchange_of(Work *self) { return &(self->pattern ? self->pattern : self)->exchange; }
static PyObject *get_exchange(Work *self, void *unused) {
    return Py_NewRef(*exchange_of(self) ? *exchange_of(self) : Py_None);
}
static int set_exchange(Work *self, PyObject *exchange, void *unused) {
    return replace(exchange_of(self), exchange), 0;
}

/* A call takes no Python, unless its last exchange is in use or some round may have to be resumed. */
static Request *claim_last_exchange(Work *self) {
    PyObject *exchange = self->borrowed ? self->borrowed : Py_XNewRef(*exchange_of(self));
    self->borrowed = NULL;
    if (exchange && (engine.announces_starts || !claim_exchange(exchange, self))) Py_CLEAR(exchange);
    return (Request *)exchange;
}

PyObject *run_work(Work *self) {
    Request *exchange = claim_last_exchange(self);
    if (!exchange) return hook_result(self, HOOK_RUN);
    const int result = request_start(exchange) < 0 ? -1 : request_wait(exchange, Py_None);
    if (result < 0) {
        PyObject *error = take_error();
        call_hook(self, HOOK_INTERRUPTED, exchange, error) < 0 ? Py_DECREF(error) : raise_error(error);
    }
    Py_DECREF((PyObject *)exchange);
    return none_or_error(result);
}

PyObject *start_work(Work *self, PyObject *async_id) {
    Request *exchange = claim_last_exchange(self);
    if (!exchange) return hook_result(self, HOOK_START_ANEW, async_id);
    PyObject *error = request_start(exchange) < 0 ? take_error() : NULL;
    const int joined = request_is_active(exchange) ? join_async(async_id, exchange) : 0;
    Py_DECREF((PyObject *)exchange);
    return error ? (raise_error(error), NULL) : none_or_error(joined);
}

static PyObject *work_call(Work *self, PyObject *args, PyObject *keywords) { return run_work(self); }

static int work_traverse(Work *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->exchange);
    Py_VISIT(self->pattern);
    Py_VISIT(self->borrowed);
    return 0;
}

static int work_clear(Work *self) {
    Py_CLEAR(self->exchange);
    Py_CLEAR(self->pattern);
    Py_CLEAR(self->borrowed);
    while (self->pinned) PyBuffer_Release(&self->views[--self->pinned]);
    Py_CLEAR(self->arrays);
    PyMem_Free(self->views);
    self->views = NULL;
    return 0;
}

#define ADD_OPERATION(name) PyModule_AddIntConstant(module, #name, name) < 0 ||

int init_work(PyObject *module) {
    static PyMemberDef members[] = {{"arrays", T_OBJECT, offsetof(Work, arrays), READONLY},
                                    {"borrowed", T_OBJECT, offsetof(Work, borrowed)},
                                    {NULL}};
    static PyGetSetDef properties[] = {{"exchange", (getter)get_exchange, (setter)set_exchange}, {NULL}};
    static PyMethodDef methods[] = {{"start", METHOD(start_work), METH_O, NULL},
                                    {"on", METHOD(on_method), METH_VARARGS, NULL},
                                    {"drop_array", METHOD(drop_array), METH_VARARGS, NULL},
                                    {NULL}};
    ProgramType =
        ADD_CLASS("Program", ProgramObject, .new = program_new, .dealloc = program_dealloc, .call = program_call);
    if (!ProgramType || OPERATIONS(ADD_OPERATION) false) return -1;
    WorkType = ADD_CLASS("Work", Work, .init = work_init, .call = work_call, .traverse = work_traverse,
                         .clear = work_clear, .methods = methods, .members = members, .properties = properties);
    return WorkType ? 0 : -1;
}
