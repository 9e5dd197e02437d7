/* core/exact_sum.h for Python. A sum lies in a row of SUM_WORDS int64s. */
#include "../core/exact_sum.h"
#include "binding.h"

enum { SUM_WORDS = sizeof(ExactSum) / sizeof(int64_t), FEWEST_BYTES_UNLOCKED = 1 << 16 };

static ExactSum *sum_at(const Py_buffer *sums, Py_ssize_t row) {
    if (row >= 0 && row < sums->len / (Py_ssize_t)sizeof(ExactSum)) return (ExactSum *)sums->buf + row;
    return PyErr_Format(PyExc_IndexError, "there is no sum %zd", row), NULL;
}

static bool view_factor(PyObject *array, Py_buffer *view, Factor *factor) {
    static const ptrdiff_t no_strides[1];
    PyObject *dtype = PyObject_GetAttr(array, engine.dtype_name),
             *type = dtype ? PyObject_GetItem(engine.cell_types, dtype) : NULL;
    const bool has_it = type && PyObject_GetBuffer(array, view, PyBUF_STRIDES) == 0;
    if (has_it) *factor = (Factor){view->buf, view->ndim ? view->strides : no_strides, PyLong_AsLong(type)};
    Py_XDECREF(dtype);
    Py_XDECREF(type);
    return has_it;
}

static void add_viewed(ExactSum *sum, Terms *terms, const Py_buffer *first, const Py_buffer *second) {
    bool has_reals = false, fits = first->ndim <= MOST_AXES && (!second->obj || second->ndim == first->ndim);
    for (int k = 0; fits && second->obj && k < first->ndim; k++) fits = first->shape[k] == second->shape[k];
    for (int k = 0; k < 1 + !!second->obj; k++) {
        has_reals |= terms->factors[k].type == CELL_FLOAT32 || terms->factors[k].type == CELL_FLOAT64;
        fits &= terms->factors[k].type <= CELL_BOOL;
    }
    if (!fits) return PyErr_SetString(PyExc_ValueError, "the factors of a sum must be real, and of one shape");
    terms->axes = first->ndim;
    terms->shape = first->shape;
    PyThreadState *thread = first->len >= FEWEST_BYTES_UNLOCKED ? PyEval_SaveThread() : NULL;
    (has_reals ? add_reals : add_integers)(sum, terms);
    if (thread) PyEval_RestoreThread(thread);
}

static PyObject *add_terms(PyObject *module, PyObject *args) {
    Py_buffer sums, views[2] = {{0}};
    Py_ssize_t row;
    PyObject *first, *second = Py_None;
    int negated = 0;
    if (!PyArg_ParseTuple(args, "w*nO|Op", &sums, &row, &first, &second, &negated)) return NULL;
    Terms terms = {.negated = negated};
    ExactSum *sum = sum_at(&sums, row);
    if (sum && view_factor(first, &views[0], &terms.factors[0]) &&
        (second == Py_None || view_factor(second, &views[1], &terms.factors[1])))
        add_viewed(sum, &terms, &views[0], &views[1]);
    PyBuffer_Release(&sums);
    for (int k = 0; k < 2; k++) PyBuffer_Release(&views[k]);
    return none_or_error(PyErr_Occurred() ? -1 : 0);
}

static PyObject *rounded_sum(PyObject *module, PyObject *args) {
    Py_buffer sums;
    Py_ssize_t row;
    if (!PyArg_ParseTuple(args, "y*n", &sums, &row)) return NULL;
    const ExactSum *sum = sum_at(&sums, row);
    PyObject *result = sum ? PyFloat_FromDouble(round_sum(sum)) : NULL;
    PyBuffer_Release(&sums);
    return result;
}

int init_sums(PyObject *module) {
    static PyMethodDef functions[] = {
        {"add_terms", add_terms, METH_VARARGS, NULL}, {"rounded_sum", rounded_sum, METH_VARARGS, NULL}, {NULL}};
    if (PyModule_AddIntMacro(module, SUM_WORDS) < 0 || PyModule_AddIntMacro(module, INTEGER_LIMBS) < 0) return -1;
    return PyModule_AddFunctions(module, functions);
}
