/* System V segments need no name, descriptor or room in /dev/shm, and vanish with their last user. */
#include "lane.h"
#include "program.h"

/* Small chunks let the two copies overlap. Segments are few (4,096 a host by default), so take a share. */
enum { CHUNK_BYTES = 16384, MOST_LANES = 64, MOST_BYTES = 128 << 20, ALIGNMENT = 128 };
enum { FEWEST_BYTES_STREAMED = 8192, LARGEST_CACHED_LANE = 65536 };

PyTypeObject *LaneType;
static size_t live_lanes, live_bytes;

static size_t aligned(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static _Atomic uint64_t *log_of(Lane *lane, uint64_t round) {
    return (_Atomic uint64_t *)((char *)(lane->header + 1) + round % 2 * lane->log_bytes);
}

static char *slot_of(Lane *lane, uint64_t slot) {
    return (char *)(lane->header + 1) + 2 * lane->log_bytes + slot * lane->slot_bytes;
}

void lane_begin_writing(Lane *lane, uint64_t round) {
    lane->slot = atomic_load(&lane->header->rounds_read) + 1 == round ? 0 : !lane->slot;
    lane->logged = 0;
}

/* Large rounds bypass the cache: between distant cores, memory is quicker than taking over dirty lines. */
static void copy_in(Lane *lane, char *to, const char *from, size_t bytes) {
    if (bytes >= FEWEST_BYTES_STREAMED && lane->size > LARGEST_CACHED_LANE)
        stream_bytes(to, from, (Py_ssize_t)bytes);
    else
        memcpy(to, from, bytes);
}

/* An entry is the slot, the end and the beginning, in 1, 31 and 32 bits. */
void lane_write(Lane *lane, uint64_t round, const char *data, size_t begin, size_t end) {
    _Atomic uint64_t *log = log_of(lane, round);
    for (size_t stop; begin < end; begin = stop) {
        stop = end - begin > CHUNK_BYTES ? begin + CHUNK_BYTES : end;
        copy_in(lane, slot_of(lane, lane->slot) + begin, data + begin, stop - begin);
        const uint64_t entry = lane->slot << 63 | (uint64_t)stop << 32 | begin;
        atomic_store_explicit(log + lane->logged++, entry, memory_order_release);
    }
}

/* Copies out the next logged ranges, as far as they are adjacent. */
bool lane_read(Lane *lane, uint64_t round, char *data, size_t *begin, size_t *end) {
    _Atomic uint64_t *log = log_of(lane, round);
    const size_t first = lane->logged;
    for (; lane->logged < lane->log_length; lane->logged++) {
        const uint64_t entry = atomic_load_explicit(log + lane->logged, memory_order_acquire);
        const size_t from = (uint32_t)entry, to = entry >> 32 & INT32_MAX;
        if (from >= to || to > lane->size || (lane->logged > first && from != *end)) break;
        if (lane->logged == first) *begin = from;
        *end = to;
        lane->slot = entry >> 63;
    }
    if (lane->logged == first) return false;
    memcpy(data + *begin, slot_of(lane, lane->slot) + *begin, *end - *begin);
    for (size_t k = first; k < lane->logged; k++) atomic_store_explicit(log + k, 0, memory_order_relaxed);
    return true;
}

int lane_adopt(Lane **field, PyObject *lane, Py_ssize_t size) {
    if (*field || !Py_IS_TYPE(lane, LaneType) || ((Lane *)lane)->size != (size_t)size) {
        PyErr_SetString(PyExc_ValueError, "a request takes one lane, of its own size");
        return -1;
    }
    *field = (Lane *)Py_NewRef(lane);
    return 0;
}

static size_t segment_bytes(Lane *lane) { return sizeof(LaneHeader) + 2 * (lane->log_bytes + lane->slot_bytes); }

/* In another container, or once the sender has let go, the number may name some other segment. */
static bool open_segment(Lane *lane, int number, uint64_t secret) {
    const size_t bytes = segment_bytes(lane);
    if (number < 0 ? segment_create(&lane->segment, bytes) : segment_attach(&lane->segment, number, bytes)) return false;
    lane->header = (LaneHeader *)lane->segment.base;
    live_lanes++;
    live_bytes += lane->size;
    if (number < 0) lane->header->secret = secret;
    return lane->header->secret == secret;
}

static PyObject *open_lane(PyObject *module, PyObject *args) {
    Py_ssize_t size, partitions;
    unsigned long long secret;
    int segment = -1;
    if (!PyArg_ParseTuple(args, "nnK|i", &size, &partitions, &secret, &segment)) return NULL;
    if (size > INT32_MAX || partitions < 1 || partitions > size) Py_RETURN_NONE;
    if (segment < 0 && (live_lanes >= MOST_LANES || live_bytes + (size_t)size > MOST_BYTES)) Py_RETURN_NONE;
    Lane *lane = (Lane *)PyType_GenericAlloc(LaneType, 0);
    if (!lane) return NULL;
    lane->size = (size_t)size;
    lane->log_length = (size_t)(partitions + size / CHUNK_BYTES);
    lane->log_bytes = aligned(lane->log_length * sizeof(uint64_t));
    lane->slot_bytes = aligned(lane->size);
    if (open_segment(lane, segment, secret)) return (PyObject *)lane;
    Py_DECREF((PyObject *)lane);
    Py_RETURN_NONE;
}

static void lane_dealloc(Lane *lane) {
    if (lane->header) {
        segment_close(&lane->segment);
        live_lanes--;
        live_bytes -= lane->size;
    }
    PyObject_Free(lane);
    Py_DECREF((PyObject *)LaneType);
}

static PyObject *get_segment(Lane *lane, void *unused) { return PyLong_FromLong(lane->segment.number); }

int init_lane(PyObject *module) {
    static PyMethodDef functions[] = {{"open_lane", open_lane, METH_VARARGS, NULL}, {NULL}};
    static PyGetSetDef properties[] = {{"segment", (getter)get_segment}, {NULL}};
    PyType_Slot slots[] = {{Py_tp_dealloc, lane_dealloc}, {Py_tp_getset, properties}, {0}};
    PyType_Spec spec = {"middleware.kernels._core.Lane", sizeof(Lane), 0, Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return (LaneType = add_type(module, &spec, NULL)) ? PyModule_AddFunctions(module, functions) : -1;
}
