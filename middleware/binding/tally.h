/* The Python types `Tally`, a persistent request whose rounds core/tally.c runs, and `Turns`, which keeps idle ones. */
#pragma once
#include "offers.h"

enum { MOST_IDLE = 4 };

/* What context/interrupts.py shares with the compiled calls. _core.pyi says what each field is. */
typedef struct {
    PyObject_HEAD
    PyObject *pending, *handed, *interrupt, *idle[MOST_IDLE];
    int idle_count;
    long begun;
    bool is_out_of_step;
} Turns;

typedef struct {
    Request base;
    Tally core;
    Part part;
    PyObject *mailbox;
    uintptr_t comm; /* MPI's handle */
    int tag, rank;
    Py_ssize_t most_broadcast_bytes;
    bool is_one_hop, has_failed;
    PyObject *room;    /* a bytearray for a large result */
    PyObject *fetched; /* a list of the spilled messages of this round, or NULL */
    PyObject *doom;    /* the error that the next poll raises, or NULL */

    /* Of a round that C has started for the user. */
    PyObject *operation;
    long turn;
    Turns *turns; /* only for an async one, which writes its array and goes back there at its wait */
} TallyObject;

extern PyTypeObject *TurnsType;

/* An idle tally for the next call on `turns`; or NULL, with no exception, if Python must make that call. */
TallyObject *take_tally(Turns *);
void put_back(Turns *, TallyObject *);

/* Whether a tally can carry that call, which is then its next. `op` and `root` are as in a Part. */
bool prepare_tally(TallyObject *, uint64_t signature, PyObject *value, int op, int root, bool is_async);

/* Writes an ARRAY's result into it. */
void write_result(TallyObject *);

/* Has a large result written straight into the array, while its lines are in the cache. Call it before the start. */
void work_in_place(TallyObject *);

/* The array gets its old values back, and from here on the round neither reads nor keeps it. */
int let_go_of_value(TallyObject *);
