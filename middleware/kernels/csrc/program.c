/* Turns sections of arrays into boxes of addresses, checking each against its array's bounds. */
#include "program.h"

enum { MOST_AXES = 64, LONGEST_TWIN_RUN = 64, TWIN_SEARCH = 32 };

typedef struct {
    PyObject_HEAD
    Box *boxes;
    Py_buffer *views; /* pin the arrays' memory */
    Py_ssize_t box_count, view_count, buffer_bytes, moved_bytes;
} Program;

/* One end of a move. */
typedef struct {
    intptr_t address;
    Py_ssize_t itemsize, depth, length[MOST_LOOPS], stride[MOST_LOOPS];
} End;

static PyTypeObject *ProgramType;

static int invalid(PyObject *kind, const char *message, PyObject *section) {
    PyErr_Format(kind, "%R %s", section, message);
    return -1;
}

static Py_buffer *view_of(Program *self, PyObject *array, bool written) {
    for (Py_buffer *view = self->views; view < self->views + self->view_count; view++)
        if (view->obj == array && !(written && view->readonly)) return view;
    Py_buffer *view = &self->views[self->view_count];
    if (PyObject_GetBuffer(array, view, PyBUF_STRIDES | (written ? PyBUF_WRITABLE : 0)) < 0) return NULL;
    self->view_count++;
    return view;
}

