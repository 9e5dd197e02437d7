// Runs a kernel's threads one by one, and watches every access that they make.
//
// The kernel is compiled with -fsanitize=thread but linked without that runtime: the compiler's calls
// before each load and store come here.
#include <stdint.h>
#include <stddef.h>
#include <sys/mman.h>

#include "shim.h"

extern "C" void run_boxes(const long long *table, long long count);

struct Byte {
    uint32_t writer, reader;  // threads are numbered through all launches
    bool allocated;
};

static char *arena, *stack;
static size_t arena_bytes;
static Byte *bytes;
static uint32_t thread, first_thread;
static Index place, block, size;
static const char *fault;
static unsigned short (*half_adder)(unsigned short, unsigned short);
static unsigned short (*half_scaler)(unsigned short, long long);

Index thread_index() { return place; }
Index block_index() { return block; }
Index block_size() { return size; }
unsigned short add_halves(unsigned short a, unsigned short b) { return half_adder(a, b); }
unsigned short scale_half(unsigned short a, long long weight) { return half_scaler(a, weight); }

static bool is_another(uint32_t who) { return who >= first_thread && who != thread; }

static void watch(void *pointer, size_t count, size_t alignment, bool writes) {
    char *address = (char *)pointer;
    if (address < stack && address >= (char *)__builtin_frame_address(0)) return;
    if ((uintptr_t)address % alignment) fault = "a misaligned access";
    if (address < arena || address + count > arena + arena_bytes) {
        fault = "an access to host memory that is not pinned";
        return;
    }
    for (Byte *byte = bytes + (address - arena); count--; byte++) {
        if (!byte->allocated) fault = "an access to memory that is not allocated";
        if (is_another(byte->writer) || (writes && is_another(byte->reader))) fault = "a race between threads";
        if (writes)
            byte->writer = thread;
        else
            byte->reader = is_another(byte->reader) ? first_thread : thread;
    }
}

static void *reserve(size_t count) {
    return mmap(0, count, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

extern "C" {
#define WATCH(n)                                                     \
    void __tsan_read##n(void *address) { watch(address, n, n, false); } \
    void __tsan_write##n(void *address) { watch(address, n, n, true); }
WATCH(1) WATCH(2) WATCH(4) WATCH(8) WATCH(16)
void __tsan_read_range(void *address, size_t count) { watch(address, count, 1, false); }
void __tsan_write_range(void *address, size_t count) { watch(address, count, 1, true); }
void __tsan_init() {}
void __tsan_func_entry(void *) {}
void __tsan_func_exit() {}

char *open_arena(size_t count, decltype(half_adder) adder, decltype(half_scaler) scaler) {
    half_adder = adder, half_scaler = scaler;
    arena_bytes = count;
    bytes = (Byte *)reserve(count * sizeof(Byte));
    return arena = (char *)reserve(count);
}

void set_reachable(char *address, size_t count, bool reachable) {
    mprotect(address, count, reachable ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void set_allocated(char *address, size_t count, bool allocated) {
    while (count--) bytes[address - arena + count].allocated = allocated;
}

// Returns what went wrong, if anything.
const char *launch(unsigned blocks, unsigned threads, const long long *table, long long count) {
    stack = (char *)__builtin_frame_address(0);
    fault = 0;
    first_thread = ++thread;  // this number stands for "several threads"
    size.x = threads;
    for (block.x = blocks; block.x-- && !fault;)
        for (place.x = threads; place.x-- && !fault;) {
            thread++;
            run_boxes(table, count);
        }
    return fault;
}
}
