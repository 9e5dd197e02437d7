#include "mailbox.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

/* A region starts with one blank note per receiver, which is how the lists begin. */
enum { LINE = 64, SPARE_NOTES = 256, LARGE_SLOT = 1 << 16, SIZE_CLASSES = 8 * 64, MOST_UNREAD_SCANNED = 64 };
_Static_assert(sizeof(Note) == LINE, "a note is one cache line");

/* The sender's record of a piece of its region: a note or a slot. */
struct Parcel {
    int64_t offset;
    size_t size;
    Parcel *slot; /* of a note that is on its way */
    uint64_t serial;
    Parcel *next;
};

typedef struct {
    Parcel *ready, *given_back; /* the second have no pages behind them */
    Py_ssize_t users;
} SizeClass;

typedef struct {
    Parcel *blank; /* the note that this neighbour is watching */
    Note *watched, *unexpected, **unexpected_end;
    Expectation *expected, **expected_end;
} Neighbour;

struct Mailbox {
    PyObject_HEAD
    char *base;
    int file, size;
    bool revoked;
    int64_t region, top, end, room;
    uint64_t serial;
    Neighbour *neighbours;
    Parcel *spare_notes, *unread, **unread_end;
    SizeClass classes[SIZE_CLASSES];
};

PyTypeObject *MailboxType;

int mailbox_size(const Mailbox *self) { return self->size; }
bool mailbox_is_revoked(const Mailbox *self) { return self->revoked; }
char *mailbox_address(const Mailbox *self, int64_t offset) { return self->base + offset; }
static Note *note_at(const Mailbox *self, int64_t offset) { return (Note *)(self->base + offset); }

static void push(Parcel **list, Parcel *parcel) {
    parcel->next = *list;
    *list = parcel;
}

static Parcel *pop(Parcel **list) {
    Parcel *parcel = *list;
    if (parcel) *list = parcel->next;
    return parcel;
}

/* Rounds `*size` up by at most an eighth. */
static SizeClass *class_of(Mailbox *self, size_t *size) {
    const size_t lines = *size ? (*size - 1) / LINE : 0;
    const int shift = lines < 16 ? 0 : 60 - __builtin_clzll(lines);
    *size = (((lines >> shift) + 1) << shift) * LINE;
    return &self->classes[8 * shift + (int)(lines >> shift)];
}

/* Pages are reserved before use: touching one that /dev/shm cannot supply would be a SIGBUS. */
static bool reserve(Mailbox *self, int64_t offset, size_t size) {
    int error = ENOSPC;
#ifdef __linux__
    if ((int64_t)size <= self->room)
        while ((error = posix_fallocate(self->file, offset, (off_t)size)) == EINTR) {}
#endif
    if (!error) self->room -= (int64_t)size;
    errno = error;
    return !error;
}

static void give_back(Mailbox *self, SizeClass *class) {
#ifdef __linux__
    while (class->ready && class->ready->size >= LARGE_SLOT) {
        Parcel *slot = pop(&class->ready);
        if (fallocate(self->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, slot->offset, (off_t)slot->size) == 0)
            self->room += (int64_t)slot->size;
        push(&class->given_back, slot);
    }
#endif
}

static Parcel *new_parcel(int64_t offset, size_t size) {
    Parcel *parcel = PyMem_Malloc(sizeof *parcel);
    if (parcel) *parcel = (Parcel){offset, size};
    return parcel;
}

static Parcel *grow(Mailbox *self, size_t size) {
    const int64_t alignment = size >= LARGE_SLOT ? 4096 : LINE;
    const int64_t offset = (self->top + alignment - 1) / alignment * alignment;
    if (offset + (int64_t)size > self->end || !reserve(self, offset, size)) return NULL;
    self->top = offset + (int64_t)size;
    return new_parcel(offset, size);
}

static Parcel *new_slot(Mailbox *self, SizeClass *class, size_t size) {
    if (!class->given_back) return grow(self, size);
    return reserve(self, class->given_back->offset, size) ? pop(&class->given_back) : NULL;
}

