/* primitives.py for the compiled hot path. Every function here runs with the GIL, on a little-endian machine. */
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { IN_BEGIN = 0xE1, IN_END = 0xE2, IN_HEAD = 22, IN_CHECKSUM = 4 };
/* The limits of simple attributes. */
enum { IN_MOST_PAIRS = 64, IN_MOST_ITEMS = 256, IN_LONGEST_KEY = 255, IN_MOST_BYTES = IN_MOST_PAIRS * 517 };
/* A key, a tag and a number may be stored past the limit before that is checked. */
enum { IN_BUFFER = IN_MOST_BYTES + 4 * IN_LONGEST_KEY + 32 };

static uint64_t in_state[2] = {1, 2};
static uint32_t in_crc_table[8][256];

static inline uint64_t in_clock(void) {
#if PY_VERSION_HEX >= 0x030D0000
    PyTime_t now = 0;
    (void)PyTime_MonotonicRaw(&now);
    return (uint64_t)now;
#else
    return (uint64_t)_PyTime_GetMonotonicClock();
#endif
}

static inline int in_has_frames(int count) {
#if PY_VERSION_HEX >= 0x030C0000
    return PyThreadState_Get()->py_recursion_remaining > count;
#elif PY_VERSION_HEX >= 0x030B0000
    return PyThreadState_Get()->recursion_remaining > count;
#else
    return Py_GetRecursionLimit() - PyThreadState_Get()->recursion_depth > count;
#endif
}

static inline uint64_t in_thread_id(void) { return PyThread_get_thread_ident(); }

static inline uint64_t in_thread_serial(void) { return PyThreadState_GetID(PyThreadState_Get()); }

/* xoroshiro128++. The hot path only ever asks for 64 bits. */
static inline uint64_t in_random_bits(int bits) {
    uint64_t a = in_state[0], b = in_state[1], sum = a + b;
    (void)bits;
    b ^= a;
    in_state[0] = (a << 49 | a >> 15) ^ b ^ b << 21;
    in_state[1] = b << 28 | b >> 36;
    return (sum << 17 | sum >> 47) + a;
}

static void in_make_crc_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int slice = 0; slice < 8; slice++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
            in_crc_table[slice][byte] = crc;
        }
    }
}

static inline char *in_put(char *at, const void *data, size_t size) { return (char *)memcpy(at, data, size) + size; }

/* Stores zlib's CRC-32 of the bytes from `start` to `end` at `end`, taking eight bytes a step. */
static inline void in_seal(const char *start, char *end) {
    uint32_t crc = 0xFFFFFFFFu;
    if (!in_crc_table[0][1]) in_make_crc_table();
    for (; end - start >= 8; start += 8) {
        uint64_t word;
        memcpy(&word, start, 8);
        word ^= crc;
        crc = in_crc_table[7][word & 255] ^ in_crc_table[6][word >> 8 & 255] ^ in_crc_table[5][word >> 16 & 255] ^
              in_crc_table[4][word >> 24 & 255] ^ in_crc_table[3][word >> 32 & 255] ^
              in_crc_table[2][word >> 40 & 255] ^ in_crc_table[1][word >> 48 & 255] ^ in_crc_table[0][word >> 56];
    }
    for (; start < end; start++) crc = crc >> 8 ^ in_crc_table[0][(crc ^ (unsigned char)*start) & 255];
    crc = ~crc;
    in_put(end, &crc, 4);
}

static inline char *in_put_head(char *at, int kind, int flags, uint32_t size, uint64_t time, uint64_t span) {
    *at++ = (char)kind;
    *at++ = (char)flags;
    return in_put(in_put(in_put(at, &size, 4), &time, 8), &span, 8);
}

