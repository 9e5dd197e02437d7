/* The Python type `Program`: it checks sections against their arrays' bounds, and pins the arrays. */
#include "program_object.h"

#include <errno.h>

enum { MOST_AXES = 64, FEWEST_BYTES_WITHOUT_GIL = 1 << 16 };

typedef struct {
    PyObject_HEAD
    Program program;
    Py_buffer *views;
    char **arrays; /* the address in each view */
    int array_count;
} ProgramObject;

static PyTypeObject *ProgramType;

static int invalid(PyObject *kind, const char *message, PyObject *section) {
    PyErr_Format(kind, "%R %s", section, message);
    return -1;
}

/* The array's number among the program's bases. */
static int pin(ProgramObject *self, PyObject *array, bool written) {
    for (int k = 0; k < self->array_count; k++)
        if (self->views[k].obj == array && !(written && self->views[k].readonly)) return k;
    Py_buffer *view = &self->views[self->array_count];
    if (PyObject_GetBuffer(array, view, PyBUF_STRIDES | (written ? PyBUF_WRITABLE : 0)) < 0) return -1;
    self->arrays[self->array_count] = view->buf;
    return self->array_count++;
}

static int locate(ProgramObject *self, End *end, PyObject *array, PyObject *section, bool written) {
    const int base = pin(self, array, written);
    if (base < 0) return -1;
    const Py_buffer *view = &self->views[base];
    PyObject *slot, *origin, *loops;
    Py_ssize_t first[MOST_AXES], last[MOST_AXES];
    if (!PyTuple_Check(section)) return invalid(PyExc_TypeError, "is not a section", section);
    if (!PyArg_ParseTuple(section, "OO!O!", &slot, &PyTuple_Type, &origin, &PyTuple_Type, &loops)) return -1;
    *end = (End){{base, 0}, view->itemsize, PyTuple_Size(loops)};
    if (PyTuple_Size(origin) != view->ndim || view->ndim > MOST_AXES || end->depth > MOST_LOOPS)
        return invalid(PyExc_ValueError, "does not have the axes of its array", section);
    for (int axis = 0; axis < view->ndim; axis++) {
        first[axis] = last[axis] = PyLong_AsSsize_t(PyTuple_GetItem(origin, axis));
        if (PyErr_Occurred()) return -1;
        if (first[axis] < 0 || first[axis] >= view->shape[axis])
            return invalid(PyExc_IndexError, "starts outside its array", section);
        end->first.offset += first[axis] * view->strides[axis];
    }
    for (Py_ssize_t k = 0; k < end->depth; k++) {
        Py_ssize_t axis, step, reach;
        if (!PyArg_Parse(PyTuple_GetItem(loops, k), "(nnn)", &axis, &step, &end->length[k])) return -1;
        if (end->length[k] < 1) return invalid(PyExc_ValueError, "is empty", section);
        if (step == 0 || end->length[k] == 1) continue;
        if (axis < 0 || axis >= view->ndim || __builtin_mul_overflow(step, end->length[k] - 1, &reach) ||
            reach < -first[axis] || reach >= view->shape[axis] - last[axis])
            return invalid(PyExc_IndexError, "reaches outside its array", section);
        *(reach < 0 ? &first[axis] : &last[axis]) += reach;
        end->stride[k] = step * view->strides[axis];
    }
    return 0;
}

/* `kind` is NumPy's letter for the type to add, or empty for a copy. After it, "0" asks to zero the source. */
static bool drains(const char *kind) { return strchr(kind, '0') != NULL; }

static int choose_operation(const char *kind, Py_ssize_t itemsize) {
    if (!*kind) return COPY;
    if (*kind == '0') return TAKE;
    if ((*kind == 'i' || *kind == 'u') && !drains(kind))
        return itemsize == 1 ? ADD_8 : itemsize == 2 ? ADD_16 : itemsize == 4 ? ADD_32 : itemsize == 8 ? ADD_64 : -1;
    const size_t size = (size_t)(*kind == 'f' ? itemsize : *kind == 'c' && itemsize % 2 == 0 ? itemsize / 2 : 0);
    if (drains(kind)) return size == 4 ? DRAIN_FLOAT : size == 8 ? DRAIN_DOUBLE : -1;
    return size == 4 ? ADD_FLOAT : size == 8 ? ADD_DOUBLE : size == sizeof(long double) ? ADD_LONG_DOUBLE : -1;
}

