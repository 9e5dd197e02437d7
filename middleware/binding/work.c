#include "work.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    Program program;
} ProgramObject;

static PyTypeObject *ProgramType;
PyTypeObject *WorkType;

static int add_move(Program *program, PyObject *description) {
    Box move = {0};
    PyObject *loops;
    int operation;
    if (!PyArg_Parse(description, "(inininO!)", &operation, &move.run, &move.to.base, &move.to.offset, &move.from.base,
                     &move.from.offset, &PyTuple_Type, &loops))
        return -1;
    for (Loop *loop = move.loops; move.depth < Py_MIN(Py_SIZE(loops), MOST_LOOPS); loop++)
        if (!PyArg_Parse(PyTuple_GetItem(loops, move.depth++), "(nnn)", &loop->length, &loop->to, &loop->from)) return -1;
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
    for (Py_ssize_t k = 0; result == 0 && k < Py_SIZE(moves); k++) result = add_move(&self->program, PyTuple_GetItem(moves, k));
    if (result < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void program_dealloc(ProgramObject *self) {
    PyMem_Free(self->program.boxes);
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

static int work_init(Work *self, PyObject *args, PyObject *keywords) {
    PyObject *arrays;
    Py_ssize_t first_written, stop_written;
    int runs_ahead = 0;
    if (!PyArg_ParseTuple(args, "O!nn|KKp", &PyTuple_Type, &arrays, &first_written, &stop_written, &self->round.stream,
                          &self->round.signature, &runs_ahead))
        return -1;
    self->round.runs_ahead = runs_ahead;
    if (self->views) return PyErr_SetString(PyExc_ValueError, "a work is given its arrays once"), -1;
    const Py_ssize_t count = Py_SIZE(arrays);
    if (!(self->views = PyMem_Calloc((size_t)count, sizeof(Py_buffer) + sizeof(char *)))) return PyErr_NoMemory(), -1;
    char **addresses = (char **)(self->views + count);
    self->round.arrays = addresses;
    self->arrays = Py_NewRef(arrays);
    for (Py_ssize_t k = 0; k < count; self->pinned = ++k) {
        PyObject *array = PyTuple_GetItem(arrays, k);
        const int flags = PyBUF_STRIDES | (first_written <= k && k < stop_written ? PyBUF_WRITABLE : 0);
        if (array != Py_None && PyObject_GetBuffer(array, &self->views[k], flags) < 0) return -1;
        addresses[k] = self->views[k].buf;
    }
    return 0;
}

/* The blocking call. It takes no Python, unless its last exchange is in use or some round may have to be resumed. */
static PyObject *work_call(Work *self, PyObject *args, PyObject *keywords) {
    if (!self->exchange || engine.announces_starts || !claim_exchange(self->exchange, self)) return hook_result(self, HOOK_RUN);
    Request *exchange = (Request *)Py_NewRef(self->exchange);
    const int result = request_start(exchange) < 0 ? -1 : request_wait(exchange, Py_None);
    if (result < 0) {
        PyObject *error = take_error();
        call_hook(self, HOOK_INTERRUPTED, exchange, error) < 0 ? Py_DECREF(error) : raise_error(error);
    }
    Py_DECREF((PyObject *)exchange);
    return none_or_error(result);
}

static int work_traverse(Work *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->exchange);
    return 0;
}

static int work_clear(Work *self) {
    Py_CLEAR(self->exchange);
    while (self->pinned) PyBuffer_Release(&self->views[--self->pinned]);
    Py_CLEAR(self->arrays);
    PyMem_Free(self->views);
    self->views = NULL;
    return 0;
}

#define ADD_OPERATION(name) PyModule_AddIntConstant(module, #name, name) < 0 ||

int init_work(PyObject *module) {
    static PyMemberDef members[] = {
        {"arrays", T_OBJECT, offsetof(Work, arrays), READONLY}, {"exchange", T_OBJECT, offsetof(Work, exchange)}, {NULL}};
    PyType_Slot program_slots[] = {{Py_tp_new, program_new}, {Py_tp_dealloc, program_dealloc}, {Py_tp_call, program_call}, {0}};
    PyType_Slot work_slots[] = {{Py_tp_init, work_init},   {Py_tp_call, work_call},   {Py_tp_traverse, work_traverse},
                                {Py_tp_clear, work_clear}, {Py_tp_members, members}, {Py_tp_dealloc, collectable_dealloc}, {0}};
    PyType_Spec program = {"middleware.binding._core.Program", sizeof(ProgramObject), 0, Py_TPFLAGS_DEFAULT, program_slots};
    PyType_Spec work = {"middleware.binding._core.Work", sizeof(Work), 0, COLLECTABLE, work_slots};
    if (OPERATIONS(ADD_OPERATION) !(ProgramType = add_type(module, &program, NULL))) return -1;
    return (WorkType = add_type(module, &work, NULL)) ? 0 : -1;
}