/* The head, `count` ids, the text's length in `width` bytes, the text and the attributes. */
static inline PyObject *in_text_record(int kind, int flags, uint64_t time, uint64_t span, const uint64_t *ids, int count,
                                       int width, PyObject *text, PyObject *attributes) {
    Py_ssize_t length;
    const char *encoded = PyUnicode_AsUTF8AndSize(text, &length);
    if (!encoded) return NULL;
    Py_ssize_t size = IN_HEAD + 8 * count + width + length + PyBytes_GET_SIZE(attributes) + IN_CHECKSUM;
    PyObject *record = PyBytes_FromStringAndSize(NULL, size);
    if (!record) return NULL;
    char *at = in_put_head(PyBytes_AS_STRING(record), kind, flags, (uint32_t)size, time, span);
    if (count) at = in_put(at, ids, 8 * (size_t)count);
    at = in_put(in_put(at, &length, (size_t)width), encoded, (size_t)length);
    at = in_put(at, PyBytes_AS_STRING(attributes), (size_t)PyBytes_GET_SIZE(attributes));
    in_seal(PyBytes_AS_STRING(record), at);
    return record;
}

static inline PyObject *in_begin_record(int flags, uint64_t time, uint64_t span, uint64_t parent, uint64_t high,
                                        uint64_t low, uint64_t thread, PyObject *name, PyObject *attributes) {
    uint64_t ids[4] = {parent, high, low, thread};
    return in_text_record(IN_BEGIN, flags, time, span, ids, 4, 2, name, attributes);
}

static inline PyObject *in_end_record(uint64_t time, uint64_t span) {
    PyObject *record = PyBytes_FromStringAndSize(NULL, IN_HEAD + IN_CHECKSUM);
    if (!record) return NULL;
    char *start = PyBytes_AS_STRING(record);
    in_seal(start, in_put_head(start, IN_END, 0, IN_HEAD + IN_CHECKSUM, time, span));
    return record;
}

static inline PyObject *in_note_record(int kind, uint64_t time, uint64_t span, PyObject *text, PyObject *attributes,
                                       int flags) {
    return in_text_record(kind, flags, time, span, NULL, 0, 4, text, attributes);
}

static inline PyObject *in_doubles_record(int kind, uint64_t time, uint64_t span, const double *numbers, size_t bytes) {
    Py_ssize_t size = IN_HEAD + (Py_ssize_t)bytes + IN_CHECKSUM;
    PyObject *record = PyBytes_FromStringAndSize(NULL, size);
    if (!record) return NULL;
    char *start = PyBytes_AS_STRING(record);
    in_seal(start, in_put(in_put_head(start, kind, 0, (uint32_t)size, time, span), numbers, bytes));
    return record;
}

/* A macro, so that each number is converted from its own C type. */
#define in_numbers_record(kind, time, span, ...) \
    in_doubles_record(kind, time, span, (double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}))

static inline char *in_put_hex(char *at, uint64_t number, int digits) {
    while (digits--) *at++ = "0123456789abcdef"[number >> 4 * digits & 15];
    return at;
}

static inline PyObject *in_link_text(uint64_t high, uint64_t low, uint64_t span, int flags) {
    PyObject *text = PyUnicode_New(3 * 16 + 2, 127);
    if (!text) return NULL;
    char *at = in_put_hex(in_put_hex(PyUnicode_DATA(text), high, 16), low, 16);
    in_put_hex(in_put_hex(at, span, 16), (uint64_t)flags, 2);
    return text;
}

/* NULL unless `text` is a plain string of at most `longest` characters, with no lone surrogate. */
static inline const char *in_utf8(PyObject *text, Py_ssize_t longest, Py_ssize_t *size) {
    if (!PyUnicode_CheckExact(text) || (*size = PyUnicode_GET_LENGTH(text)) > longest) return NULL;
    if (PyUnicode_IS_COMPACT_ASCII(text)) return PyUnicode_DATA(text);
    const char *encoded = PyUnicode_AsUTF8AndSize(text, size);
    if (!encoded) PyErr_Clear();
    return encoded;
}

static inline int in_is_encodable(PyObject *text) {
    Py_ssize_t size;
    return in_utf8(text, PY_SSIZE_T_MAX, &size) != NULL;
}

/* These three return the end of what they stored, or NULL if it is not simple. */