static int locate(End *end, const Py_buffer *view, PyObject *section) {
    PyObject *slot, *origin, *loops;
    Py_ssize_t first[MOST_AXES], last[MOST_AXES];
    if (!PyTuple_Check(section)) return invalid(PyExc_TypeError, "is not a section", section);
    if (!PyArg_ParseTuple(section, "OO!O!", &slot, &PyTuple_Type, &origin, &PyTuple_Type, &loops)) return -1;
    *end = (End){(intptr_t)view->buf, view->itemsize, PyTuple_Size(loops)};
    if (PyTuple_Size(origin) != view->ndim || view->ndim > MOST_AXES || end->depth > MOST_LOOPS)
        return invalid(PyExc_ValueError, "does not have the axes of its array", section);
    for (int axis = 0; axis < view->ndim; axis++) {
        first[axis] = last[axis] = PyLong_AsSsize_t(PyTuple_GetItem(origin, axis));
        if (PyErr_Occurred()) return -1;
        if (first[axis] < 0 || first[axis] >= view->shape[axis])
            return invalid(PyExc_IndexError, "starts outside its array", section);
        end->address += first[axis] * view->strides[axis];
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

/* Gives the cells of `other` the next place in the buffer, in the order of their loops. Returns their bytes. */
static Py_ssize_t lay_out(End *end, const End *other, Py_ssize_t offset) {
    Py_ssize_t bytes = other->itemsize, total;
    *end = *other;
    end->address = offset;
    for (Py_ssize_t k = end->depth - 1; k >= 0; k--) {
        end->stride[k] = bytes;
        if (__builtin_mul_overflow(bytes, end->length[k], &bytes)) return -1;
    }
    return __builtin_add_overflow(offset, bytes, &total) ? -1 : bytes;
}

/* Orders the loops as the array lies in memory, and merges those that continue one another. */
static void simplify(Box *box, const End *to, const End *from) {
    Stride sorted[MOST_LOOPS];
    int count = 0;
#define WEIGHT(loop) (box->to_buffer ? labs((loop).from) : labs((loop).to))
    for (Py_ssize_t k = 0; k < to->depth; k++) {
        const Stride loop = {to->length[k], to->stride[k], from->stride[k]};
        if (loop.length == 1) continue;
        int at = count++;
        /* A loop that stays on one cell of the array goes outermost. */
        for (; at > 0 && WEIGHT(sorted[at - 1]) && (!WEIGHT(loop) || WEIGHT(sorted[at - 1]) < WEIGHT(loop)); at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = loop;
    }
    box->run = to->itemsize;
    while (count && sorted[count - 1].to == box->run && sorted[count - 1].from == box->run)
        box->run *= sorted[--count].length;
    if (count > 1 && sorted[count - 1].length == 2) {
        const Stride pair = sorted[--count];
        box->has_twin = true;
        box->twin_to = pair.to;
        box->twin_from = pair.from;
    }
    for (int k = 0; k < count; k++) {
        Stride loop = sorted[k];
        const Stride *outer = box->depth ? &box->loops[box->depth - 1] : NULL;
        if (outer && outer->to == loop.to * loop.length && outer->from == loop.from * loop.length)
            loop.length *= box->loops[--box->depth].length;
        box->loops[box->depth++] = loop;
    }
    for (; box->depth < 2; box->depth++) {
        box->loops[1] = box->loops[0];
        box->loops[0] = (Stride){1, 0, 0};
    }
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

/* The two ends of a row are often in one cache line, so opposite strided faces share a pass. */
static bool adopt_as_twin(Program *self, const Box *box) {
    if (box->has_twin || box->run > LONGEST_TWIN_RUN) return false;
    for (Py_ssize_t k = self->box_count - 1; k >= 0 && k >= self->box_count - TWIN_SEARCH; k--) {
        Box *other = &self->boxes[k];
        if (other->has_twin || other->sweep != box->sweep || other->run != box->run || other->depth != box->depth ||
            other->to_buffer != box->to_buffer || other->from_buffer != box->from_buffer ||
            memcmp(other->loops, box->loops, sizeof *box->loops * (size_t)box->depth))
            continue;
        other->has_twin = true;
        other->twin_to = box->to - other->to;
        other->twin_from = box->from - other->from;
        return true;
    }
    return false;
}

static int add_move(Program *self, PyObject *move) {
    PyObject *target, *target_section, *source, *source_section;
    const char *kind;
    End to, from, packed;
    Py_buffer *view;
    if (!PyArg_Parse(move, "(OOOOs)", &target, &target_section, &source, &source_section, &kind)) return -1;
    Box box = {.to_buffer = target == Py_None, .from_buffer = source == Py_None};
    if (box.to_buffer && box.from_buffer) return invalid(PyExc_ValueError, "names no array", move);
    if (!box.to_buffer && (!(view = view_of(self, target, true)) || locate(&to, view, target_section) < 0)) return -1;
    if (!box.from_buffer && (!(view = view_of(self, source, drains(kind))) || locate(&from, view, source_section) < 0))
        return -1;
    const Py_ssize_t bytes = lay_out(&packed, box.to_buffer ? &from : &to, self->buffer_bytes);
    if (bytes < 0) return invalid(PyExc_ValueError, "has too many cells", target_section);
    if (box.to_buffer || box.from_buffer) {
        *(box.to_buffer ? &to : &from) = packed;
        self->buffer_bytes += bytes;
    }
    if (to.itemsize != from.itemsize || to.depth != from.depth ||
        memcmp(to.length, from.length, sizeof *to.length * (size_t)to.depth))
        return invalid(PyExc_ValueError, "differs from its source in shape or item size", target_section);
    const int operation = choose_operation(kind, to.itemsize);
    if (operation < 0) return invalid(PyExc_TypeError, "has a type that the core cannot add", target_section);
    box.to = to.address;
    box.from = from.address;
    simplify(&box, &to, &from);
    box.sweep = operation == COPY ? choose_streaming_sweep(&box, bytes) : NULL;
    const bool streams = box.sweep != NULL;
    if (!streams) box.sweep = choose_sweep(&box, operation);
    if (self->moved_bytes < FEWEST_BYTES_WITHOUT_GIL) self->moved_bytes += Py_MIN(bytes, FEWEST_BYTES_WITHOUT_GIL);
    if (bytes && (streams || !adopt_as_twin(self, &box))) self->boxes[self->box_count++] = box;
    return 0;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *moves;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &moves)) return NULL;
    Program *self = (Program *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    const size_t count = (size_t)PyTuple_Size(moves);
    self->boxes = PyMem_Malloc(count * sizeof(Box));
    self->views = PyMem_Malloc(2 * count * sizeof(Py_buffer));
    int result = self->boxes && self->views ? 0 : (PyErr_NoMemory(), -1);
    for (size_t k = 0; result == 0 && k < count; k++) result = add_move(self, PyTuple_GetItem(moves, (Py_ssize_t)k));
    if (result < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void program_dealloc(Program *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    while (self->view_count) PyBuffer_Release(&self->views[--self->view_count]);
    PyMem_Free(self->views);
    PyMem_Free(self->boxes);
    PyObject_Free(self);
    Py_DECREF(type);
}

int run_program(PyObject *program, char *buffer, Py_ssize_t size) {
    if (!program || program == Py_None) return 0;
    if (Py_TYPE(program) != ProgramType)
        return discard(PyObject_CallFunction(program, "N", PyMemoryView_FromMemory(buffer ? buffer : "", size, PyBUF_WRITE)));
    const Program *self = (Program *)program;
    if (size < self->buffer_bytes) {
        PyErr_Format(PyExc_ValueError, "a buffer of %zd bytes cannot hold %zd", size, self->buffer_bytes);
        return -1;
    }
    PyThreadState *thread = self->moved_bytes >= FEWEST_BYTES_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
    for (Py_ssize_t k = 0; k < self->box_count; k++) run_box(&self->boxes[k], buffer);
    if (!thread) return 0;
    finish_streaming();
    PyEval_RestoreThread(thread);
    return 0;
}

Boxes boxes_of(PyObject *program, Py_ssize_t size) {
    const Program *self = (Program *)program;
    if (!program || Py_TYPE(program) != ProgramType || size < self->buffer_bytes) return (Boxes){NULL, NULL};
    return (Boxes){self->boxes, self->boxes + self->box_count};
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
    PyType_Spec spec = {"middleware.kernels._core.Program", sizeof(Program), 0, Py_TPFLAGS_DEFAULT, slots};
    return (ProgramType = add_type(module, &spec, NULL)) ? 0 : -1;
}
