/* Reads the Python frames of another process that runs this same interpreter, without pausing it.
 *
 * The compiler takes every offset from the interpreter's own headers. An address in the other process is never
 * followed here: its bytes are copied first, and every length and walk is bounded, since they may be anything.
 *
 * The thread runs on while it is read, so a copy can mix two moments. Three things keep such stacks out:
 * a frame that has returned is told by its marker, each instruction must lie inside its code, and a call from one
 * line to one function is believed only once several walks in a row have shown it.
 */
#define Py_BUILD_CORE_MODULE 1
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "internal/pycore_code.h"
#include "internal/pycore_interp.h"
#include "internal/pycore_runtime.h"

#include <pthread.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "frames_layout.h"

#define MOST_FRAMES 2048
#define MOST_THREADS 8192
#define MOST_CHARACTERS 1024
#define MOST_LINE_TABLE (1 << 20)
#define MOST_PIECES 256
#define WINDOW (32 << 10)
#define PAGE 4096
#define TRIES 8
/* Frames that are copied one by one tear more often, and in a steady loop each time alike. */
#define CONFIRMING_WALKS (FRAMES_LIE_TOGETHER ? 2 : 4)
#define CODE_SLOTS 8192
/* Of all processes together, at about 1 KiB each. Past this, each process keeps only its share. */
#define MOST_CODES 16384
#define CALL_SLOTS (1 << 15)
/* A code object's names are read again until they have stayed the same this often, and now and then after that. */
#define TRUSTED_AFTER 8
#define RECHECK_EVERY 128
/* A function that has lasted this many samples has even its header read only now and then. */
#define SETTLED_AFTER 32
#define GLANCE_EVERY 8
/* A module that has been out of sight for this many walks has most likely ended, so its names are read again. */
#define MODULE_AWAY 32

/* Copying */

typedef struct {
    Address address;
    uint64_t header, identity; /* Hashes of its header, and of its names and lines. */
    unsigned sightings, walk;
    int reused; /* Its address has held another function. */
    int is_function; /* A module's code is freed as soon as it has run. */
    int first_line, first_instruction;
    Py_ssize_t instructions;
    Address copies;
    PyObject *name, *file, *lines;
    PyObject *frames; /* By instruction, the tuple that Python gets. */
} Code;

typedef struct {
    PyObject_HEAD
    pid_t pid;
    int memory;    /* A descriptor of its memory, or -1 to ask the kernel by pid. */
    Address shift; /* From an address in our interpreter to the same in its own. */
    Address interpreter, newest_thread;
    Code *codes[CODE_SLOTS];
    int code_count;
    unsigned walk;
} Process;

static int
copy_pieces(Process *process, const struct iovec *to, const struct iovec *from, int count)
{
    ssize_t wanted = 0, got = 0;
    for (int i = 0; i < count; i++) {
        wanted += to[i].iov_len;
    }
    errno = 0;
    if (process->memory < 0) {
        got = syscall(SYS_process_vm_readv, process->pid, to, (long)count, from, (long)count, 0L);
    }
    for (int i = 0; process->memory >= 0 && i < count; i++) {
        got += pread(process->memory, to[i].iov_base, to[i].iov_len, (off_t)(Address)from[i].iov_base);
    }
    return got == wanted;
}

static int
copy(Process *process, void *to, Address from, size_t size)
{
    return copy_pieces(process, &(struct iovec){to, size}, &(struct iovec){(void *)from, size}, 1);
}

static uint64_t
mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 29;
}

static int
is_instance(Process *process, void *object, PyTypeObject *type)
{
    return (Address)((PyObject *)object)->ob_type == (Address)type + process->shift;
}

/* These two return NULL where the bytes are not what they should be, and leave no Python error for that. */

