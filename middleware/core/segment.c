#define _GNU_SOURCE
#include "segment.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

/* UCX intercepts the C library's versions. Its memory grows with each shmat, and its locks may be held
 * at a fork. It must hear when a file is unmapped, though, since a coarray can be an MPI buffer. */
#if defined(__linux__) && defined(SYS_shmat) && defined(SYS_shmdt) && defined(SYS_mmap)
#define shmat(...) ((void *)syscall(SYS_shmat, __VA_ARGS__))
#define shmdt(address) syscall(SYS_shmdt, address)
#define mmap_unseen(...) ((void *)syscall(SYS_mmap, __VA_ARGS__))
#else
#define mmap_unseen mmap
#endif

static const uint64_t USUAL_ADDRESS_SPACE = 1ull << 47;

static struct {
    Segment *first;
    pthread_mutex_t list_lock;
    _Atomic size_t mapped, reserved, most_reserved;
} process = {.list_lock = PTHREAD_MUTEX_INITIALIZER, .most_reserved = SIZE_MAX};

static void lock_list(void) { pthread_mutex_lock(&process.list_lock); }
static void unlock_list(void) { pthread_mutex_unlock(&process.list_lock); }

/* The child of a fork keeps each segment's addresses and contents, but shares it no longer. */
static void make_private(void) {
    for (Segment *each = process.first; each; each = each->next) {
        const long flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE | (each->file < 0 ? MAP_ANONYMOUS : 0);
        (void)mmap_unseen(each->base, each->size, (long)(PROT_READ | PROT_WRITE), flags, (long)each->file, 0L);
        if (each->file >= 0) close(each->file);
        each->file = each->number = -1;
    }
    unlock_list();
}

int segments_guard_forks(void) { return pthread_atfork(lock_list, unlock_list, make_private); }

size_t segments_addresses_left(void) {
    struct rlimit limit;
    const bool limited = getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur < USUAL_ADDRESS_SPACE;
    const size_t budget = (limited ? limit.rlim_cur : USUAL_ADDRESS_SPACE) / 4, mapped = process.mapped;
    return budget > mapped ? budget - mapped : 0;
}

size_t segments_reserved(void) { return process.reserved; }
void segments_limit_reserved(size_t bytes) { process.most_reserved = bytes; }

static int enrol(Segment *self, void *base, size_t size, int file, int number) {
    lock_list();
    *self = (Segment){.base = base, .size = size, .file = file, .number = number, .next = process.first};
    if (self->next) self->next->previous = self;
    process.first = self;
    unlock_list();
    process.mapped += size;
    return 0;
}

int segment_map_file(Segment *self, int file, size_t size) {
    if (size > segments_addresses_left()) return ENOMEM;
    const int own = fcntl(file, F_DUPFD_CLOEXEC, 0);
    if (own < 0) return errno;
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, own, 0);
    if (base == MAP_FAILED) {
        const int error = errno;
        close(own);
        return error;
    }
#ifdef MADV_DONTDUMP
    madvise(base, size, MADV_DONTDUMP); /* a core dump would fill in the whole sparse file */
#endif
    return enrol(self, base, size, own, -1);
}

int segment_attach(Segment *self, int number, size_t size) {
    struct shmid_ds found;
    if (size > segments_addresses_left()) return ENOMEM;
    if (shmctl(number, IPC_STAT, &found) < 0) return errno;
    if (found.shm_segsz != size) return EINVAL;
    void *base = shmat((long)number, NULL, 0L);
    return base == (void *)-1 ? errno : enrol(self, base, size, -1, number);
}

int segment_create(Segment *self, size_t size) {
    const int number = shmget(IPC_PRIVATE, size, 0600);
    if (number < 0) return errno;
    const int error = segment_attach(self, number, size);
    shmctl(number, IPC_RMID, NULL); /* it vanishes with its last user, and Linux still lets others attach */
    return error;
}

void segment_close(Segment *self) {
    if (!self->base) return;
    lock_list();
    *(self->previous ? &self->previous->next : &process.first) = self->next;
    if (self->next) self->next->previous = self->previous;
    unlock_list();
    process.mapped -= self->size;
    process.reserved -= self->reserved;
    if (self->number >= 0)
        shmdt(self->base);
    else
        munmap(self->base, self->size);
    if (self->file >= 0) close(self->file);
    self->base = NULL;
}

int segment_reserve(Segment *self, int64_t offset, size_t size) {
    int error = ENOSPC;
    /* Counted first, so that two threads cannot both take the last of the budget. */
    if ((process.reserved += size) <= process.most_reserved) {
#ifdef __linux__
        while ((error = posix_fallocate(self->file, offset, (off_t)size)) == EINTR) {}
#endif
    }
    if (error)
        process.reserved -= size;
    else
        self->reserved += size;
    return error;
}

int segment_give_back(Segment *self, int64_t offset, size_t size) {
#ifdef __linux__
    if (fallocate(self->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, (off_t)size) < 0) return errno;
    self->reserved -= size;
    process.reserved -= size;
    return 0;
#else
    return ENOTSUP;
#endif
}
