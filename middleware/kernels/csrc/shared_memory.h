/* The Python objects that own a segment and a mailbox. */
#pragma once
#include "../../core/mailbox.h"
#include "core.h"

typedef struct {
    PyObject_HEAD
    Mailbox *mailbox;
    PyObject *segment;
} MailboxObject;

extern PyTypeObject *MailboxType;