static PyObject *
copy_text(Process *process, Address address)
{
    static Py_UCS4 data[MOST_CHARACTERS];
    PyASCIIObject head;
    if (!copy(process, &head, address, sizeof head) || head.length < 0) {
        return NULL;
    }
    if (!is_instance(process, &head, &PyUnicode_Type) || !head.state.compact) {
        return PyUnicode_FromString("?"); /* A subclass of str is a legal name. */
    }
    int kind = head.state.kind;
    Py_ssize_t length = Py_MIN(head.length, MOST_CHARACTERS);
    address += head.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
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

static PyObject *
copy_bytes(Process *process, Address address)
{
    PyVarObject head;
    if (!copy(process, &head, address, sizeof head) || !is_instance(process, &head, &PyBytes_Type) || head.ob_size < 0) {
        return NULL;
    }
    Py_ssize_t size = Py_MIN(head.ob_size, MOST_LINE_TABLE);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, size);
    if (bytes && !copy(process, PyBytes_AS_STRING(bytes), address + offsetof(PyBytesObject, ob_sval), size)) {
        Py_CLEAR(bytes);
    }
    return bytes;
}

/* Code objects */

static int process_count, codes_of_all;

static void
empty_code(Code *code)
{
    Py_CLEAR(code->name);
    Py_CLEAR(code->file);
    Py_CLEAR(code->lines);
    Py_CLEAR(code->frames);
}

static void
forget_codes(Process *process)
{
    for (int i = 0; process->code_count && i < CODE_SLOTS; i++) {
        if (process->codes[i]) {
            empty_code(process->codes[i]);
            PyMem_Free(process->codes[i]);
            process->codes[i] = NULL;
            process->code_count--;
            codes_of_all--;
        }
    }
}

/* The table always has a free slot: it is emptied before a walk that could fill it. */
static Code *
code_at(Process *process, Address address)
{
    size_t slot = mix(0, address) % CODE_SLOTS;
    while (process->codes[slot] && process->codes[slot]->address != address) {
        slot = (slot + 1) % CODE_SLOTS;
    }
    if (!process->codes[slot] && (process->codes[slot] = PyMem_Calloc(1, sizeof(Code)))) {
        process->codes[slot]->address = address;
        process->code_count++;
        codes_of_all++;
    }
    return process->codes[slot];
}

static int
load_code(Process *process, Code *code, PyCodeObject *object)
{
    Code fresh = {.first_line = object->co_firstlineno};
    int whole = (fresh.name = copy_text(process, (Address)object->co_name))
                && (fresh.file = copy_text(process, (Address)object->co_filename))
                && (fresh.lines = copy_bytes(process, (Address)object->co_linetable))
                && (fresh.frames = PyDict_New());
    if (whole) {
        fresh.identity = mix(mix(fresh.first_line, PyObject_Hash(fresh.name)), PyObject_Hash(fresh.file));
        fresh.identity = mix(fresh.identity, PyObject_Hash(fresh.lines));
    }
    if (whole && (!code->name || fresh.identity != code->identity)) {
        fresh.address = code->address;
        fresh.walk = code->walk;
        fresh.reused = code->name != NULL;
        empty_code(code);
        *code = fresh;
    }
    else {
        empty_code(&fresh);
    }
    return whole;
}

/* A freed code object's address is soon another's, often with its names at the same addresses too. */
static int
refresh_code(Process *process, Code *code, PyCodeObject *object)
{
    if (!is_instance(process, object, &PyCode_Type)) {
        return 0;
    }
    uint64_t header = mix(mix(object->co_firstlineno, (Address)object->co_name), (Address)object->co_filename);
    header = mix(mix(header, (Address)object->co_linetable), (Address)object->co_consts);
    int trusted = code->name && header == code->header && !code->reused && code->sightings >= TRUSTED_AFTER;
    if ((!trusted || code->sightings % RECHECK_EVERY == 0) && !load_code(process, code, object)) {
        return 0;
    }
    code->header = header;
    code->sightings++;
    code->is_function = object->co_flags & CO_OPTIMIZED;
    code->instructions = INSTRUCTIONS(object);
    code->first_instruction = FIRST_INSTRUCTION(object);
    code->copies = BYTECODE_COPIES(object);
    return 1;
}

