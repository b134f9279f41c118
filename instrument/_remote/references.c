/* Follows thousands of references at a time, for a loop that has as many tasks. */
#include "reader.h"

#include <sys/syscall.h>

/* The kernel takes at most 1,024 pieces in one call. */
#define BATCH 512
#define LOWEST_ADDRESS 4096

/* The kernel stops at the first piece that it cannot read, so that one is skipped and the rest asked for again. */
static void
copy_words(Process *process, Address *words, const struct iovec *from, int count)
{
    for (int done = 0; done < count;) {
        struct iovec to = {words + done, (count - done) * sizeof *words};
        ssize_t got = syscall(SYS_process_vm_readv, process->pid, &to, 1L, from + done, (long)(count - done), 0L);
        done += got > 0 ? got / sizeof *words : 0;
        if (done < count) {
            words[done++] = 0;
        }
    }
}

PyObject *
Process_words(Process *process, PyObject *arguments)
{
    PyObject *addresses;
    unsigned long offset;
    if (!PyArg_ParseTuple(arguments, "O!k", &PyList_Type, &addresses, &offset)) {
        return NULL;
    }
    Py_ssize_t total = PyList_GET_SIZE(addresses);
    PyObject *found = PyList_New(total);
    for (Py_ssize_t start = 0; found && start < total; start += BATCH) {
        int count = (int)Py_MIN(BATCH, total - start), wanted = 0;
        Address given[BATCH], words[BATCH];
        struct iovec from[BATCH];
        for (int i = 0; i < count; i++) {
            given[i] = PyLong_AsUnsignedLongMask(PyList_GET_ITEM(addresses, start + i));
            /* Null is common, and each failure costs a system call. */
            if (given[i] >= LOWEST_ADDRESS) {
                from[wanted++] = (struct iovec){(void *)(given[i] + offset), sizeof(Address)};
            }
        }
        copy_words(process, words, from, wanted);
        for (int i = 0, next = 0; i < count && !PyErr_Occurred(); i++) {
            PyList_SET_ITEM(found, start + i, PyLong_FromUnsignedLong(given[i] >= LOWEST_ADDRESS ? words[next++] : 0));
        }
        if (PyErr_Occurred()) {
            Py_CLEAR(found);
        }
    }
    return found;
}

PyObject *
Process_linked(Process *process, PyObject *arguments)
{
    unsigned long head;
    Py_ssize_t most;
    if (!PyArg_ParseTuple(arguments, "kn", &head, &most)) {
        return NULL;
    }
    PyObject *nodes = PyList_New(0);
    Address node = head;
    while (nodes && PyList_GET_SIZE(nodes) < most && copy(process, &node, node, sizeof node) && node && node != head) {
        PyObject *number = PyLong_FromUnsignedLong(node);
        if (!number || PyList_Append(nodes, number) < 0) {
            Py_CLEAR(nodes);
        }
        Py_XDECREF(number);
    }
    return nodes;
}
