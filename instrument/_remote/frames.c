/* The reader as Python sees it. frames.pyi describes each method, and reader.h the parts behind them. */
#include "codes.h"
#include "sampling.h"

#include <sys/prctl.h>

#define MOST_COPIED (1 << 24)

/* Any int is taken, since an address is often computed from bytes that may be anything. */
static int
to_address(PyObject *number, Address *address)
{
    *address = PyLong_AsUnsignedLongMask(number);
    return !PyErr_Occurred();
}

static int
take_field(PyObject *values, const char *name, size_t limit, size_t *field)
{
    PyObject *value = PyDict_GetItemString(values, name);
    *field = value ? PyLong_AsSize_t(value) : 0;
    if (*field > limit) {
        PyErr_Clear();
        PyErr_Format(PyExc_ValueError, "%s is %R", name, value);
        return 0;
    }
    return 1;
}

static int
take_layout(PyObject *values, Layout *layout)
{
#define TAKE(name, limit) \
    if (!take_field(values, #name, limit, &layout->name)) { \
        return 0; \
    }
    LAYOUT_FIELDS(TAKE)
#undef TAKE
    size_t of_a_thread[] = {layout->thread_next,   layout->thread_interpreter, layout->thread_ident,
                            layout->thread_frame,  layout->thread_cframe,      layout->thread_chunk,
                            layout->thread_chunk_top, layout->thread_chunk_limit};
    layout->thread_size = 0;
    for (size_t i = 0; i < sizeof of_a_thread / sizeof *of_a_thread; i++) {
        layout->thread_size = Py_MAX(layout->thread_size, of_a_thread[i] + sizeof(Address));
    }
    return 1;
}

static PyObject *
Process_set_layout(Process *process, PyObject *arguments)
{
    PyObject *values;
    Layout layout;
    unsigned long runtime, type_type, code_type, text_type, bytes_type;
    if (!PyArg_ParseTuple(arguments, "O!kkkkk", &PyDict_Type, &values, &runtime, &type_type, &code_type, &text_type,
                          &bytes_type)
        || !take_layout(values, &layout)) {
        return NULL;
    }
    forget_codes(process);
    forget_threads(process);
    process->layout = layout;
    process->runtime = runtime;
    process->type_type = type_type;
    process->code_type = code_type;
    process->text_type = text_type;
    process->bytes_type = bytes_type;
    Py_RETURN_NONE;
}

static PyObject *
Process_copy(Process *process, PyObject *arguments)
{
    unsigned long address, size;
    if (!PyArg_ParseTuple(arguments, "kk", &address, &size)) {
        return NULL;
    }
    if (size > MOST_COPIED) {
        Py_RETURN_NONE;
    }
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, size);
    if (!bytes || copy(process, PyBytes_AS_STRING(bytes), address, size)) {
        return bytes;
    }
    int is_refused = errno == EPERM;
    Py_DECREF(bytes);
    errno = EPERM;
    return is_refused ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *
Process_text(Process *process, PyObject *number)
{
    Address address;
    PyObject *text = to_address(number, &address) ? copy_text(process, address) : NULL;
    return text || PyErr_Occurred() ? text : Py_NewRef(Py_None);
}

static PyObject *
Process_frame(Process *process, PyObject *number)
{
    Address address;
    return to_address(number, &address) ? lone_frame(process, address) : NULL;
}

static PyObject *
Process_stack(Process *process, PyObject *arguments)
{
    unsigned long thread;
    int running;
    return PyArg_ParseTuple(arguments, "kp", &thread, &running) ? stack_of(process, thread, running) : NULL;
}

/* Takes over `item`, which may be NULL. Clears the list if it cannot be added. */
static void
append(PyObject **list, PyObject *item)
{
    if (!item || PyList_Append(*list, item) < 0) {
        Py_CLEAR(*list);
    }
    Py_XDECREF(item);
}

static PyObject *
Process_threads(Process *process, PyObject *Py_UNUSED(none))
{
    int listed = list_threads(process);
    if (listed <= 0) {
        return listed < 0 ? NULL : Py_NewRef(Py_None);
    }
    PyObject *threads = PyList_New(0);
    for (int i = 0; threads && i < process->state_count; i++) {
        const ThreadState *state = &process->states[i];
        if (!state->is_guest) {
            append(&threads, Py_BuildValue("kk", (unsigned long)state->address, (unsigned long)state->ident));
        }
    }
    return threads;
}

static PyObject *
Process_interpreters(Process *process, PyObject *Py_UNUSED(none))
{
    PyObject *addresses = PyList_New(0);
    for (int i = 0; addresses && i < process->interpreter_count; i++) {
        append(&addresses, PyLong_FromUnsignedLong(process->interpreters[i].address));
    }
    return addresses;
}

static PyObject *
Process_has_new_threads(Process *process, PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(has_new_threads(process));
}

static int
Process_init(Process *process, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    return PyArg_ParseTuple(arguments, "i", &process->pid) ? 0 : -1;
}

static void
Process_dealloc(Process *process)
{
    forget_codes(process);
    forget_threads(process);
    Py_TYPE(process)->tp_free(process);
}

static PyObject *
allow_reader(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int pid;
    if (!PyArg_ParseTuple(arguments, "i", &pid)) {
        return NULL;
    }
    /* To the kernel, -1 means any process. */
    return PyBool_FromLong(pid > 0 && prctl(PR_SET_PTRACER, (unsigned long)pid, 0, 0, 0) == 0);
}

PyTypeObject ProcessType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "instrument._remote.frames.Process",
    .tp_basicsize = sizeof(Process),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)Process_init,
    .tp_dealloc = (destructor)Process_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"set_layout", (PyCFunction)Process_set_layout, METH_VARARGS},
        {"copy", (PyCFunction)Process_copy, METH_VARARGS},
        {"words", (PyCFunction)Process_words, METH_VARARGS},
        {"linked", (PyCFunction)Process_linked, METH_VARARGS},
        {"text", (PyCFunction)Process_text, METH_O},
        {"frame", (PyCFunction)Process_frame, METH_O},
        {"stack", (PyCFunction)Process_stack, METH_VARARGS},
        {"threads", (PyCFunction)Process_threads, METH_NOARGS},
        {"interpreters", (PyCFunction)Process_interpreters, METH_NOARGS},
        {"has_new_threads", (PyCFunction)Process_has_new_threads, METH_NOARGS},
        {NULL},
    },
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "instrument._remote.frames",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"allow_reader", allow_reader, METH_VARARGS}, {NULL}},
};

PyMODINIT_FUNC
PyInit_frames(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &ProcessType) < 0 || add_sampling(module) < 0)) {
        Py_CLEAR(module);
    }
#ifdef Py_GIL_DISABLED
    if (module) {
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
    }
#endif
    return module;
}