/* A borrowed (name, file, line, first line). */
static PyObject *
frame_tuple(Code *code, int instruction)
{
    PyObject *key = PyLong_FromLong(instruction);
    PyObject *frame = key ? PyDict_GetItemWithError(code->frames, key) : NULL;
    if (key && !frame) {
        const uint8_t *table = (uint8_t *)PyBytes_AS_STRING(code->lines);
        int line = line_of(table, table + PyBytes_GET_SIZE(code->lines), code->first_line, instruction);
        PyObject *made = Py_BuildValue("OOii", code->name, code->file, line, code->first_line);
        frame = made && PyDict_SetItem(code->frames, key, made) == 0 ? made : NULL;
        Py_XDECREF(made);
    }
    Py_XDECREF(key);
    return frame;
}

/* Walking one thread */

typedef struct {
    Address start;
    size_t size;
    char bytes[WINDOW];
} Window;

typedef struct {
    int depth;
    int cut;      /* It goes on beyond its outermost frame. */
    int doubtful; /* No frame at its inner end is executing: it is between two frames, or those have returned. */
    Frame frames[MOST_FRAMES]; /* Outermost first. */
} Walk;

/* The sampler has one thread, and no function here lets another run. */
static Window chunk, page;
static Walk first, again;
static Code *codes[MOST_FRAMES];
static int instructions[MOST_FRAMES];
static uint64_t calls[MOST_FRAMES], believed[CALL_SLOTS];

static int
frame_in(Window *window, Address address, Frame *frame)
{
    RawFrame raw;
    if (window->size < FRAME_SIZE || address - window->start > window->size - FRAME_SIZE) {
        return 0;
    }
    memcpy(&raw, window->bytes + (address - window->start), FRAME_SIZE);
    *frame = parse_frame(&raw);
    return 1;
}

static int
frame_at(Process *process, Address address, Frame *frame)
{
    if (frame_in(&chunk, address, frame) || frame_in(&page, address, frame)) {
        return 1;
    }
    /* Callers tend to lie just below, in an earlier chunk. */
    page.start = FRAMES_LIE_TOGETHER ? address - address % PAGE : address;
    page.size = address - page.start + FRAME_SIZE;
    return copy(process, page.bytes, page.start, page.size) && frame_in(&page, address, frame);
}

/* Copies the chunk that holds the thread's inner frames, along with the address of the innermost. */
static int
copy_top(Process *process, Address thread, Address *top)
{
    PyThreadState state;
    chunk.size = page.size = 0;
    if (!copy(process, &state, thread, sizeof state) || (Address)state.interp != process->interpreter) {
        return 0;
    }
#if FRAMES_LIE_TOGETHER
    Address end = Py_MIN((Address)state.datastack_top + 1024, (Address)state.datastack_limit);
    chunk.size = Py_MIN(end - (Address)state.datastack_chunk, WINDOW);
    chunk.start = end - chunk.size;
    struct iovec to[] = {{top, sizeof *top}, {chunk.bytes, chunk.size}};
    struct iovec from[] = {{(void *)TOP_FRAME_AT(thread, state), sizeof *top}, {(void *)chunk.start, chunk.size}};
    return copy_pieces(process, to, from, 2);
#else
    *top = (Address)state.frame;
    return 1;
#endif
}

/* The innermost executing frame that was called since the address of `top` was read. Else short calls would be
 * seen only if they lasted through both reads. */
static Address
newest_callee(Address top)
{
    Frame frame, callee;
    Address newest = top;
    for (int level = 0; level < 8 && frame_in(&chunk, top, &frame) && frame.may_have_callee; level++) {
        Address at = top + FRAME_SIZE;
        while (frame_in(&chunk, at, &callee) && callee.previous != top) {
            at += sizeof(Address);
        }
        if (!frame_in(&chunk, at, &callee) || !callee.code) {
            break;
        }
        top = at;
        newest = callee.executing ? at : newest;
    }
    return newest;
}

