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
