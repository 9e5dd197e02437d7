#include "offers.h"

static const int64_t EXACT_IN_A_DOUBLE = 1ll << 53;

static void sign(Part *part, uint64_t word) {
    const uint64_t mixed = (part->offer.signature ^ word) * 0x9e3779b97f4a7c15;
    part->offer.signature = (mixed ^ mixed >> 29) + 1;
}

static int type_of_dtype(PyObject *owner) {
    PyObject *dtype = PyObject_GetAttr(owner, engine.dtype_name),
             *number = dtype ? PyDict_GetItem(engine.cell_types, dtype) : NULL;
    dtype ? Py_DECREF(dtype) : PyErr_Clear();
    return number ? (int)PyLong_AsLong(number) : -1;
}

int cell_type_of(PyObject *array) {
    /* Any other base may be an MPI.buffer over a GPU's memory. An array keeps its base alive. */
    for (PyObject *owner = array; owner != Py_None; Py_DECREF(owner))
        if (!Py_IS_TYPE(owner, (PyTypeObject *)engine.ndarray_type) ||
            !(owner = PyObject_GetAttr(owner, engine.base_name)))
            return PyErr_Clear(), -1;
    return array == Py_None ? -1 : type_of_dtype(array);
}

static bool offer_buffer(Part *part, PyObject *value, int flags) {
    if (PyObject_GetBuffer(value, &part->view, flags) < 0) return PyErr_Clear(), false;
    part->offer.value = part->root < 0 || part->is_root ? part->view.buf : NULL;
    part->offer.bytes = (size_t)part->view.len;
    return true;
}

static bool offer_array(Part *part, PyObject *array) {
    const int type = cell_type_of(array);
    if (type < 0 || (part->op >= 0 && !(part->offer.combine = combine_kernel(part->op, type)))) return false;
    if (!offer_buffer(part, array, PyBUF_C_CONTIGUOUS | (part->is_root ? 0 : PyBUF_WRITABLE))) return false;
    sign(part, (uint64_t)type);
    for (int k = 0; k < part->view.ndim; k++) sign(part, (uint64_t)part->view.shape[k]);
    return true;
}

/* Ranks may differ in their types. A flag says that some rank's number is a float, or under a bitwise operator, no
 * bool. */
static bool put_plain(Part *part, Py_ssize_t k, PyObject *number) {
    const bool is_float = PyFloat_Check(number);
    const uint64_t flag = (uint64_t)TALLY_FIRST_OWN_FLAG << k;
    int overflows = 0;
    if (!is_float && !PyLong_Check(number)) return false;
    const int64_t whole = is_float ? 0 : PyLong_AsLongLongAndOverflow(number, &overflows),
                  most = EXACT_IN_A_DOUBLE / part->ranks;
    if (part->op >= OP_AND) {
        part->truths[k] = is_float ? PyFloat_AsDouble(number) != 0 : whole != 0;
        return true;
    }
    if (part->op >= OP_BAND) {
        part->integers[k] = whole;
        part->offer.flags |= PyBool_Check(number) ? 0 : flag;
        return !is_float && !overflows;
    }
    part->reals[k] = is_float ? PyFloat_AsDouble(number) : (double)whole;
    part->offer.flags |= is_float ? flag : 0;
    return is_float || (!overflows && part->op != OP_PROD && -most <= whole && whole <= most);
}

static bool put_number(Part *part, Py_ssize_t k, PyObject *number) {
    if (PyFloat_Check(number) || !PyObject_TypeCheck(number, (PyTypeObject *)engine.scalar_type))
        return put_plain(part, k, number);
    PyObject *plain = type_of_dtype(number) < 0 ? NULL : PyObject_CallMethod(number, "item", NULL);
    const bool fits = plain && put_plain(part, k, plain);
    plain ? Py_DECREF(plain) : PyErr_Clear();
    return fits;
}

static bool offer_numbers(Part *part, PyObject *value) {
    const CellType type = part->op >= OP_AND ? CELL_BOOL : part->op >= OP_BAND ? CELL_INT64 : CELL_FLOAT64;
    part->count = part->kind == TUPLE ? PyTuple_Size(value) : part->kind == COMPLEX ? 2 : 1;
    if (part->count > TALLY_OWN_FLAGS) return false;
    part->offer.combine = combine_kernel(part->op, type);
    part->offer.value = (const char *)part->reals;
    part->offer.bytes = (size_t)part->count * (type == CELL_BOOL ? sizeof(bool) : sizeof(double));
    sign(part, (uint64_t)part->count);
    if (part->kind == COMPLEX) {
        part->reals[0] = PyComplex_RealAsDouble(value);
        part->reals[1] = PyComplex_ImagAsDouble(value);
        return part->op == OP_SUM;
    }
    for (Py_ssize_t k = 0; k < part->count; k++)
        if (!put_number(part, k, part->kind == TUPLE ? PyTuple_GetItem(value, k) : value)) return false;
    return true;
}

static ValueKind kind_of(const Part *part, PyObject *value) {
    if (part->op < 0 && part->root < 0) return NO_VALUE;
    if (Py_IS_TYPE(value, (PyTypeObject *)engine.ndarray_type)) return ARRAY;
    if (part->root >= 0) return PICKLE;
    return PyFloat_CheckExact(value) ? NUMBER
           : PyTuple_Check(value)    ? TUPLE
           : PyComplex_Check(value)  ? COMPLEX
                                     : NUMBER;
}

bool make_offer(Part *part, PyObject *value) {
    part->offer = (Offer){.signature = part->signature};
    part->kind = kind_of(part, value);
    sign(part, (uint64_t)part->kind << 48 | (uint64_t)(part->op + 1) << 32 | (uint64_t)(part->root + 1));
    switch (part->kind) {
    case NO_VALUE: return true;
    case ARRAY: return offer_array(part, value);
    case PICKLE: return !part->is_root || offer_buffer(part, value, PyBUF_SIMPLE);
    default: return offer_numbers(part, value);
    }
}

static PyObject *number_at(const Part *part, const Tally *tally, Py_ssize_t k) {
    const bool is_flagged = tally->flags & (uint64_t)TALLY_FIRST_OWN_FLAG << k;
    if (part->op >= OP_AND) return PyBool_FromLong(tally->result[k]);
    if (part->op >= OP_BAND) {
        const int64_t whole = ((const int64_t *)tally->result)[k];
        return is_flagged ? PyLong_FromLongLong(whole) : PyBool_FromLong(whole != 0);
    }
    const double real = ((const double *)tally->result)[k];
    return is_flagged ? PyFloat_FromDouble(real) : PyLong_FromDouble(real);
}

PyObject *numbers_of(const Part *part, const Tally *tally) {
    const double *reals = (const double *)tally->result;
    if (part->kind != TUPLE)
        return part->kind == NUMBER ? number_at(part, tally, 0) : PyComplex_FromDoubles(reals[0], reals[1]);
    PyObject *numbers = PyTuple_New(part->count);
    for (Py_ssize_t k = 0; numbers && k < part->count; k++) {
        PyObject *number = number_at(part, tally, k);
        if (!number || PyTuple_SetItem(numbers, k, number) < 0) Py_CLEAR(numbers);
    }
    return numbers;
}
