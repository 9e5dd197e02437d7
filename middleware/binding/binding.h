/* What the parts of the compiled core share. The core knows no MPI: it calls mpi4py's bound methods.
 * All of its state is guarded by the GIL. */
#pragma once
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../core/clock.h"
#include "hooks.h"

/* Newer headers get these wrong for a binary that must also run on 3.11: since 3.12 they take the
 * singletons to be immortal, and since 3.13 they call functions that 3.11 lacks. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#undef PyObject_DelAttr
#undef PyObject_DelAttrString
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)
#define PyObject_DelAttr(object, name) PyObject_SetAttr(object, name, NULL)
#define PyObject_DelAttrString(object, name) PyObject_SetAttrString(object, name, NULL)

typedef struct Request Request;

/* Each returns -1 with an exception set on failure. */
typedef struct {
    int (*begin)(Request *);
    int (*poll)(Request *);   /* 1 once the operation is over; any test or wait may call it */
    int (*finish)(Request *); /* or NULL; once per round, when the request itself is tested or waited for */
} RequestOps;

typedef enum { NULL_REQUEST, INACTIVE, ACTIVE, ARRIVED, COMPLETE } RequestState;

typedef struct {
    Request *head, *tail;
    Py_ssize_t length;
} RequestList;

struct Request {
    PyObject_HEAD
    const RequestOps *ops;
    RequestState state;    /* apart from the flags, or the compiler reads both at once, which stalls after a store */
    uint64_t start_serial; /* tells its rounds apart */
    uint64_t passed_over;  /* the round in which an "any" call took another request instead */
    bool persistent;
    bool driven;   /* moves only when we poll it, unlike a request that MPI advances */
    bool freed;    /* by the user; an active round still runs to its end */
    bool busy;     /* a call into its ops is under way, perhaps without the GIL */
    bool observed; /* its class has a `_consumed` hook */
    bool lent;     /* others have its MPI handle, and may start a round with it */
    PyObject *error, *listeners;
    RequestList *list;
    Request *previous, *next;
};

/* The one object with the state that all requests share. Python sees it as `_core.engine`. */
typedef struct {
    PyObject_HEAD
    /* Set by Python. _core.pyi says what each is. */
    PyObject *poke, *stalled, *is_interrupt;
    PyObject *status_type, *native_type, *native_test, *native_peek;
    PyObject *attempt, *pending, *idle, *sleepers, *nudge;
    PyObject *mpi_exception, *integer_type, *float_type, *literal_type, *scalar_type, *ndarray_type, *section_type;
    PyObject *cell_types, *operators, *settings, *async_pools, *cache_entries, *executing, *pickle, *unpickle;
    int (*mpi_isend)(void *, int count, uintptr_t type, int peer, int tag, uintptr_t comm, void *request),
        (*mpi_irecv)(void *, int, uintptr_t, int, int, uintptr_t, void *);
    uintptr_t mpi_byte;
    int (*mpi_start)(void *request), (*mpi_test)(void *request, int *flag, void *status);
    int (*mpi_get_count)(const void *status, uintptr_t type, int *count);
    int (*mpi_type_get_name)(void *datatype, char *name, int *length);
    int (*mpi_reduce_local)(const void *from, void *into, int count, void *datatype, void *op);
    void (*block_operator)(void *from, void *into, int *blocks, void **datatype);
    bool closed, announces_starts, is_metering;
    long replay_scope;

    bool called_mpi;          /* since the last idle step, which then need not poke */
    RequestList driven, held; /* they own their requests, so one that is dropped in flight keeps its buffers */
    uint64_t starts;
    unsigned ways_given;
    double next_check;                /* by a loop of tests, for a failed rank */
    Py_ssize_t reap_calls, survivors; /* since, and of, the last look for dropped requests */
    PyObject *long_waits;             /* the subjects of the waits that have stopped spinning, in all threads */
    PyObject *spare_room;             /* of the last large tally: fresh pages would double the time of the next */
    PyObject *native_marks;           /* by address, mpi4py's requests that an "any" call has passed over */
    PyObject *hook_names[HOOK_COUNT], *dtype_name, *base_name, *turns_name, *check_name;
} Engine;

