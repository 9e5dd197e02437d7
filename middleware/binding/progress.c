/* The requests in flight, and the one loop that waits for them. */
#include "binding.h"

#include <sched.h>
#include <time.h>

enum { SPINS_BEFORE_YIELD = 128, QUICK_PASSES_PER_NAP = 12, CALLS_PER_REAPED_ENTRY = 8 };
static const double SECONDS_BEFORE_NAPS = 0.01, SECONDS_BETWEEN_CHECKS = 0.05, LONGEST_IDLE_POLL = 3e-6;
static const struct timespec NAP = {.tv_nsec = 50000};

static void detach(Request *request) {
    RequestList *list = request->list;
    *(request->previous ? &request->previous->next : &list->head) = request->next;
    *(request->next ? &request->next->previous : &list->tail) = request->previous;
    list->length--;
    request->list = NULL;
}

void enlist(Request *request, bool is_driven) {
    RequestList *list = is_driven ? &engine.driven : &engine.held;
    if (request->list)
        detach(request);
    else
        Py_INCREF((PyObject *)request);
    request->list = list;
    request->previous = list->tail;
    request->next = NULL;
    *(list->tail ? &list->tail->next : &list->head) = request;
    list->tail = request;
    list->length++;
}

void delist(Request *request) {
    if (!request->list) return;
    detach(request);
    Py_DECREF((PyObject *)request);
}

/* Rotates the list rather than walking it: a poll runs Python and other threads, which change it. */
static int advance_each(RequestList *list, bool only_dropped, PyObject *except) {
    for (Py_ssize_t left = list->length; left > 0 && list->head; left--) {
        Request *request = list->head;
        if (list->length > 1) enlist(request, list == &engine.driven);
        const bool dropped = Py_REFCNT((PyObject *)request) == 1;
        if ((PyObject *)request == except || (only_dropped && !dropped && !request->freed)) continue;
        Py_INCREF((PyObject *)request);
        const int result = request_advance(request);
        if (dropped && result == 0 && request->error) report_unawaited_error(request);
        Py_DECREF((PyObject *)request);
        if (result < 0) return -1;
    }
    return 0;
}

/* MPI advances held requests by itself. We let go of those nobody can wait for now and then, and whenever
 * the list has doubled: a program may do nothing but start and drop. */
int reap_dropped(void) {
    const Request *only = engine.held.length == 1 ? engine.held.head : NULL;
    if (!engine.held.length || (only && !only->freed && Py_REFCNT((PyObject *)only) > 1)) return 0;
    if (++engine.reap_calls < CALLS_PER_REAPED_ENTRY * (engine.held.length - 1) &&
        engine.held.length <= 2 * engine.survivors)
        return 0;
    engine.reap_calls = 0;
    engine.survivors = engine.held.length; /* for the calls that the polls make */
    const int result = advance_each(&engine.held, true, NULL);
    engine.survivors = engine.held.length;
    return result;
}

int progress(void) { return reap_dropped() < 0 ? -1 : advance_each(&engine.driven, false, NULL); }

static int poke_mpi(void) {
    const bool needless = engine.called_mpi || !engine.poke || engine.closed;
    engine.called_mpi = false;
    return needless ? 0 : discard(PyObject_CallNoArgs(engine.poke));
}

static int rest(bool nap) {
    Py_BEGIN_ALLOW_THREADS
    if (nap)
        nanosleep(&NAP, NULL);
    else
        sched_yield();
    Py_END_ALLOW_THREADS
    return PyErr_CheckSignals();
}

/* After a test that found nothing: the caller is probably polling. */
int give_way(void) {
    engine.ways_given++;
    if (engine.stalled && !engine.closed && now() > engine.next_check) {
        engine.next_check = now() + SECONDS_BETWEEN_CHECKS; /* so that a loop of tests, too, learns of a failed rank */
        if (discard(PyObject_CallFunction(engine.stalled, "Od", Py_None, 0.0)) < 0) return -1;
    }
    const double began = engine.is_metering ? now() : 0;
    const int result = poke_mpi() < 0 ? -1 : rest(false);
    if (began) meter.waiting += now() - began;
    return result;
}

typedef struct {
    double began, next_check, pass_began, shortest_pass;
    int spins, quick_passes;
    unsigned ways_given; /* a condition that gives way is slow, so spinning on it would put off the timeout */
} Patience;

/* MPI does not say whether a poll moved data, but such a poll is slow, and a nap would throttle it. */
static bool may_nap(Patience *patience, double time) {
    const double pass = time - patience->pass_began;
    if (patience->pass_began && (!patience->shortest_pass || pass < patience->shortest_pass))
        patience->shortest_pass = pass;
    const bool quick = pass < 2 * patience->shortest_pass + LONGEST_IDLE_POLL;
    patience->quick_passes = quick ? patience->quick_passes + 1 : 0;
    if (time - patience->began < SECONDS_BEFORE_NAPS || patience->quick_passes < QUICK_PASSES_PER_NAP) return false;
    patience->quick_passes = 0;
    return true;
}

