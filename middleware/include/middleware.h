/* Starts and waits for a persistent request of middleware's, from a C or C++ kernel that Python has called.
 *
 *     with mw.c_handle(request) as handle:
 *         kernel(ctypes.c_void_p(handle), ...)
 *
 * There is nothing to link. The calls work with and without the GIL, and only until that block ends. */
#ifndef MIDDLEWARE_H
#define MIDDLEWARE_H

#ifdef __cplusplus
extern "C" {
#endif

/* Later releases only add fields at the end. */
typedef struct mw_request {
    int (*start)(struct mw_request *);
    int (*wait)(struct mw_request *);
} mw_request;

/* Both give 0, or -1 after an error, a timeout or Ctrl-C. The kernel should then return: every later call gives -1 at
 * once, and Python raises the error at the end of the block. */
static inline int mw_start(mw_request *request) { return request->start(request); }
static inline int mw_wait(mw_request *request) { return request->wait(request); }

#ifdef __cplusplus
}
#endif

#endif