static int
walk_thread(Process *process, Address thread, int running, Walk *walk)
{
    Address address, lap = 0;
    Frame frame = {0};
    int from_c = 0, executing = 0;
    if (!copy_top(process, thread, &address)) {
        return 0;
    }
    address = running ? newest_callee(address) : address;
    walk->depth = 0;
    for (int steps = 1; address && walk->depth < MOST_FRAMES; steps++) {
        /* Coming back to `lap` is a cycle. */
        if (address == lap || address % sizeof(Address) || steps > 4 * MOST_FRAMES || !frame_at(process, address, &frame)) {
            return 0;
        }
        lap = steps & (steps - 1) ? lap : address;
        address = frame.previous;
        if (!frame.shim) {
            /* An executing frame has no callee but through C, so what was seen inside this one has returned. */
            if (frame.executing && !executing && !from_c && running) {
                walk->depth = 0;
            }
            executing |= frame.executing;
            walk->frames[walk->depth++] = frame;
        }
        from_c = frame.called_from_c;
    }
    /* A generator that has yielded has no caller any more. */
    if (!address && lap && !(walk->depth && frame.may_be_outermost)) {
        return 0;
    }
    walk->cut = address != 0;
    walk->doubtful = walk->depth && !walk->frames[0].executing;
    for (int inner = 0, outer = walk->depth - 1; inner < outer; inner++, outer--) {
        frame = walk->frames[inner];
        walk->frames[inner] = walk->frames[outer];
        walk->frames[outer] = frame;
    }
    return 1;
}

static int
refresh_codes(Process *process, Walk *walk, int all)
{
    static PyCodeObject objects[MOST_PIECES];
    struct iovec to[MOST_PIECES], from[MOST_PIECES];
    Code *waiting[MOST_PIECES];
    int over_its_share = codes_of_all > MOST_CODES && process->code_count > walk->depth + MOST_CODES / process_count;
    if (over_its_share || process->code_count + walk->depth > CODE_SLOTS * 3 / 4) {
        forget_codes(process);
    }
    process->walk++;
    for (int i = 0, count = 0; i < walk->depth; i++) {
        if (!(codes[i] = code_at(process, walk->frames[i].code))) {
            return 0;
        }
        int repeated = codes[i]->name && codes[i]->walk == process->walk;
        int settled = codes[i]->is_function && !codes[i]->reused && codes[i]->sightings >= SETTLED_AFTER;
        if (!codes[i]->is_function && process->walk - codes[i]->walk > MODULE_AWAY) {
            codes[i]->sightings = 0;
        }
        codes[i]->walk = process->walk;
        if (!repeated && settled && !all && codes[i]->sightings % GLANCE_EVERY) {
            codes[i]->sightings++;
        }
        else if (!repeated) {
            to[count] = (struct iovec){&objects[count], sizeof(PyCodeObject)};
            from[count] = (struct iovec){(void *)codes[i]->address, sizeof(PyCodeObject)};
            waiting[count++] = codes[i];
        }
        if (count == MOST_PIECES || i == walk->depth - 1) {
            if (!copy_pieces(process, to, from, count)) {
                return 0;
            }
            for (; count; count--) {
                if (!refresh_code(process, waiting[count - 1], &objects[count - 1])) {
                    return 0;
                }
            }
        }
    }
    return 1;
}

/* Fills `codes`, `instructions` and `calls` for the frames of `walk`. */
static int
resolve(Process *process, Walk *walk, int all)
{
    if (!refresh_codes(process, walk, all)) {
        return 0;
    }
    for (int i = 0; i < walk->depth; i++) {
        Frame *frame = &walk->frames[i];
        Address bytecode = BYTECODE(frame->code);
        if (frame->copy && !copy(process, &bytecode, codes[i]->copies + frame->copy * sizeof bytecode, sizeof bytecode)) {
            return 0;
        }
        intptr_t index = (intptr_t)(frame->instruction - bytecode) / 2;
        if (index < -1 || index >= codes[i]->instructions) {
            return 0;
        }
        instructions[i] = (int)index;
        calls[i] = mix(i ? mix(codes[i - 1]->identity, instructions[i - 1]) : 0, codes[i]->identity);
    }
    return 1;
}

