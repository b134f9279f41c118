/* Keeps the time of sampling: sleep, visit every process, and sleep again. */
#include "sampling.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CHECK_PIDS_EVERY (40 * MILLISECOND)
/* The shortest that the kernel allows. */
#define TIME_SLICE (100 * MICROSECOND)

/* One thread of a process samples, so it needs only one schedule. */
static long long next_round_at;
static uint64_t phase = 1;

/* Uneven steps cannot fall in with the rhythm of the program. They average the interval. */
static long long
step(long long interval)
{
    phase = mix(phase, 1);
    return interval * 6 / 10 + (long long)(phase % (uint64_t)(interval * 8 / 10 + 1));
}

/* Returns 1 if the signal came, which the caller has blocked. */
static int
sleep_until(long long moment, const sigset_t *stop)
{
    long long left = Py_MAX(0, moment - read_clock(CLOCK_MONOTONIC));
    struct timespec timeout = {left / SECOND, left % SECOND};
    int signal;
    Py_BEGIN_ALLOW_THREADS
    signal = sigtimedwait(stop, NULL, &timeout);
    Py_END_ALLOW_THREADS
    return signal > 0;
}

/* Returns 1 if the readings of any are urgent, and -1 with a Python error. */
static int
visit_all(PyObject *trackers)
{
    int any_is_urgent = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(trackers); i++) {
        Tracker *tracker = (Tracker *)PyTuple_GET_ITEM(trackers, i);
        if (visit(tracker, read_clock(CLOCK_MONOTONIC)) < 0) {
            return -1;
        }
        any_is_urgent |= is_urgent(tracker);
    }
    return any_is_urgent;
}

/* Since the last call. */
static int
has_changed(int folder)
{
    static struct timespec changed_at;
    struct stat status;
    if (folder < 0 || fstat(folder, &status) < 0 || memcmp(&status.st_mtim, &changed_at, sizeof changed_at) == 0) {
        return 0;
    }
    changed_at = status.st_mtim;
    return 1;
}

/* Whether the system has started a process or thread since it handed out that pid. */
static int
has_started_any(long newest_pid, long long now)
{
    static int file = -1;
    static long long checked_at;
    if (!newest_pid || now - checked_at < CHECK_PIDS_EVERY) {
        return 0;
    }
    checked_at = now;
    if (file < 0) {
        file = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    }
    char text[128];
    const char *last_field = read_file(file, text, sizeof text) > 0 ? strrchr(text, ' ') : NULL;
    return !last_field || atol(last_field) != newest_pid;
}

static int
append_time(PyObject *list, long long time)
{
    PyObject *number = PyLong_FromLongLong(time);
    int result = number ? PyList_Append(list, number) : -1;
    Py_XDECREF(number);
    return result;
}

static PyObject *
take_rounds(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *trackers, *rounds;
    long long interval, until;
    int stop_signal, folder;
    long newest_pid;
    if (!PyArg_ParseTuple(arguments, "O!O!LLiil", &PyTuple_Type, &trackers, &PyList_Type, &rounds, &interval, &until,
                          &stop_signal, &folder, &newest_pid)) {
        return NULL;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(trackers); i++) {
        if (!PyObject_TypeCheck(PyTuple_GET_ITEM(trackers, i), &TrackerType)) {
            return PyErr_Format(PyExc_TypeError, "only trackers can be sampled");
        }
    }
    sigset_t stop;
    sigemptyset(&stop);
    sigaddset(&stop, stop_signal);

    /* Waking costs as much as a round does, so it returns from the round that is nearest to `until`. */
    long long last_round_by = until + interval / 2;
    if (next_round_at > last_round_by) {
        return PyBool_FromLong(sleep_until(until, &stop));
    }
    int any_is_urgent = 0;
    while (next_round_at <= last_round_by && !any_is_urgent) {
        if (sleep_until(next_round_at, &stop)) {
            Py_RETURN_TRUE;
        }
        long long began = read_clock(CLOCK_MONOTONIC);
        any_is_urgent = visit_all(trackers);
        if (any_is_urgent < 0 || append_time(rounds, began) < 0) {
            return NULL;
        }
        /* A late round does not delay the next, unless the two would come too close to tell anything new. */
        next_round_at = Py_MAX(next_round_at + step(interval), began + interval / 2);
        if (has_changed(folder) || has_started_any(newest_pid, began)) {
            break;
        }
    }
    Py_RETURN_FALSE;
}

/* The first version of the kernel's `struct sched_attr`, which few C libraries declare. */
typedef struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
} Scheduling;

static PyObject *
shorten_time_slice(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    Scheduling scheduling = {0};
    if (syscall(SYS_sched_getattr, 0L, &scheduling, sizeof scheduling, 0L) == 0 && scheduling.policy == SCHED_OTHER) {
        scheduling.size = sizeof scheduling;
        scheduling.runtime = TIME_SLICE;
        syscall(SYS_sched_setattr, 0L, &scheduling, 0L);
    }
    Py_RETURN_NONE;
}

int
add_sampling(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"take_rounds", take_rounds, METH_VARARGS},
        {"shorten_time_slice", shorten_time_slice, METH_NOARGS},
        {NULL},
    };
    int failed = PyModule_AddType(module, &ThreadType) < 0 || PyModule_AddType(module, &TrackerType) < 0
                 || PyModule_AddFunctions(module, functions) < 0;
    return failed ? -1 : 0;
}
