/* Here a `program` is a Program object, or any callable that takes the buffer as a memoryview. NULL and None do nothing. */
#pragma once
#include "binding.h"

#include "../core/adaptive_pack.h"

int run_program(PyObject *program, char *buffer, Py_ssize_t size);
int pack_into_slot(PackTrials *, PyObject *program, char *slot, Py_ssize_t size);

/* The job has no program, unless this is a Program object whose buffer fits in `size`. */
Job job_of(PyObject *program, char *buffer, Py_ssize_t size);