static void append_unread(Mailbox *self, Parcel *note) {
    note->next = NULL;
    *self->unread_end = note;
    self->unread_end = &note->next;
}

void mailbox_reclaim(Mailbox *self) {
    const Parcel *first_kept = NULL;
    for (int kept = 0; self->unread && self->unread != first_kept && kept < MOST_UNREAD_SCANNED;) {
        Parcel *note = pop(&self->unread);
        if (!self->unread) self->unread_end = &self->unread;
        if (!is_acknowledged((Receipt){note_at(self, note->offset), note->serial})) {
            if (!kept++) first_kept = note;
            append_unread(self, note);
            continue;
        }
        atomic_store_explicit(&note_at(self, note->offset)->posted, 0, memory_order_relaxed);
        push(&self->spare_notes, note);
        if (!note->slot) continue;
        SizeClass *class = class_of(self, &note->slot->size);
        push(&class->ready, note->slot);
        if (!class->users) give_back(self, class);
    }
}

void mailbox_count_user(Mailbox *self, size_t bytes, int change) {
    SizeClass *class = class_of(self, &bytes);
    if ((class->users += change) > 0) return;
    mailbox_reclaim(self);
    give_back(self, class);
}

Parcel *mailbox_take(Mailbox *self, size_t bytes, int64_t *offset) {
    SizeClass *class = class_of(self, &bytes);
    if (!class->ready || !self->spare_notes) mailbox_reclaim(self);
    Parcel *slot = class->ready ? pop(&class->ready) : new_slot(self, class, bytes);
    if (!slot) {
        for (int k = 0; k < SIZE_CLASSES; k++) give_back(self, &self->classes[k]);
        slot = new_slot(self, class, bytes);
    }
    if (!self->spare_notes) self->room += LINE; /* only the system limits the notes */
    Parcel *note = self->spare_notes ? pop(&self->spare_notes) : grow(self, LINE);
    if (!note) {
        if (slot) push(&class->ready, slot);
        PyErr_SetString(PyExc_MemoryError, "/dev/shm is full: enlarge it, or set MIDDLEWARE_SHARED_MEMORY=0");
        return NULL;
    }
    note->slot = slot;
    *offset = slot ? slot->offset : -1;
    return note;
}

/* The taken note becomes the neighbour's next blank one, and the one it has been watching is filled in. */
Receipt mailbox_post(Mailbox *self, int neighbour, Parcel *taken, const Note *contents) {
    Parcel *parcel = self->neighbours[neighbour].blank;
    Note *note = note_at(self, parcel->offset);
    self->neighbours[neighbour].blank = taken;
    parcel->slot = taken->slot;
    parcel->serial = ++self->serial;
    taken->slot = NULL;
    note->stream = contents->stream;
    note->signature = contents->signature;
    note->bytes = contents->bytes;
    note->slot = contents->slot;
    note->next = (uint64_t)taken->offset;
    atomic_store_explicit(&note->posted, parcel->serial, memory_order_release);
    append_unread(self, parcel);
    return (Receipt){note, parcel->serial};
}

void mailbox_expect(Mailbox *self, int neighbour, Expectation *expectation) {
    Neighbour *from = &self->neighbours[neighbour];
    Note **link = &from->unexpected;
    expectation->note = NULL;
    if (self->revoked) return;
    while (*link && (*link)->stream != expectation->stream) link = &(*link)->next_unexpected;
    expectation->note = *link;
    expectation->next = NULL;
    if (!*link) {
        *from->expected_end = expectation;
        from->expected_end = &expectation->next;
    } else if (!(*link = (*link)->next_unexpected))
        from->unexpected_end = link;
}

void mailbox_collect(Mailbox *self, int neighbour) {
    Neighbour *from = &self->neighbours[neighbour];
    while (from->expected && atomic_load_explicit(&from->watched->posted, memory_order_acquire)) {
        Note *note = from->watched;
        Expectation **link = &from->expected;
        from->watched = note_at(self, (int64_t)note->next);
        while (*link && (*link)->stream != note->stream) link = &(*link)->next;
        if (*link) {
            (*link)->note = note;
            if (!(*link = (*link)->next)) from->expected_end = link;
        } else {
            note->next_unexpected = NULL;
            *from->unexpected_end = note;
            from->unexpected_end = &note->next_unexpected;
        }
    }
}

