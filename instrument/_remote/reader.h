/* Reads the Python frames of another process, of any CPython that has a layout, without pausing it.
 *
 * An address in the other process is never followed here: its bytes are copied first, and every length and walk is
 * bounded, since they may be anything. The same goes for the layout, which partly comes from that process.
 *
 * memory.c copies bytes, codes.c knows code objects, walk.c walks one thread, threads.c lists the interpreters and their
 * threads, and frames.c is what Python sees. They share buffers, so a caller holds the GIL, and only one thread calls.
 */
#ifndef INSTRUMENT_READER_H
#define INSTRUMENT_READER_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>
#include <string.h>
#include <sys/uio.h>

#include "layout.h"

#pragma GCC visibility push(hidden)

/* An address in the other process. */
typedef uintptr_t Address;

#define MOST_FRAMES 2048
#define MOST_INTERPRETERS 256
#define MOST_SHIMS 4
#define CODE_SLOTS 8192

typedef struct Code Code;

typedef struct {
    Address address;
    Address gil;        /* `layout.gil_size` bytes. Interpreters may share one. */
    Address collecting; /* An int that is nonzero during a garbage collection. */
    Address newest_thread;
} Interpreter;

/* An interpreter's record of a thread. A thread that has entered a subinterpreter has several. */
typedef struct {
    Address address;
    Address thread;  /* The address of its thread's outermost state, by which the thread is known. */
    Address ident;   /* What `threading.get_ident()` gives in it. */
    int interpreter; /* An index into the process's interpreters. */
    int is_guest;    /* It is not its thread's outermost state. */
} ThreadState;

typedef struct {
    PyObject_HEAD
    pid_t pid;
    Layout layout;
    Address runtime, type_type, code_type, text_type, bytes_type;

    /* As of the latest `list_threads`. The main interpreter is the first. */
    Interpreter *interpreters;
    ThreadState *states;
    int interpreter_count, state_count;

    Code *codes[CODE_SLOTS];
    int code_count;
    unsigned walk;

    /* The shims that the latest walk found outside its thread's chunk. They stay put, so the next copies them with it. */
    Address shims_of, shims[MOST_SHIMS];
    int shim_count;
} Process;

extern PyTypeObject ProcessType;

/* memory.c */

/* These return 0 unless every byte was copied. Many pieces cost one system call. */
int copy(Process *process, void *to, Address from, size_t size);
int copy_pieces(Process *process, const struct iovec *to, const struct iovec *from, int count);

/* These return NULL where the bytes are not what they should be, and leave no Python error for that. */
PyObject *copy_text(Process *process, Address address);
PyObject *copy_bytes(Process *process, Address address);

/* Fields of a structure that has been copied. */

static inline Address
word_at(const void *bytes, size_t offset)
{
    Address word;
    memcpy(&word, (const char *)bytes + offset, sizeof word);
    return word;
}

static inline int
int_at(const void *bytes, size_t offset)
{
    int value;
    memcpy(&value, (const char *)bytes + offset, sizeof value);
    return value;
}

static inline uint64_t
mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 29;
}

/* references.c has these two methods, which frames.pyi describes. */

PyObject *Process_words(Process *process, PyObject *arguments);
PyObject *Process_linked(Process *process, PyObject *arguments);

/* threads.c */

/* Brings `interpreters` and `states` up to date, and returns 1. Returns 0 and keeps the old ones if the lists changed
 * under us, and -1 with a Python error if the process cannot be read, or has no such interpreter now. */
int list_threads(Process *process);

/* Since `list_threads`, or the process cannot be read. This is one system call. */
int has_new_threads(Process *process);

/* The listed state at that address, such as the GIL's `last_holder`, or NULL. */
const ThreadState *state_at(Process *process, Address address);

int has_interpreter(Process *process, Address address);
int is_run_by(Process *process, ThreadState *guest, Address thread);
void forget_threads(Process *process);

/* walk.c */

/* A new tuple of frames, outermost first, each (name, file, line, first line). None if no try gave a whole stack, and
 * NULL with a Python error. `running` says that the thread may be on a CPU. */
PyObject *stack_of(Process *process, Address thread, int running);

#define DEEPEST_PLACE 64

/* Where a blocked thread's frames lay, and what they held. */
typedef struct {
    int depth; /* 0 if the place is not known. */
    uint64_t hash;
    Address top_at, top, frames[DEEPEST_PLACE];
} Place;

/* Remembers the stack that `stack_of` has just returned, if it is not too deep. */
void mark_place(Process *process, Place *place);

/* Whether the frames are as they were. This is one system call, where a walk takes three or more. It does not notice
 * other code at the same addresses, so a caller walks again now and then. Without `checks_top` it touches one page fewer,
 * and from 3.14 misses a further frame that the innermost has called from the same instruction. */
int is_at_place(Process *process, const Place *place, int checks_top);

/* The frame at that address, such as a suspended coroutine's, alone and as in a stack. None if it is no frame. */
PyObject *lone_frame(Process *process, Address frame);

#pragma GCC visibility pop

#endif
