/* The Python objects that own a segment, a mailbox and a lane. */
#pragma once
#include "../core/lane.h"
#include "../core/mailbox.h"
#include "binding.h"

typedef struct {
    PyObject_HEAD
    Mailbox *mailbox;
    PyObject *segment;
} MailboxObject;

typedef struct {
    PyObject_HEAD
    Lane lane;
} LaneObject;

extern PyTypeObject *MailboxType;

enum { IDLE_POLLS_PER_PEER_CHECK = 256 };

/* Keeps a reference to `lane` in a partitioned request's `field`. */
int adopt_lane(LaneObject **field, PyObject *lane, Py_ssize_t size);