static int add_move(ProgramObject *self, PyObject *move) {
    PyObject *target, *target_section, *source, *source_section;
    const char *kind;
    End ends[2];
    if (!PyArg_Parse(move, "(OOOOs)", &target, &target_section, &source, &source_section, &kind)) return -1;
    End *to = target == Py_None ? NULL : &ends[0], *from = source == Py_None ? NULL : &ends[1];
    if (!to && !from) return invalid(PyExc_ValueError, "names no array", move);
    if (to && locate(self, to, target, target_section, true) < 0) return -1;
    if (from && locate(self, from, source, source_section, drains(kind)) < 0) return -1;
    const int operation = choose_operation(kind, (to ? to : from)->itemsize);
    if (operation < 0) return invalid(PyExc_TypeError, "has a type that the core cannot add", target_section);
    const int error = program_add(&self->program, operation, to, from);
    if (error == EOVERFLOW) return invalid(PyExc_ValueError, "has too many cells", target_section);
    return error ? invalid(PyExc_ValueError, "differs from its source in shape or item size", target_section) : 0;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *moves;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &moves)) return NULL;
    ProgramObject *self = (ProgramObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    const size_t count = (size_t)PyTuple_Size(moves);
    self->program.boxes = PyMem_Malloc(count * sizeof(Box));
    self->views = PyMem_Malloc(2 * count * sizeof(Py_buffer));
    self->arrays = PyMem_Malloc(2 * count * sizeof(char *));
    int result = self->program.boxes && self->views && self->arrays ? 0 : (PyErr_NoMemory(), -1);
    for (size_t k = 0; result == 0 && k < count; k++) result = add_move(self, PyTuple_GetItem(moves, (Py_ssize_t)k));
    if (result < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void program_dealloc(ProgramObject *self) {
    while (self->array_count) PyBuffer_Release(&self->views[--self->array_count]);
    PyMem_Free(self->views);
    PyMem_Free(self->program.boxes);
    PyMem_Free(self->arrays);
    free_object((PyObject *)self);
}

Job job_of(PyObject *program, char *buffer, Py_ssize_t size) {
    const ProgramObject *self = (ProgramObject *)program;
    if (!program || Py_TYPE(program) != ProgramType || size < self->program.buffer_bytes) return (Job){NULL};
    return (Job){&self->program, {self->arrays, buffer}};
}

static PyThreadState *drop_gil_if_long(const Program *program) {
    return program->moved_bytes >= FEWEST_BYTES_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
}

int run_program(PyObject *program, char *buffer, Py_ssize_t size) {
    if (!program || program == Py_None) return 0;
    if (Py_TYPE(program) != ProgramType)
        return discard(PyObject_CallFunction(program, "N", PyMemoryView_FromMemory(buffer ? buffer : "", size, PyBUF_WRITE)));
    const ProgramObject *self = (ProgramObject *)program;
    if (size < self->program.buffer_bytes) {
        PyErr_Format(PyExc_ValueError, "a buffer of %zd bytes cannot hold %zd", size, self->program.buffer_bytes);
        return -1;
    }
    PyThreadState *thread = drop_gil_if_long(&self->program);
    program_run(&self->program, (Bases){self->arrays, buffer});
    if (thread) PyEval_RestoreThread(thread);
    return 0;
}

int pack_into_slot(PackTrials *trials, PyObject *program, char *slot, Py_ssize_t size) {
    static _Alignas(64) char scratch[PACK_SCRATCH_BYTES]; /* one for all messages, so that it stays in the cache */
    static int packers; /* the GIL guards it, and the first of them has the scratch */
    const Job job = job_of(program, slot, size);
    if (!job.program) return run_program(program, slot, size);
    char *own = packers++ ? NULL : scratch;
    PyThreadState *thread = drop_gil_if_long(job.program);
    adaptive_pack(trials, job.program, job.bases, own);
    if (thread) PyEval_RestoreThread(thread);
    packers--;
    return 0;
}

static PyObject *program_call(PyObject *self, PyObject *args, PyObject *keywords) {
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "w*", &view)) return NULL;
    const int result = run_program(self, view.buf, view.len);
    PyBuffer_Release(&view);
    return none_or_error(result);
}

int init_program(PyObject *module) {
    PyType_Slot slots[] = {{Py_tp_new, program_new}, {Py_tp_dealloc, program_dealloc}, {Py_tp_call, program_call}, {0}};
    PyType_Spec spec = {"middleware.binding._core.Program", sizeof(ProgramObject), 0, Py_TPFLAGS_DEFAULT, slots};
    return (ProgramType = add_type(module, &spec, NULL)) ? 0 : -1;
}