extern Engine engine;
extern PyTypeObject *RequestType;

/* engine.c: both take the arguments that the hook's row in hooks.h names. `call_hook` gives the result's truth. */
PyObject *hook_result(void *request, Hook, ...);
#define call_hook(...) truth_of(hook_result(__VA_ARGS__))

/* A class with a `clear` can be derived from, and its objects take part in garbage collection. */
typedef struct {
    const char *name;
    int size;
    PyTypeObject *base;
    void *new, *init, *dealloc, *traverse, *clear, *methods, *members, *properties;
    void *call, *subscript, *is_true, *get_buffer;
} Class;
PyTypeObject *add_class(PyObject *module, Class);
#define ADD_CLASS(name, type, ...) \
    add_class(module, (Class){"middleware.binding._core." name, sizeof(type), __VA_ARGS__})

/* Takes the reference to `item`, which may be NULL. On failure `*list` becomes NULL. */
void append_new(PyObject **list, PyObject *item);

/* Likewise for a dict, whose key is a rank. */
void store_new(PyObject **dict, Py_ssize_t rank, PyObject *item);

/* request.c */
PyObject *request_new(PyTypeObject *type, const RequestOps *ops);
int request_traverse(Request *, visitproc, void *);
int request_clear(Request *);
void collectable_dealloc(PyObject *);
int request_start(Request *);
void request_end_start(Request *, bool has_begun);
int request_advance(Request *);
int request_settle(Request *);
int request_consume(Request *, PyObject *status);
int request_wait(Request *, PyObject *status);
PyObject *take_error(void);
void raise_error(PyObject *taken);
int keep_first_error(PyObject **kept);
int truth_of(PyObject *result);
void report_unawaited_error(Request *);
int call_for_truth(PyObject *callable, PyObject *argument);

/* native.c. Each gives up the GIL once for many calls of MPI, and does nothing for other kinds of request. */
Py_ssize_t start_natives(PyObject *list, Py_ssize_t first); /* gives how many in a row it has started, or -1 */
void test_natives(PyObject *list, Py_ssize_t first);        /* their next polls tell what it has found */
bool await_native(Request *);                               /* likewise, and says whether it is over */

/* by_address.c: `request` and `status` point to MPI's own types. A test gives 1 if the request is over. */
typedef struct {
    _Alignas(16) char bytes[128];
} AnyStatus;
int raise_code(int mpi_error);
int start_by_address(void *request);
int test_by_address(void *request, void *status_or_null);
int message_by_address(bool sends, void *buffer, int bytes, int peer, int tag, uintptr_t comm, void *request);
void reduce_blocks(void *from, void *into, int *blocks, void **datatype);

/* progress.c */
void enlist(Request *, bool driven);
void delist(Request *);
int reap_dropped(void);
int progress(void);
int give_way(void);
int wait_until(int (*is_over)(PyObject *), PyObject *argument, PyObject *subject);

/* meter.c. It runs only while `engine.is_metering`. */
typedef struct {
    double waiting;
    long long bytes;
} Meter;
extern _Thread_local Meter meter;

/* lists.c */
PyObject *list_of_requests(PyObject *requests);

/* Each adds its part to the module. */
int init_request(PyObject *module), init_engine(PyObject *module), init_progress(PyObject *module),
    init_native(PyObject *module);
int init_lists(PyObject *module), init_any(PyObject *module), init_signal(PyObject *module);

#define METHOD(function) (PyCFunction)(void (*)(void))(function)
#define READ(name, kind, type, field) {name, kind, offsetof(type, field), READONLY}

static inline bool is_ours(PyObject *entry) { return PyObject_TypeCheck(entry, RequestType); }
static inline bool request_is_active(const Request *request) { return !request->freed && request->state >= ACTIVE; }

static inline PyObject *none_or_error(int result) { return result < 0 ? NULL : Py_NewRef(Py_None); }
static inline PyObject *bool_or_error(int result) { return result < 0 ? NULL : PyBool_FromLong(result); }

static inline int discard(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static inline void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static inline void replace(PyObject **field, PyObject *value) {
    PyObject *old = *field;
    *field = Py_XNewRef(value);
    Py_XDECREF(old);
}