static int
believed_depth(int depth)
{
    int i = 0;
    while (i < depth && believed[calls[i] % CALL_SLOTS] == calls[i]) {
        i++;
    }
    return i;
}

/* How many of the outer frames of `first` further walks show too. */
static int
confirmed_depth(Process *process, Address thread, int running)
{
    int agreed = first.depth;
    for (int round = 0, failures = 0; round < CONFIRMING_WALKS && agreed;) {
        if (!walk_thread(process, thread, running, &again)) {
            agreed = ++failures < TRIES ? agreed : 0;
            continue;
        }
        int i = 0;
        while (i < Py_MIN(agreed, again.depth) && first.frames[i].code == again.frames[i].code
               && (!i || first.frames[i - 1].instruction == again.frames[i - 1].instruction)) {
            i++;
        }
        agreed = i;
        round++;
    }
    return agreed;
}

/* The number of frames of `first` that are its stack, or -1. */
static int
read_stack(Process *process, Address thread, int running)
{
    if (!walk_thread(process, thread, running, &first)) {
        return -1;
    }
    if (!first.depth) {
        /* So it also seems if the address of its innermost frame was read from where that no longer is. */
        for (int i = 0; i < TRIES; i++) {
            if (!walk_thread(process, thread, running, &again) || again.depth) {
                return -1;
            }
        }
        return 0;
    }
    if (resolve(process, &first, 0) && believed_depth(first.depth) == first.depth && !first.doubtful) {
        return first.depth;
    }
    if (PyErr_Occurred() || !resolve(process, &first, 1)) {
        return -1;
    }
    int agreed = confirmed_depth(process, thread, running);
    if (first.doubtful && agreed < first.depth) {
        return -1;
    }
    for (int i = 0; !first.doubtful && i < agreed; i++) {
        believed[calls[i] % CALL_SLOTS] = calls[i];
    }
    int depth = Py_MAX(agreed, believed_depth(first.depth));
    return depth ? depth : -1;
}

/* What Python sees */

static PyObject *cut_frame;
static Py_ssize_t thread_id_at = -1;

