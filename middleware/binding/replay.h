/* The Python type `Replayer`, whose compiled methods remember what their calls came to. */
#pragma once
#include "binding.h"

typedef struct {
    PyObject_HEAD
    struct Call *calls; /* NULL until there is one */
    unsigned oldest;
} Replayer;

extern PyTypeObject *ReplayerType;

int replayer_traverse(Replayer *, visitproc, void *);
int replayer_clear(Replayer *);

/* A method that `replayed` has made, or NULL; and a call of it. */
typedef struct Method Method;
const Method *method_named(const char *name);
PyObject *replay(PyObject *self, const Method *, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
