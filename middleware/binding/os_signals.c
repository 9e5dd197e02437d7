/* Lets a rank speak while its main thread is stuck in MPI: on a signal, or some time after Python has ended. */
#include "binding.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static int pipe_ends[2] = {-1, -1};
static pid_t owner;
static struct sigaction earlier;

static bool had_handler(void) {
    return (earlier.sa_flags & SA_SIGINFO) || (earlier.sa_handler != SIG_DFL && earlier.sa_handler != SIG_IGN);
}

static void handle(int number, siginfo_t *info, void *context) {
    const int saved = errno;
    if (getpid() == owner) (void)!write(pipe_ends[1], "", 1); /* a forked child shares the pipe */
    errno = saved;
    if (earlier.sa_flags & SA_SIGINFO)
        earlier.sa_sigaction(number, info, context);
    else if (had_handler())
        earlier.sa_handler(number);
}

static PyObject *catch_signal(PyObject *module, PyObject *args) {
    int number;
    if (!PyArg_ParseTuple(args, "i", &number)) return NULL;
    if (owner) return PyErr_Format(PyExc_RuntimeError, "a signal is caught already");
    if (pipe(pipe_ends) < 0 || sigaction(number, NULL, &earlier) < 0) return PyErr_SetFromErrno(PyExc_OSError);
    for (int k = 0; k < 2; k++) fcntl(pipe_ends[k], F_SETFD, FD_CLOEXEC);
    fcntl(pipe_ends[1], F_SETFL, O_NONBLOCK);
    owner = getpid();
    struct sigaction action = {.sa_sigaction = handle, .sa_mask = earlier.sa_mask};
    action.sa_flags = SA_SIGINFO | (had_handler() ? earlier.sa_flags : SA_RESTART);
    if (sigaction(number, &action, NULL) < 0) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *await_signal(PyObject *module, PyObject *unused) {
    char byte;
    ssize_t length;
    Py_BEGIN_ALLOW_THREADS
    do length = read(pipe_ends[0], &byte, 1);
    while (length < 0 && errno == EINTR);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(length == 1);
}

static unsigned seconds_to_sleep;

static void *sleep_and_print(void *text) {
    while (seconds_to_sleep) seconds_to_sleep = sleep(seconds_to_sleep);
    (void)!write(STDERR_FILENO, text, strlen(text));
    free(text);
    return NULL;
}

static PyObject *print_later(PyObject *module, PyObject *args) {
    const char *given;
    pthread_t thread;
    if (!PyArg_ParseTuple(args, "Is", &seconds_to_sleep, &given)) return NULL;
    char *text = strdup(given);
    if (text && pthread_create(&thread, NULL, sleep_and_print, text) == 0)
        pthread_detach(thread);
    else
        free(text);
    Py_RETURN_NONE;
}

int init_signal(PyObject *module) {
    static PyMethodDef functions[] = {{"catch_signal", catch_signal, METH_VARARGS, NULL},
                                      {"await_signal", await_signal, METH_NOARGS, NULL},
                                      {"print_later", print_later, METH_VARARGS, NULL},
                                      {NULL}};
    return PyModule_AddFunctions(module, functions);
}