static int idle(Patience *patience, PyObject *subject) {
    if (patience->spins < SPINS_BEFORE_YIELD && patience->ways_given == engine.ways_given) {
        patience->spins += 1 + (int)(engine.driven.length / 2);
#if defined(__x86_64__)
        if (!engine.called_mpi) __builtin_ia32_pause();
#endif
        return 0;
    }
    if (poke_mpi() < 0) return -1;
    const double time = now();
    if (!patience->began) {
        if (PyList_Append(engine.long_waits, subject) < 0) return -1;
        patience->began = patience->next_check = time;
    }
    if (time > patience->next_check + SECONDS_BETWEEN_CHECKS && engine.stalled) {
        patience->next_check = time;
        if (discard(PyObject_CallFunction(engine.stalled, "Od", subject, time - patience->began)) < 0) return -1;
    }
    if (rest(may_nap(patience, time)) < 0) return -1;
    patience->pass_began = now();
    return 0;
}

static void forget_long_wait(PyObject *subject) {
    Py_ssize_t k = PyList_Size(engine.long_waits) - 1;
    while (PyList_GetItem(engine.long_waits, k) != subject) k--;
    PyList_SetSlice(engine.long_waits, k, k + 1, NULL);
}

/* For the meter. All of the time between polls is waiting, but of a poll only as much as one takes that moves nothing.
 */
typedef struct {
    double poll_began, shortest_poll, all_polls;
    long polls;
} Stopwatch;

static int idle_on_meter(Stopwatch *watch, Patience *patience, PyObject *subject) {
    const double began = now(), poll = began - watch->poll_began;
    if (!watch->polls++ || poll < watch->shortest_poll) watch->shortest_poll = poll;
    watch->all_polls += poll;
    const int result = idle(patience, subject);
    watch->poll_began = now();
    meter.waiting += watch->poll_began - began;
    return result;
}

static void meter_polls(const Stopwatch *watch) {
    const double if_idle = (double)watch->polls * (2 * watch->shortest_poll + LONGEST_IDLE_POLL);
    meter.waiting += watch->all_polls < if_idle ? watch->all_polls : if_idle;
}

/* `is_over` polls its `argument` itself. `subject` is what a timeout names. */
int wait_until(int (*is_over)(PyObject *), PyObject *argument, PyObject *subject) {
    Patience patience = {.ways_given = engine.ways_given};
    Stopwatch watch = {.poll_began = engine.is_metering ? now() : 0};
    int over = reap_dropped();
    while (!over) {
        over = advance_each(&engine.driven, false, argument) < 0 ? -1 : is_over(argument);
        if (!over) over = engine.is_metering ? idle_on_meter(&watch, &patience, subject) : idle(&patience, subject);
    }
    if (watch.polls) meter_polls(&watch);
    if (patience.began) forget_long_wait(subject);
    return over;
}

static int call_condition(PyObject *condition) { return call_for_truth(condition, NULL); }

static PyObject *wait_until_function(PyObject *module, PyObject *args) {
    PyObject *condition, *subject;
    if (!PyArg_UnpackTuple(args, "wait_until", 2, 2, &condition, &subject)) return NULL;
    return none_or_error(wait_until(call_condition, condition, subject));
}

static PyObject *progress_function(PyObject *module, PyObject *unused) { return none_or_error(progress()); }
static PyObject *give_way_function(PyObject *module, PyObject *unused) { return none_or_error(give_way()); }

static PyObject *in_flight(PyObject *module, PyObject *unused) {
    PyObject *requests = PyList_New(0);
    for (int k = 0; k < 2; k++)
        for (Request *request = (k ? engine.held : engine.driven).head; requests && request; request = request->next)
            if (PyList_Append(requests, (PyObject *)request) < 0) Py_CLEAR(requests);
    return requests;
}

/* In one piece, since no other thread may run while we hold every object: a tuple that is still being
 * built must have no second owner. */
static PyObject *every_request(PyObject *module, PyObject *get_objects) {
    PyObject *requests = PyList_New(0), *objects = requests ? PyObject_CallNoArgs(get_objects) : NULL;
    if (!objects) Py_CLEAR(requests);
    for (Py_ssize_t k = 0; requests && k < PyList_Size(objects); k++) {
        PyObject *each = PyList_GetItem(objects, k);
        if ((is_ours(each) || PyObject_TypeCheck(each, (PyTypeObject *)engine.native_type)) &&
            PyList_Append(requests, each) < 0)
            Py_CLEAR(requests);
    }
    Py_XDECREF(objects);
    return requests;
}

static PyObject *list_long_waits(PyObject *module, PyObject *unused) { return PySequence_List(engine.long_waits); }

static PyObject *keep_forever(PyObject *module, PyObject *object) {
    Py_INCREF(object);
    Py_RETURN_NONE;
}

static PyObject *is_running(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(engine.poke && !engine.closed);
}

static PyMethodDef functions[] = {
    {"wait_until", wait_until_function, METH_VARARGS, NULL},
    {"progress", progress_function, METH_NOARGS, NULL},
    {"give_way", give_way_function, METH_NOARGS, NULL},
    {"in_flight", in_flight, METH_NOARGS, NULL},
    {"every_request", every_request, METH_O, NULL},
    {"long_waits", list_long_waits, METH_NOARGS, NULL},
    {"keep_forever", keep_forever, METH_O, NULL},
    {"is_running", is_running, METH_NOARGS, NULL},
    {NULL},
};

int init_progress(PyObject *module) { return PyModule_AddFunctions(module, functions); }