static inline char *in_put_item(char *at, const char *full, PyObject *value) {
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow ? NULL : in_put(in_put(at, "i", 1), &number, 8);
    }
    if (PyFloat_CheckExact(value)) {
        double number = PyFloat_AS_DOUBLE(value);
        return in_put(in_put(at, "d", 1), &number, 8);
    }
    if (PyBool_Check(value)) return in_put(at, value == Py_True ? "T" : "F", 1);
    Py_ssize_t size;
    const char *text = in_utf8(value, IN_MOST_BYTES, &size);
    return text && size <= full - at ? in_put(in_put(in_put(at, "s", 1), &size, 4), text, (size_t)size) : NULL;
}

static char *in_put_items(char *at, const char *full, PyObject *sequence) {
    Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence);
    PyObject **items = PySequence_Fast_ITEMS(sequence);
    if (count > IN_MOST_ITEMS) return NULL;
    at = in_put(in_put(at, "l", 1), &count, 4);
    for (Py_ssize_t index = 0; at && index < count; index++) {
        if (at > full || Py_TYPE(items[index]) != Py_TYPE(items[0])) return NULL;
        at = in_put_item(at, full, items[index]);
    }
    return at;
}

static inline char *in_put_pair(char *at, const char *full, PyObject *key, PyObject *value) {
    Py_ssize_t size;
    const char *text = in_utf8(key, IN_LONGEST_KEY, &size);
    if (!text || !size || (size == 4 && !memcmp(text, "name", 4))) return NULL;
    at = in_put(in_put(at, &size, 2), text, (size_t)size);
    /* A tuple of any class, such as `torch.Size`. */
    at = PyTuple_Check(value) || PyList_CheckExact(value) ? in_put_items(at, full, value) : in_put_item(at, full, value);
    return at && at <= full ? at : NULL;
}

static inline PyObject *in_simple_attribute(PyObject *key, PyObject *value) {
    char buffer[IN_BUFFER], *at = in_put_pair(buffer, buffer + IN_MOST_BYTES, key, value);
    return at ? PyBytes_FromStringAndSize(buffer, at - buffer) : Py_NewRef(Py_None);
}

static inline PyObject *in_simple_attributes(PyObject *data) {
    char buffer[IN_BUFFER], *at = buffer;
    PyObject *key, *value;
    Py_ssize_t position = 0;
    if (!PyDict_CheckExact(data) || PyDict_GET_SIZE(data) > IN_MOST_PAIRS) Py_RETURN_NONE;
    while (PyDict_Next(data, &position, &key, &value))
        if (!(at = in_put_pair(at, buffer + IN_MOST_BYTES, key, value))) Py_RETURN_NONE;
    return PyBytes_FromStringAndSize(buffer, at - buffer);
}

static inline PyObject *in_new_object(PyObject *kind) {
    static PyObject *no_arguments;
    if (!no_arguments && !(no_arguments = PyTuple_New(0))) return NULL;
    return ((PyTypeObject *)kind)->tp_new((PyTypeObject *)kind, no_arguments, NULL);
}

/* A compiled function has no dictionary, so it gets a class of its own that has the attribute.
 * docs/performance.md has the cost of the public alternatives, to this and to `in_mmap`. */
static inline int in_set_function_attribute(PyObject *function, PyObject *name, PyObject *value) {
    static const PyTypeObject blank = {PyVarObject_HEAD_INIT(NULL, 0) "builtin_function_or_method"};
    if (!PyCFunction_CheckExact(function)) return PyObject_SetAttr(function, name, value);
    PyTypeObject *kind = PyMem_RawMalloc(sizeof blank); /* Never freed, like any static type. */
    if (!kind) return PyErr_NoMemory(), -1;
    *kind = blank;
    kind->tp_base = &PyCFunction_Type;
    kind->tp_getset = PyCFunction_Type.tp_getset; /* Or the class's `__doc__` would hide the function's. */
    if (!(kind->tp_dict = Py_BuildValue("{ON}", name, PyStaticMethod_New(value))) || PyType_Ready(kind) < 0) return -1;
    Py_SET_TYPE(function, kind);
    return 0;
}