static PyObject *
Process_stack(Process *process, PyObject *arguments)
{
    unsigned long thread;
    int running, depth = -1;
    if (!PyArg_ParseTuple(arguments, "kp", &thread, &running)) {
        return NULL;
    }
    for (int i = 0; i < TRIES && depth < 0 && !PyErr_Occurred(); i++) {
        depth = read_stack(process, thread, running);
    }
    if (depth < 0) {
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    static PyObject *found[MOST_FRAMES + 1];
    int count = 0;
    if (first.cut) {
        found[count++] = cut_frame;
    }
    for (int i = 0; i < depth; i++) {
        /* As in a traceback, a frame that has yet to begin is left out. */
        int begun = first.frames[i].generator || instructions[i] >= codes[i]->first_instruction;
        if (begun && !(found[count++] = frame_tuple(codes[i], instructions[i]))) {
            return NULL;
        }
    }
    PyObject *stack = PyTuple_New(count);
    for (int i = 0; stack && i < count; i++) {
        PyTuple_SET_ITEM(stack, i, Py_NewRef(found[i]));
    }
    return stack;
}

static PyObject *
Process_threads(Process *process, PyObject *Py_UNUSED(none))
{
    Address runtime = (Address)&_PyRuntime + process->shift, owner, thread;
    int copied = copy(process, &process->interpreter, runtime + offsetof(_PyRuntimeState, interpreters.main), sizeof owner);
    if (copied) {
        struct iovec to[] = {{&owner, sizeof owner}, {&thread, sizeof thread}};
        struct iovec from[] = {
            {(void *)(process->interpreter + offsetof(PyInterpreterState, runtime)), sizeof owner},
            {(void *)(process->interpreter + offsetof(PyInterpreterState, FIRST_THREAD)), sizeof thread},
        };
        copied = copy_pieces(process, to, from, 2);
    }
    if (!copied || owner != runtime) {
        errno = errno ? errno : EFAULT;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    process->newest_thread = thread;
    PyObject *threads = PyList_New(0);
    for (PyThreadState state; threads && thread; thread = (Address)state.next) {
        if (PyList_GET_SIZE(threads) == MOST_THREADS || !copy(process, &state, thread, sizeof state)
            || (Address)state.interp != process->interpreter) {
            Py_DECREF(threads);
            Py_RETURN_NONE;
        }
        PyObject *entry = Py_BuildValue("kk", (unsigned long)thread, state.thread_id);
        if (!entry || PyList_Append(threads, entry) < 0) {
            Py_CLEAR(threads);
        }
        Py_XDECREF(entry);
    }
    return threads;
}

static PyObject *
Process_has_new_threads(Process *process, PyObject *Py_UNUSED(none))
{
    Address thread, at = process->interpreter + offsetof(PyInterpreterState, FIRST_THREAD);
    return PyBool_FromLong(!copy(process, &thread, at, sizeof thread) || thread != process->newest_thread);
}

static PyObject *
Process_native_id(Process *process, PyObject *arguments)
{
    unsigned long ident;
    pid_t id;
    if (!PyArg_ParseTuple(arguments, "k", &ident)) {
        return NULL;
    }
    return PyLong_FromLong(copy(process, &id, ident + thread_id_at, sizeof id) ? id : 0);
}

static PyObject *
Process_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    int pid, memory;
    unsigned long runtime;
    if (!PyArg_ParseTuple(arguments, "iki", &pid, &runtime, &memory)) {
        return NULL;
    }
    Process *process = (Process *)type->tp_alloc(type, 0);
    if (process) {
        process_count++;
        process->pid = pid;
        process->memory = memory;
        process->shift = runtime - (Address)&_PyRuntime;
    }
    return (PyObject *)process;
}

static void
Process_dealloc(Process *process)
{
    forget_codes(process);
    process_count--;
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

static PyTypeObject ProcessType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "instrument._remote.frames.Process",
    .tp_basicsize = sizeof(Process),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Process_new,
    .tp_dealloc = (destructor)Process_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"threads", (PyCFunction)Process_threads, METH_NOARGS},
        {"has_new_threads", (PyCFunction)Process_has_new_threads, METH_NOARGS},
        {"stack", (PyCFunction)Process_stack, METH_VARARGS},
        {"native_id", (PyCFunction)Process_native_id, METH_VARARGS},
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
    /* The C library keeps the kernel's id of a thread in the block that names it. Python 3.10 does not keep it, and
     * early 3.11 keeps the parent's after a fork. */
    pid_t own = (pid_t)syscall(SYS_gettid), *block = (pid_t *)pthread_self();
    for (int i = 0; thread_id_at < 0 && i < 256; i++) {
        thread_id_at = block[i] == own ? i * (Py_ssize_t)sizeof own : -1;
    }
    if (thread_id_at < 0) {
        PyErr_SetString(PyExc_ImportError, "the C library's threads are of an unknown kind");
        return NULL;
    }
    if (PyType_Ready(&ProcessType) < 0 || !(cut_frame = Py_BuildValue("ssii", "…", "<deeper>", 0, 0))) {
        return NULL;
    }
    PyObject *module = PyModule_Create(&definition);
    if (module
        && (PyModule_AddType(module, &ProcessType) < 0 || PyModule_AddIntConstant(module, "BUILT_FOR", PY_VERSION_HEX) < 0
            || PyModule_AddObject(module, "RUNTIME", PyLong_FromVoidPtr(&_PyRuntime)) < 0)) {
        Py_CLEAR(module);
    }
#ifdef Py_GIL_DISABLED
    if (module) {
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
    }
#endif
    return module;
}
