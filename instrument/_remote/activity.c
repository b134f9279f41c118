/* What one thread is doing, from files of /proc. They stay open, since opening one costs more than reading it. */
#include "sampling.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <stddef.h>
#include <structmember.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Whether a thread queues for a CPU is judged by about this much of the latest time in which it was ready. */
#define LATELY (200 * MILLISECOND)

static int
open_file(Thread *thread, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task/%d/%s", thread->pid, thread->native, name);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static void
close_file(int *file)
{
    if (*file >= 0) {
        close(*file);
        *file = -1;
    }
}

ssize_t
read_file(int file, char *text, size_t size)
{
    ssize_t length = pread(file, text, size - 1, 0);
    text[Py_MAX(length, 0)] = 0;
    return length;
}

int
kernel_keeps_counters(void)
{
    static int answer = -1;
    if (answer < 0) {
        char text[80];
        int file = open("/proc/self/schedstat", O_RDONLY | O_CLOEXEC);
        answer = read_file(file, text, sizeof text) > 0 && strcmp(text, "0 0 0\n") != 0;
        close_file(&file);
    }
    return answer;
}

/* The kernel adds to a thread's CPU time at each tick and as it leaves a CPU, and to the other two as it gets one. */
long long
read_counters(Thread *thread)
{
    char text[80], *rest;
    if (read_file(thread->schedstat_file, text, sizeof text) <= 0) {
        thread->is_gone = 1;
        return 0;
    }
    long long ran = strtoll(text, &rest, 10) - thread->ran;
    long long waited = strtoll(rest, &rest, 10) - thread->waited;
    long long turns = strtoll(rest, &rest, 10) - thread->turns;
    thread->ran += ran;
    thread->waited += waited;
    thread->turns += turns;
    thread->has_run |= ran || turns;

    thread->lately_ran += ran;
    thread->lately_waited += waited;
    while (thread->lately_ran + thread->lately_waited > LATELY) {
        thread->lately_ran /= 2;
        thread->lately_waited /= 2;
    }
    thread->queues = thread->lately_waited > thread->lately_ran / 2;
    return ran;
}

static void
parse_call(Call *call)
{
    char *rest;
    call->is_ready = call->text[0] == 'r'; /* "running" */
    call->is_futex = !call->is_ready && strtol(call->text, &rest, 10) == SYS_futex;
    if (call->is_futex) {
        call->futex = strtoull(rest, &rest, 16);
        unsigned operation = strtoull(rest, &rest, 16);
        unsigned expected = strtoull(rest, &rest, 16);
        Address timeout = strtoull(rest, &rest, 16);
        int names_a_clock = timeout || operation & FUTEX_CLOCK_REALTIME;
        call->like_sem_wait = (operation & FUTEX_CMD_MASK) == FUTEX_WAIT_BITSET && names_a_clock && expected == 0;
    }
}

/* `stat` and `wchan` need fewer rights than `syscall`, but they give no arguments. */
static void
read_without_syscall(Thread *thread, Call *call)
{
    char text[512];
    const char *name_end = read_file(thread->stat_file, text, sizeof text) > 0 ? strrchr(text, ')') : NULL;
    if (!name_end || !name_end[1]) {
        thread->is_gone = 1;
        return;
    }
    call->is_ready = name_end[2] == 'R';
    if (!call->is_ready) {
        int file = open_file(thread, "wchan");
        call->is_futex = read_file(file, text, sizeof text) > 0 && strstr(text, "futex");
        close_file(&file);
    }
}

int
read_call(Thread *thread)
{
    Call call = {0};
    if (thread->syscall_file >= 0 && read_file(thread->syscall_file, call.text, sizeof call.text) > 0) {
        if (strcmp(call.text, thread->call.text) == 0) {
            return 0;
        }
        parse_call(&call);
    }
    else {
        if (thread->stat_file < 0) {
            close_file(&thread->syscall_file);
            thread->stat_file = open_file(thread, "stat");
        }
        read_without_syscall(thread, &call);
        if (call.is_ready == thread->call.is_ready && call.is_futex == thread->call.is_futex) {
            return 0;
        }
    }
    thread->call = call;
    return 1;
}

int
is_stopped(Thread *thread)
{
    char text[512];
    int file = open_file(thread, "stat");
    const char *name_end = read_file(file, text, sizeof text) > 0 ? strrchr(text, ')') : NULL;
    close_file(&file);
    return name_end && name_end[1] && (name_end[2] == 'T' || name_end[2] == 't');
}

/* What Python sees */

static PyObject *
Thread_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    int pid, native;
    unsigned long address, ident;
    if (!PyArg_ParseTuple(arguments, "iikk", &pid, &native, &address, &ident)) {
        return NULL;
    }
    Thread *thread = (Thread *)type->tp_alloc(type, 0);
    if (!thread) {
        return NULL;
    }
    thread->pid = pid;
    thread->native = native;
    thread->address = address;
    thread->ident = ident;
    thread->has_run = 1;
    thread->stat_file = -1;
    thread->syscall_file = open_file(thread, "syscall");
    thread->schedstat_file = kernel_keeps_counters() ? open_file(thread, "schedstat") : -1;
    read_call(thread);
    return (PyObject *)thread;
}

static void
Thread_dealloc(Thread *thread)
{
    close_file(&thread->schedstat_file);
    close_file(&thread->syscall_file);
    close_file(&thread->stat_file);
    Py_XDECREF(thread->explained_stack);
    Py_XDECREF(thread->explanation);
    Py_XDECREF(thread->stack_at_place);
    Py_XDECREF(thread->look);
    Py_TYPE(thread)->tp_free(thread);
}

static PyObject *
Thread_call(Thread *thread, void *Py_UNUSED(closure))
{
    return PyBytes_FromString(thread->call.text);
}

PyTypeObject ThreadType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "instrument._remote.frames.Thread",
    .tp_basicsize = sizeof(Thread),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Thread_new,
    .tp_dealloc = (destructor)Thread_dealloc,
    .tp_members = (PyMemberDef[]){
        {"native", T_INT, offsetof(Thread, native), READONLY},
        {"address", T_ULONG, offsetof(Thread, address), READONLY},
        {"ident", T_ULONG, offsetof(Thread, ident), READONLY},
        {"is_gone", T_BOOL, offsetof(Thread, is_gone), 0},
        {"cpu_time", T_LONGLONG, offsetof(Thread, cpu_time), READONLY},
        {"lately_ran", T_LONGLONG, offsetof(Thread, lately_ran), READONLY},
        {"lately_waited", T_LONGLONG, offsetof(Thread, lately_waited), READONLY},
        {"turns", T_LONGLONG, offsetof(Thread, turns), READONLY},
        {"look", T_OBJECT, offsetof(Thread, look), READONLY},
        {NULL},
    },
    .tp_getset = (PyGetSetDef[]){{"call", (getter)Thread_call}, {NULL}},
};
