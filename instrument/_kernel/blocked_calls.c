/* Makes a system call fail with ECANCELED, on a thread that is blocked in it.
 *
 * A signal ends a blocked call with EINTR, but on any thread except the main one Python then makes the call again. The
 * kernel gives a signal's handler the interrupted thread's registers, the call's result among them. So the handler here
 * replaces EINTR with an error that Python does not retry.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

/* Calls that Python makes to sleep or to wait for a file, a socket or a process, and whose errors it raises. A futex is
 * not among them: the C library aborts if one fails in a way that it does not expect. */
static const long MAY_FAIL[] = {
    SYS_read,     SYS_readv,     SYS_write,      SYS_writev,      SYS_openat,  SYS_flock,   SYS_fcntl,
    SYS_poll,     SYS_ppoll,     SYS_select,     SYS_pselect6,    SYS_accept,  SYS_accept4, SYS_connect,
    SYS_recvfrom, SYS_recvmsg,   SYS_sendto,     SYS_sendmsg,     SYS_wait4,   SYS_waitid,  SYS_clock_nanosleep,
    SYS_pause,    SYS_nanosleep, SYS_epoll_wait, SYS_epoll_pwait,
};
/* These libraries pass an error on to whoever called them. */
static const char *const GO_BETWEENS[] = {"/libc.", "/libc-", "/libpthread", "/ld-musl", "/libssl", "/libcrypto"};

static void *our_base, *interpreter_base;

static int is_go_between(const Dl_info *object) {
    for (size_t i = 0; i < Py_ARRAY_LENGTH(GO_BETWEENS); i++)
        if (strstr(object->dli_fname, GO_BETWEENS[i]))
            return 1;
    return object->dli_fbase == our_base;
}

/* Called for each frame, innermost first, until it finds who made the call. */
static _Unwind_Reason_Code check_caller(struct _Unwind_Context *frame, void *is_pythons) {
    Dl_info object;
    if (!dladdr((void *)_Unwind_GetIP(frame), &object) || !object.dli_fname)
        return _URC_END_OF_STACK;
    if (is_go_between(&object))
        return _URC_NO_REASON;
    *(int *)is_pythons = object.dli_fbase == interpreter_base || strstr(object.dli_fname, "/lib-dynload/");
    return _URC_END_OF_STACK;
}

/* Other native libraries, such as ZeroMQ and gRPC, abort on an error that they do not expect. */
static int python_made_the_call(void) {
    int is_pythons = 0;
    _Unwind_Backtrace(check_caller, &is_pythons);
    return is_pythons;
}

static void on_signal(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    int saved_errno = errno;
    /* The thread may have moved on since it was seen. Unwinding is safe only once we know that it has not. */
    uintptr_t call = registers[REG_RIP] ^ registers[REG_RSP] ^ registers[REG_RDI];
    int is_that_call = info->si_code == SI_QUEUE && call == (uintptr_t)info->si_value.sival_ptr;
    if (is_that_call && registers[REG_RAX] == -EINTR && python_made_the_call())
        registers[REG_RAX] = -ECANCELED;
    errno = saved_errno;
}

/* A real-time signal that has our handler, or 0 if the program uses them all. The last few are left to others. */
static int claim_signal(void) {
    for (int number = SIGRTMAX - 8; number > SIGRTMIN; number--) {
        struct sigaction now, ours = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
        if (sigaction(number, NULL, &now) != 0)
            continue;
        if (now.sa_sigaction == on_signal || (now.sa_handler == SIG_DFL && sigaction(number, &ours, NULL) == 0))
            return number;
    }
    return 0;
}

static int may_fail(long call) {
    for (size_t i = 0; i < Py_ARRAY_LENGTH(MAY_FAIL); i++)
        if (MAY_FAIL[i] == call)
            return 1;
    return 0;
}

static PyObject *cancel(PyObject *module, PyObject *arguments) {
    long thread, call;
    unsigned long first_argument, stack, instruction;
    if (!PyArg_ParseTuple(arguments, "llkkk", &thread, &call, &first_argument, &stack, &instruction))
        return NULL;
    int number = may_fail(call) ? claim_signal() : 0;
    if (number) {
        siginfo_t info = {.si_signo = number, .si_code = SI_QUEUE};
        info.si_value.sival_ptr = (void *)(instruction ^ stack ^ first_argument);
        syscall(SYS_rt_tgsigqueueinfo, getpid(), thread, number, &info);
    }
    Py_RETURN_NONE;
}

static int find_objects(PyObject *module) {
    Dl_info object;
    if (dladdr((void *)on_signal, &object))
        our_base = object.dli_fbase;
    if (dladdr((void *)PyEval_SaveThread, &object))
        interpreter_base = object.dli_fbase;
    /* The unwinder sets itself up when it is first used, which must not be in a signal's handler. */
    python_made_the_call();
    return 0;
}

static PyMethodDef methods[] = {{"cancel", cancel, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, find_objects},
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "blocked_calls", .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit_blocked_calls(void) { return PyModuleDef_Init(&definition); }
