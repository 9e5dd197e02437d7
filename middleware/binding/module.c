#include "binding.h"

int init_work(PyObject *), init_shared_memory(PyObject *), init_exchange(PyObject *), init_replay(PyObject *);
int init_tally(PyObject *), init_shortcuts(PyObject *), init_sections(PyObject *), init_sums(PyObject *),
    init_handle(PyObject *);
int init_psend(PyObject *), init_precv(PyObject *), init_runner(PyObject *), init_xla(PyObject *);
int init_packets(PyObject *), init_migration(PyObject *), init_indices(PyObject *), init_meter(PyObject *);

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "middleware.binding._core", .m_size = -1};

PyMODINIT_FUNC PyInit__core(void) {
    int (*const parts[])(PyObject *) = {
        init_request, init_engine,    init_progress,      init_native,    init_lists,   init_any,
        init_signal,  init_work,      init_shared_memory, init_exchange,  init_replay,  init_sections,
        init_tally,   init_shortcuts, init_sums,          init_handle,    init_psend,   init_precv,
        init_runner,  init_xla,       init_packets,       init_migration, init_indices, init_meter,
    };
    PyObject *module = PyModule_Create(&definition);
    for (size_t k = 0; module && k < sizeof parts / sizeof *parts; k++)
        if (parts[k](module) < 0) Py_CLEAR(module);
    return module;
}