static bool open_region(Mailbox *self, int file, int rank) {
    const int64_t start = rank * self->region;
    const size_t notes = (size_t)self->size + SPARE_NOTES, mapped = (size_t)(self->size * self->region);
    if ((self->file = fcntl(file, F_DUPFD_CLOEXEC, 0)) < 0 || !reserve(self, start, notes * LINE)) return false;
    char *base = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_SHARED, self->file, 0);
    if (base == MAP_FAILED) return false;
#ifdef MADV_DONTDUMP
    madvise(base, mapped, MADV_DONTDUMP); /* a core dump would fill in the whole sparse file */
#endif
    self->base = base;
    self->top = start + (int64_t)notes * LINE;
    self->end = start + self->region;
    if (!(self->neighbours = PyMem_Calloc((size_t)self->size, sizeof(Neighbour)))) return false;
    for (int k = 0; k < (int)notes; k++) {
        Parcel *note = new_parcel(start + k * LINE, LINE);
        if (!note) return false;
        if (k >= self->size) {
            push(&self->spare_notes, note);
            continue;
        }
        Neighbour *other = &self->neighbours[k];
        *other = (Neighbour){note, note_at(self, k * self->region + rank * LINE), NULL, &other->unexpected, NULL,
                             &other->expected};
    }
    return true;
}

static PyObject *mailbox_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int file, rank, size;
    long long region, room;
    if (!PyArg_ParseTuple(args, "iiiLL", &file, &rank, &size, &region, &room)) return NULL;
    if (rank < 0 || rank >= size || room > region || region % 4096)
        return PyErr_Format(PyExc_ValueError, "rank %d of %d cannot use %lld of %lld bytes", rank, size, room, region);
    Mailbox *self = (Mailbox *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->size = size;
    self->region = region;
    self->room = room;
    self->unread_end = &self->unread;
    if (open_region(self, file, rank)) return (PyObject *)self;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF((PyObject *)self);
    return NULL;
}

static void free_parcels(Parcel *list, bool with_slots) {
    for (Parcel *parcel; (parcel = pop(&list)); PyMem_Free(parcel))
        if (with_slots) PyMem_Free(parcel->slot);
}

static void mailbox_dealloc(Mailbox *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    for (int k = 0; k < SIZE_CLASSES; k++) {
        free_parcels(self->classes[k].ready, false);
        free_parcels(self->classes[k].given_back, false);
    }
    free_parcels(self->spare_notes, false);
    free_parcels(self->unread, true);
    for (int k = 0; self->neighbours && k < self->size; k++) PyMem_Free(self->neighbours[k].blank);
    PyMem_Free(self->neighbours);
    if (self->base) munmap(self->base, (size_t)(self->size * self->region));
    if (self->file >= 0) close(self->file);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *get_room(Mailbox *self, void *unused) { return PyLong_FromLongLong(self->room); }

static PyObject *revoke_method(Mailbox *self, PyObject *unused) {
    self->revoked = true;
    for (int k = 0; k < self->size; k++) self->neighbours[k].expected = NULL;
    Py_RETURN_NONE;
}

int init_mailbox(PyObject *module) {
    static PyMethodDef methods[] = {{"revoke", METHOD(revoke_method), METH_NOARGS, NULL}, {NULL}};
    static PyGetSetDef properties[] = {{"room", (getter)get_room}, {NULL}};
    PyType_Slot slots[] = {{Py_tp_new, mailbox_new}, {Py_tp_dealloc, mailbox_dealloc}, {Py_tp_getset, properties},
                           {Py_tp_methods, methods}, {0}};
    PyType_Spec spec = {"middleware.kernels._core.Mailbox", sizeof(Mailbox), 0, Py_TPFLAGS_DEFAULT, slots};
    return (MailboxType = add_type(module, &spec, NULL)) ? 0 : -1;
}
