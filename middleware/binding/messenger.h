/* The Python type `Messenger`: a framework's sendrecv, through buffers of its own, which outlast an interrupt.
 *
 * A call's number has two digits: the count of messages to its `dest`, and that from its `source`. A derivative that
 * goes to a partner which has greeted this rank ends with a signature of its digit. All else is plain, for any receive.
 */
#pragma once
#include "binding.h"

/* What a rank knows of another, on one tag. All messengers of the two share it. */
typedef struct {
    uint32_t sent, received; /* by calls that are no derivatives */
    uint32_t has_greeted, has_signed;
} Partner;

typedef struct {
    PyObject_HEAD
    PyObject *parts;             /* the tuple that keeps the next seven */
    PyObject *comm, *held;       /* `held` is a dict, with an entry while any call is interrupted */
    Request *sends[2], *receive; /* persistent, plain and signed; or None */
    PyObject *probe, *measure;   /* whether a message has come, and its bytes */
    char *outgoing, *incoming;
    Partner *to, *from;
    Py_ssize_t sent_bytes, received_bytes;
    int is_derivative, is_reverse;

    /* How far the call has come, so that one which was interrupted goes on from there. */
    Py_ssize_t arrived_bytes;
    Request *sending;
    bool has_begun, is_receiving, is_busy;
    uint32_t number;
} Messenger;

extern PyTypeObject *MessengerType;

/* Takes the `number` of a derivative's call, and gives that of any other. */
int messenger_run(Messenger *, const char *data, char *result, uint32_t *number);

static inline bool messenger_is_ready(const Messenger *self) {
    return !PyDict_Size(self->held) && PyObject_IsTrue(self->comm) == 1;
}

int init_messenger(PyObject *module);
