/* Functions that make their usual calls with no Python, and leave the rest to a body that is written in it. */
#pragma once
#include "binding.h"

enum { MOST_PARAMETERS = 6 };

typedef struct {
    const char *name;
    const char *parameters[MOST_PARAMETERS];
    int required, positional;
    /* `given` has NULL for what was left out. NULL with no exception leaves the call to the body. */
    PyObject *(*attempt)(PyObject *name, PyObject *const *given, PyObject **handed_over);
    /* If the attempt has left something in `*handed_over`, this gets it once the body has returned or raised. */
    void (*after_body)(PyObject *handed_over);
    /* In place of `attempt`, for a function that takes any number of arguments. */
    PyObject *(*attempt_as_given)(PyObject *name, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
} Shortcut;

extern const Shortcut reduction_shortcut, bcast_shortcut, barrier_shortcut, combine_shortcut, vote_shortcut,
    gmove_shortcut, reflect_shortcut, reduce_shadow_shortcut;

static inline bool is_none(PyObject *given) { return !given || given == Py_None; }

/* `first` may be NULL. The other arguments are as in a fast call. */
PyObject *call_body(PyObject *body, PyObject *first, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
PyObject *tuple_of(PyObject *first, PyObject *const *rest, Py_ssize_t count);

/* lists.c: as `join_async`, for a started request of ours and an exact int. */
int join_async(PyObject *async_id, Request *);
