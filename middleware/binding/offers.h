/* Between Python's values and those of a tally. */
#pragma once
#include "../core/tally.h"
#include "binding.h"

typedef enum { NO_VALUE, ARRAY, NUMBER, COMPLEX, TUPLE, PICKLE } ValueKind;

/* A rank's part in a collective call. Set the first five fields, and zero `view.obj`. */
typedef struct {
    uint64_t signature;
    int op, root; /* -1 unless it is a reduction, or a broadcast */
    bool is_root;
    int ranks;

    ValueKind kind;
    Py_buffer view; /* of an array or a pickle */
    Py_ssize_t count;
    Offer offer;
    union {
        double reals[TALLY_OWN_FLAGS];
        int64_t integers[TALLY_OWN_FLAGS];
        bool truths[TALLY_OWN_FLAGS];
    };
} Part;

/* Whether C can tally `value`; if so, `view` may need releasing. The value of a broadcast is an ndarray or a pickle.
 * It raises nothing, since Python has the errors for what is refused. */
bool make_offer(Part *, PyObject *value);

/* For a NUMBER, a COMPLEX or a TUPLE. */
PyObject *numbers_of(const Part *, const Tally *);

/* The CellType of an exact ndarray that is not a view of foreign memory, or -1. It raises nothing. */
int cell_type_of(PyObject *array);
