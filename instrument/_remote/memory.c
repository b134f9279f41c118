/* Copies bytes, and the two kinds of object that hold names and lines, out of the other process. */
#include "reader.h"

#include <sys/syscall.h>

#define MOST_CHARACTERS 1024
#define MOST_BYTES (1 << 20)

int
copy_pieces(Process *process, const struct iovec *to, const struct iovec *from, int count)
{
    ssize_t wanted = 0;
    for (int i = 0; i < count; i++) {
        wanted += to[i].iov_len;
    }
    errno = 0;
    return syscall(SYS_process_vm_readv, process->pid, to, (long)count, from, (long)count, 0L) == wanted;
}

int
copy(Process *process, void *to, Address from, size_t size)
{
    return copy_pieces(process, &(struct iovec){to, size}, &(struct iovec){(void *)from, size}, 1);
}

PyObject *
copy_text(Process *process, Address address)
{
    static Py_UCS4 data[MOST_CHARACTERS];
    const Layout *layout = &process->layout;
    Structure head = {0};
    if (!copy(process, head, address, layout->text_ascii_data)) {
        return NULL;
    }
    Py_ssize_t length = (Py_ssize_t)word_at(head, layout->text_length);
    unsigned state = (unsigned)int_at(head, layout->text_state);
    if (length < 0) {
        return NULL;
    }
    if (word_at(head, layout->object_type) != process->text_type || !(state >> layout->text_compact_bit & 1)) {
        return PyUnicode_FromString("?"); /* A subclass of str is a legal name. */
    }
    int kind = state >> layout->text_kind_bit & 7;
    length = Py_MIN(length, MOST_CHARACTERS);
    address += state >> layout->text_ascii_bit & 1 ? layout->text_ascii_data : layout->text_data;
    if ((kind != 1 && kind != 2 && kind != 4) || !copy(process, data, address, length * kind)) {
        return NULL;
    }
    for (Py_ssize_t i = 0; kind == 4 && i < length; i++) {
        if (data[i] > 0x10FFFF) {
            return NULL;
        }
    }
    return PyUnicode_FromKindAndData(kind, data, length);
}

PyObject *
copy_bytes(Process *process, Address address)
{
    const Layout *layout = &process->layout;
    Structure head = {0};
    if (!copy(process, head, address, layout->bytes_data) || word_at(head, layout->object_type) != process->bytes_type) {
        return NULL;
    }
    Py_ssize_t size = (Py_ssize_t)word_at(head, layout->object_length);
    if (size < 0) {
        return NULL;
    }
    size = Py_MIN(size, MOST_BYTES);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, size);
    if (bytes && !copy(process, PyBytes_AS_STRING(bytes), address + layout->bytes_data, size)) {
        Py_CLEAR(bytes);
    }
    return bytes;
}