static inline PyObject *in_copy_as(PyObject *kind, PyObject *outer) {
    PyObject *inner = in_new_object(kind);
    if (inner && PyDict_Update(inner, outer) < 0) Py_CLEAR(inner);
    return inner;
}

static inline PyObject *in_lookup(PyObject *mapping, PyObject *key, PyObject *missing) {
    if (!PyDict_Check(mapping)) return PyObject_CallMethod(mapping, "get", "OO", key, missing);
    PyObject *found = PyDict_GetItemWithError(mapping, key);
    return !found && PyErr_Occurred() ? NULL : Py_NewRef(found ? found : missing);
}

/* The start of CPython's `mmap` object. It is private, so it is used only once it is seen to be laid out so. */
typedef struct {
    PyObject_HEAD
    char *data;
    Py_ssize_t size, position;
} in_mmap;

static PyTypeObject *in_mmap_type;
static PyCFunction in_mmap_write;

static void in_check_mmap(void) {
    PyObject *module = PyImport_ImportModule("mmap");
    PyObject *area = module ? PyObject_CallMethod(module, "mmap", "ii", -1, 77) : NULL;
    PyObject *write = area ? PyObject_GetAttrString(area, "write") : NULL;
    PyObject *written = write ? PyObject_CallFunction(write, "y", "probe") : NULL;
    Py_buffer view;
    if (written && PyCFunction_Check(write) && PyObject_GetBuffer(area, &view, PyBUF_SIMPLE) == 0) {
        in_mmap *inside = (in_mmap *)area;
        if (inside->data == view.buf && inside->size == 77 && inside->position == 5) {
            in_mmap_type = (PyTypeObject *)Py_NewRef((PyObject *)Py_TYPE(area));
            in_mmap_write = PyCFunction_GET_FUNCTION(write);
        }
        PyBuffer_Release(&view);
    }
    PyErr_Clear();
    Py_XDECREF(written);
    Py_XDECREF(write);
    Py_XDECREF(area);
    Py_XDECREF(module);
}

static inline void in_reseed(PyObject *seed) {
    if (PyBytes_Check(seed) && PyBytes_GET_SIZE(seed) >= (Py_ssize_t)sizeof in_state)
        memcpy(in_state, PyBytes_AS_STRING(seed), sizeof in_state);
    in_state[0] |= 1; /* All zeros would stay all zeros. */
    if (!in_mmap_type) in_check_mmap();
}

/* `write(record)`, without the call where that is `mmap.write` and the record fits. */
static inline int in_store(PyObject *write, PyObject *record) {
    if (PyCFunction_CheckExact(write) && PyCFunction_GET_FUNCTION(write) == in_mmap_write) {
        in_mmap *area = (in_mmap *)PyCFunction_GET_SELF(write);
        Py_ssize_t size = PyBytes_GET_SIZE(record);
        if (area->data && size <= area->size - area->position) {
            memcpy(area->data + area->position, PyBytes_AS_STRING(record), (size_t)size);
            area->position += size;
            return 0;
        }
    }
    PyObject *result = PyObject_CallOneArg(write, record);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static inline int in_byte_at(PyObject *page, Py_ssize_t index) {
    if (Py_TYPE(page) == in_mmap_type && ((in_mmap *)page)->data) return (unsigned char)((in_mmap *)page)->data[index];
    PyObject *item = PySequence_GetItem(page, index);
    if (!item) return -1;
    int found = PyBytes_Check(item) ? (unsigned char)PyBytes_AS_STRING(item)[0] : (int)PyLong_AsLong(item);
    Py_DECREF(item);
    return found;
}

/* Here there is a cheaper way to keep finalizers out of ContextVar.set. */
static inline PyObject *in_set_variable(PyObject *setter, PyObject *value) {
    int collecting = PY_VERSION_HEX < 0x030C0000 && PyGC_Disable();
    PyObject *token = PyObject_CallOneArg(setter, value);
    if (collecting) PyGC_Enable();
    return token;
}
