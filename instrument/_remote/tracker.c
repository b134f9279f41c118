/* Follows one process from round to round: which threads have run, and in what state each of those is.
 *
 * A sleeping thread that has not run has the same stack and state, so most threads need no look. Those that ran lately
 * are looked at in every round. For the rest, the process's CPU clock is the witness: it is the sum of its threads'
 * counters, so while the threads that were looked at account for all that it gained, no other has run.
 */
#include "sampling.h"

#include <fcntl.h>
#include <stddef.h>
#include <structmember.h>
#include <unistd.h>

/* A counter lags by a scheduler tick, which hides a short burst while it lasts. So for this long after a thread has run,
 * the kernel is asked about it in every round. */
#define WATCHED_FOR (300 * MILLISECOND)
/* While native threads work, the clock always gains more than is accounted for. Resting threads then take turns. */
#define RESTING_THREADS_A_ROUND 8
#define NATIVE_WORK_LASTS (100 * MILLISECOND)
/* A thread state can go while its thread lives on, which nothing else shows. */
#define LIST_THREADS_EVERY (5 * SECOND)
/* Memory is read again after this much CPU, in which a thread can touch about 1 MiB. */
#define READ_MEMORY_AFTER (500 * MICROSECOND)
/* A lone thread that only blocks in the same call again is counted after this much CPU, or this much time. */
#define COUNT_AFTER_CPU (3 * MILLISECOND)
#define COUNT_AFTER SECOND
/* A process whose clock has stood still for this long may have been stopped. */
#define CHECK_FOR_A_STOP_AFTER (200 * MILLISECOND)
/* Of the times that a thread seems to be where it was, one in so many is checked by a walk. */
#define WALK_EVERY 32
/* Memory that soars to a new high may get the process killed together with us, so its stacks do not wait for the batch. */
#define SOARING (16 << 20)
#define URGENT_AFTER (40 * MILLISECOND)

struct Tracker {
    PyObject_HEAD
    Process *process;
    PyObject *cpu, *gc, *gil; /* The causes that need no explaining. */
    PyObject *threads;        /* A list. */
    PyObject *readings;       /* A list, which Python takes. */
    PyObject *looked_at;      /* A list of this round's threads. */
    clockid_t clock;
    Footprint footprint;
    char has_ended, must_list;
    char is_stopped;
    long long check_for_a_stop_at; /* 0 once it has been checked, until it runs again. */
    char starts_threads; /* It has been seen with more than one. */
    unsigned round;
    int watched; /* How many threads were watched in the latest round. */
    Py_ssize_t next_resting;

    long long seen_at, counted_at, listed_at, native_work_at;
    long long cpu_time;    /* The process's clock. */
    long long threads_cpu; /* The part that the Python threads' counters have shown. */
    long long other_cpu;   /* The rest: native threads, and what Python threads used after they were last looked at. */
    long long other_cpu_before;
    int others_had_worked;
    long long memory_read_at_cpu;
    long long taken_by, highest_taken; /* The first round since Python took the readings, and the most memory before it. */
    long long dropped;

    Gils gils;
};

static inline Thread *
thread_in(PyObject *list, Py_ssize_t index)
{
    return (Thread *)PyList_GET_ITEM(list, index);
}

int
is_urgent(Tracker *tracker)
{
    int has_soared = tracker->footprint.anonymous > tracker->highest_taken + SOARING;
    return tracker->has_ended || (has_soared && tracker->seen_at - tracker->taken_by >= URGENT_AFTER);
}

/* Which threads to look at. These return -1 with a Python error. */

/* The clock is read before the counters, so a tick in between can only make this too small, and for one round. */
static long long
unexplained_cpu(Tracker *tracker)
{
    return kernel_keeps_counters() ? tracker->cpu_time - tracker->threads_cpu - tracker->other_cpu : 0;
}

static void
count(Tracker *tracker, Thread *thread, long long now)
{
    if (kernel_keeps_counters()) {
        thread->effort = read_counters(thread);
        if (!thread->ran_at) {
            /* What a new thread used before the previous round has been put down to `other_cpu` already. */
            thread->effort = tracker->seen_at ? Py_MAX(0, Py_MIN(thread->effort, unexplained_cpu(tracker))) : 0;
        }
    }
    else {
        /* All that is known is whether it was ready. */
        thread->effort = thread->call.is_ready && tracker->seen_at ? now - tracker->seen_at : 0;
        thread->has_run = 1;
    }
    thread->cpu_time += thread->effort;
    tracker->threads_cpu += thread->effort;
    tracker->must_list |= thread->is_gone;
}

static int
look_at(Tracker *tracker, Thread *thread, long long now)
{
    thread->round = tracker->round;
    thread->has_run |= read_call(thread);
    tracker->must_list |= thread->is_gone;
    if (thread->is_gone || !(thread->has_run || thread->call.is_ready || thread->is_waiting_for_gil)) {
        return 0;
    }
    thread->ran_at = now;
    return PyList_Append(tracker->looked_at, (PyObject *)thread);
}

static int
look_at_watched_threads(Tracker *tracker, int clock_has_moved, long long now)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tracker->threads); i++) {
        Thread *thread = thread_in(tracker->threads, i);
        int is_new = !thread->ran_at;
        int is_watched = is_new || thread->has_run || thread->call.is_ready || now - thread->ran_at < WATCHED_FOR;
        if (thread->round == tracker->round || !(is_watched || !kernel_keeps_counters())) {
            continue;
        }
        tracker->watched++;
        thread->effort = 0;
        if (clock_has_moved || is_new || thread->call.is_ready) {
            count(tracker, thread, now);
        }
        if (look_at(tracker, thread, now) < 0) {
            return -1;
        }
    }
    return 0;
}

static int
look_at_resting_thread(Tracker *tracker, Thread *thread, long long now)
{
    if (thread->round == tracker->round) {
        return 0;
    }
    count(tracker, thread, now);
    if (!thread->has_run) {
        return 0;
    }
    /* Some of its CPU may have been taken for that of native threads, while it waited for its turn to be looked at. */
    tracker->other_cpu -= Py_MAX(0, Py_MIN(thread->effort, -unexplained_cpu(tracker)));
    tracker->watched++;
    return look_at(tracker, thread, now);
}

/* Looks for the threads that used the CPU that is not accounted for. What is left is put down to `other_cpu`. */
static int
search_resting_threads(Tracker *tracker, long long now)
{
    Py_ssize_t size = PyList_GET_SIZE(tracker->threads);
    int natives_work = now - tracker->native_work_at < NATIVE_WORK_LASTS;
    Py_ssize_t most = natives_work ? Py_MIN(size, RESTING_THREADS_A_ROUND) : size;
    for (Py_ssize_t i = 0; i < most; i++) {
        /* It starts where the last search ended, since a thread with a timer is likely to be the next to wake too. */
        tracker->next_resting %= size;
        if (look_at_resting_thread(tracker, thread_in(tracker->threads, tracker->next_resting), now) < 0) {
            return -1;
        }
        if (!natives_work && unexplained_cpu(tracker) <= 0) {
            return 0;
        }
        tracker->next_resting++;
    }
    tracker->other_cpu += Py_MAX(0, unexplained_cpu(tracker));
    tracker->native_work_at = now;
    return 0;
}

/* Python follows the new threads and lets go of those that have ended. It sets `has_ended` if the process has. */
static int
list_threads_again(Tracker *tracker, long long now)
{
    tracker->must_list = 0;
    tracker->listed_at = now;
    PyObject *threads = PyObject_CallMethod((PyObject *)tracker, "list_threads", "L", now);
    if (!threads) {
        return -1;
    }
    int is_valid = PyList_CheckExact(threads);
    for (Py_ssize_t i = 0; is_valid && i < PyList_GET_SIZE(threads); i++) {
        is_valid = Py_IS_TYPE(PyList_GET_ITEM(threads, i), &ThreadType);
    }
    if (is_valid) {
        tracker->starts_threads |= PyList_GET_SIZE(threads) > 1;
        Py_SETREF(tracker->threads, PyList_GetSlice(threads, 0, PY_SSIZE_T_MAX));
    }
    else {
        PyErr_SetString(PyExc_TypeError, "list_threads must return a list of threads");
    }
    Py_DECREF(threads);
    if (PyErr_Occurred()) {
        tracker->has_ended = 1;
        return -1;
    }
    return tracker->has_ended ? 0 : look_at_watched_threads(tracker, 1, now);
}

/* A thread that holds a GIL may have woken too lately for any counter to show it. */
static int
look_at_holders(Tracker *tracker, long long now)
{
    for (int i = 0; i < tracker->gils.count; i++) {
        for (Py_ssize_t j = 0; tracker->gils.each[i].holder && j < PyList_GET_SIZE(tracker->threads); j++) {
            Thread *thread = thread_in(tracker->threads, j);
            if (thread->address == tracker->gils.each[i].holder && look_at_resting_thread(tracker, thread, now) < 0) {
                return -1;
            }
        }
    }
    return 0;
}

/* One thread's look */

/* Python's own locks are semaphores: a count of 0, and beside it the number of waiters. Pools of native threads use
 * other kinds of futex, so a thread that is blocked on another kind is waiting inside a library's native code. */
static int
is_native_wait(Tracker *tracker, Call *call)
{
    uint64_t semaphore;
    if (!call->futex) {
        return 0;
    }
    if (!call->like_sem_wait || !copy(tracker->process, &semaphore, call->futex, sizeof semaphore)) {
        return 1;
    }
    return semaphore >> 32 == 0 || semaphore >> 32 > USHRT_MAX;
}

static int
is_same_stack(PyObject *one, PyObject *other)
{
    /* Equal frames are mostly one object. Where they are not, a sample is only stated again. */
    size_t size = PyTuple_GET_SIZE(one) * sizeof(PyObject *);
    return PyTuple_GET_SIZE(one) == PyTuple_GET_SIZE(other)
           && memcmp(&PyTuple_GET_ITEM(one, 0), &PyTuple_GET_ITEM(other, 0), size) == 0;
}

/* Whether its call has been explained, in a way that holds whenever the call and the stack are the same. */
static int
has_lasting_cause(Thread *thread, PyObject *stack)
{
    int is_lasting = thread->explanation && PyTuple_GET_ITEM(thread->explanation, 1) == Py_True;
    return is_lasting && thread->call.text[0] && strcmp(thread->explained, thread->call.text) == 0
           && is_same_stack(thread->explained_stack, stack);
}

/* A borrowed (cause, is_lasting, detail) for a blocked thread. */
static PyObject *
explain(Tracker *tracker, Thread *thread, PyObject *stack)
{
    if (has_lasting_cause(thread, stack)) {
        return thread->explanation;
    }
    PyObject *explanation = PyObject_CallMethod((PyObject *)tracker, "explain", "OOL", thread, stack, tracker->seen_at);
    if (explanation && !(PyTuple_Check(explanation) && PyTuple_GET_SIZE(explanation) == 3)) {
        Py_CLEAR(explanation);
        PyErr_SetString(PyExc_TypeError, "explain must return a tuple of three");
    }
    Py_XSETREF(thread->explanation, explanation);
    Py_XSETREF(thread->explained_stack, Py_NewRef(stack));
    strcpy(thread->explained, thread->call.text);
    thread->is_native_wait = is_native_wait(tracker, &thread->call);
    return explanation;
}

/* Returns 1 if the look differs from the thread's last, 0 if not, and -1 with a Python error. */
static int
set_look(Thread *thread, PyObject *stack, PyObject *cause, int holds_gil, int in_native_code, PyObject *detail)
{
    PyObject *holds = holds_gil ? Py_True : Py_False, *native = in_native_code ? Py_True : Py_False;
    PyObject *last = thread->look;
    if (last && is_same_stack(PyTuple_GET_ITEM(last, 0), stack)) {
        stack = PyTuple_GET_ITEM(last, 0);
        if (holds == PyTuple_GET_ITEM(last, 2) && native == PyTuple_GET_ITEM(last, 3) && detail == PyTuple_GET_ITEM(last, 4)) {
            int is_same = PyObject_RichCompareBool(cause, PyTuple_GET_ITEM(last, 1), Py_EQ);
            if (is_same) {
                return is_same < 0 ? -1 : 0;
            }
        }
    }
    Py_XSETREF(thread->look, PyTuple_Pack(5, stack, cause, holds, native, detail));
    return thread->look ? 1 : -1;
}

static int
set_state(Tracker *tracker, Thread *thread, PyObject *stack)
{
    const Gil *held = gil_held_by(&tracker->gils, thread);
    int keeps_others_waiting = held && held->waiters && !tracker->is_stopped;
    if (thread->is_waiting_for_gil) {
        return set_look(thread, stack, tracker->gil, 0, 0, Py_None);
    }
    if (thread->call.is_ready) {
        PyObject *cause = is_collecting(&tracker->gils, tracker->process, thread) ? tracker->gc : tracker->cpu;
        return set_look(thread, stack, cause, keeps_others_waiting, !held, Py_None);
    }
    PyObject *explanation = explain(tracker, thread, stack);
    if (!explanation) {
        return -1;
    }
    PyObject *cause = PyTuple_GET_ITEM(explanation, 0), *detail = PyTuple_GET_ITEM(explanation, 2);
    return set_look(thread, stack, cause, keeps_others_waiting, thread->is_native_wait, detail);
}

/* Returns as `stack_of` does. A thread that has woken mostly blocks again where it did before, which is cheaper to check. */
static PyObject *
read_stack(Tracker *tracker, Thread *thread)
{
    /* It is still in the queue for a CPU. Unless it is known to queue, its counters may only be lagging. */
    if (thread->call.is_ready && thread->queues && !thread->has_run && thread->look) {
        return Py_NewRef(PyTuple_GET_ITEM(thread->look, 0));
    }
    if (thread->call.is_ready) {
        return stack_of(tracker->process, thread->address, !thread->is_waiting_for_gil);
    }
    int may_be_there = thread->stack_at_place && strcmp(thread->call_at_place, thread->call.text) == 0;
    if (may_be_there && ++thread->returns % WALK_EVERY && is_at_place(tracker->process, &thread->place, 1)) {
        return Py_NewRef(thread->stack_at_place);
    }
    PyObject *stack = stack_of(tracker->process, thread->address, 0);
    if (stack && stack != Py_None && thread->call.text[0]) {
        mark_place(tracker->process, &thread->place);
        strcpy(thread->call_at_place, thread->call.text);
        Py_XSETREF(thread->stack_at_place, Py_NewRef(stack));
    }
    return stack;
}

/* A library's thread that has once called into Python may keep its thread state, with no frames. */
static void
count_as_native(Tracker *tracker, Thread *thread)
{
    thread->cpu_time -= thread->effort;
    tracker->threads_cpu -= thread->effort;
    tracker->other_cpu += thread->effort;
}

/* Returns as `set_look` does. */
static int
take_look(Tracker *tracker, Thread *thread)
{
    /* A thread that has only asked for the GIL again is where it was. */
    int was_waiting = thread->look && PyTuple_GET_ITEM(thread->look, 1) == tracker->gil;
    if (was_waiting && thread->is_waiting_for_gil && !thread->has_run) {
        return 0;
    }
    PyObject *stack = read_stack(tracker, thread);
    if (!stack) {
        return -1;
    }
    int result = 0;
    if (stack == Py_None) {
        /* It changed under us however often it was read, or its thread has gone. */
        tracker->dropped++;
        tracker->must_list = thread->has_run = 1;
    }
    else {
        thread->has_run = 0;
        result = set_state(tracker, thread, stack);
        if (!PyTuple_GET_SIZE(stack) && thread->native != thread->pid) {
            count_as_native(tracker, thread);
        }
    }
    Py_DECREF(stack);
    return result;
}

/* The process's reading */

/* Adds (time, other CPU, memory or None, [(thread, look, effort)]) to the readings. */
static int
add_reading(Tracker *tracker, long long now, int memory_differs)
{
    PyObject *looks = PyList_New(0);
    for (Py_ssize_t i = 0; looks && i < PyList_GET_SIZE(tracker->looked_at); i++) {
        Thread *thread = thread_in(tracker->looked_at, i);
        if (thread->look && !thread->is_gone) {
            PyObject *effort = PyLong_FromLongLong(thread->effort);
            PyObject *entry = effort ? PyTuple_Pack(3, thread, thread->look, effort) : NULL;
            Py_XDECREF(effort);
            if (!entry || PyList_Append(looks, entry) < 0) {
                Py_CLEAR(looks);
            }
            Py_XDECREF(entry);
        }
    }
    if (!looks) {
        return -1;
    }
    Footprint *footprint = &tracker->footprint;
    PyObject *memory = memory_differs ? Py_BuildValue("LLL", footprint->anonymous, footprint->shared, footprint->faults)
                                      : Py_NewRef(Py_None);
    PyObject *reading = Py_BuildValue("LLNN", now, tracker->other_cpu, memory, looks);
    int result = reading ? PyList_Append(tracker->readings, reading) : -1;
    Py_XDECREF(reading);
    return result;
}

static int
any_needs_gils(Tracker *tracker)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tracker->looked_at); i++) {
        Thread *thread = thread_in(tracker->looked_at, i);
        if (thread->call.is_ready || (thread->call.is_futex && PyList_GET_SIZE(tracker->threads) > 1)) {
            return 1;
        }
    }
    return 0;
}

/* Fills `looked_at` with the threads that have run or are ready, and `gils` if any of those may want one. */
static int
find_active_threads(Tracker *tracker, int clock_has_moved, long long now)
{
    if (look_at_watched_threads(tracker, clock_has_moved, now) < 0) {
        return -1;
    }
    int is_unexplained = unexplained_cpu(tracker) > 0;
    tracker->gils.count = 0;
    if ((is_unexplained || any_needs_gils(tracker)) && !read_gils(&tracker->gils, tracker->process)) {
        tracker->must_list = 1;
    }
    if (look_at_holders(tracker, now) < 0) {
        return -1;
    }
    int list_is_old = clock_has_moved && now - tracker->listed_at > LIST_THREADS_EVERY;
    if (tracker->must_list || list_is_old || (unexplained_cpu(tracker) > 0 && has_new_threads(tracker->process))) {
        if (list_threads_again(tracker, now) < 0) {
            return -1;
        }
        read_gils(&tracker->gils, tracker->process);
    }
    return unexplained_cpu(tracker) > 0 && !tracker->has_ended ? search_resting_threads(tracker, now) : 0;
}

/* The common case in a pool of processes, in the fewest system calls: the only thread has done a little work, and is
 * back in the same wait. Its counters, the memory and the list of threads are left for a later round. */
static int
is_back_in_its_wait(Tracker *tracker, long long cpu_time, long long now)
{
    if (PyList_GET_SIZE(tracker->threads) != 1 || tracker->starts_threads || tracker->must_list || !kernel_keeps_counters()) {
        return 0;
    }
    Thread *thread = thread_in(tracker->threads, 0);
    int is_due = cpu_time - tracker->cpu_time > COUNT_AFTER_CPU || now - tracker->counted_at > COUNT_AFTER;
    if (is_due || thread->has_run || thread->call.is_ready || !thread->look || !thread->stack_at_place) {
        return 0;
    }
    PyObject *stack = PyTuple_GET_ITEM(thread->look, 0);
    if (!has_lasting_cause(thread, stack) || !is_same_stack(stack, thread->stack_at_place)) {
        return 0;
    }
    thread->has_run = read_call(thread) || !is_at_place(tracker->process, &thread->place, 0);
    return !thread->has_run;
}

/* A stop holds every thread of a process, and each of them runs when it ends. */
static void
check_for_a_stop(Tracker *tracker, int clock_has_moved, long long now)
{
    if (clock_has_moved) {
        tracker->is_stopped = 0;
        /* One that we have just met may have been stopped for long. */
        tracker->check_for_a_stop_at = tracker->seen_at ? now + CHECK_FOR_A_STOP_AFTER : now;
        return;
    }
    if (!tracker->check_for_a_stop_at || now < tracker->check_for_a_stop_at || !PyList_GET_SIZE(tracker->threads)) {
        return;
    }
    tracker->check_for_a_stop_at = 0;
    tracker->is_stopped = is_stopped(thread_in(tracker->threads, 0));
    for (Py_ssize_t i = 0; tracker->is_stopped && i < PyList_GET_SIZE(tracker->threads); i++) {
        Thread *thread = thread_in(tracker->threads, i);
        Py_CLEAR(thread->explanation);
        thread->has_run = 1;
        tracker->watched++;
    }
}

int
visit(Tracker *tracker, long long now)
{
    long long cpu_time = tracker->has_ended ? -1 : read_clock(tracker->clock);
    if (cpu_time < 0) {
        tracker->has_ended = 1;
        return 0;
    }
    if (!PyList_GET_SIZE(tracker->readings)) {
        tracker->taken_by = now;
        tracker->highest_taken = Py_MAX(tracker->highest_taken, tracker->footprint.anonymous);
    }
    int clock_has_moved = cpu_time != tracker->cpu_time;
    check_for_a_stop(tracker, clock_has_moved, now);
    if (!clock_has_moved && !tracker->watched && !tracker->must_list) {
        tracker->seen_at = now;
        return 0;
    }
    if (clock_has_moved && is_back_in_its_wait(tracker, cpu_time, now)) {
        tracker->seen_at = now;
        return 0;
    }
    tracker->cpu_time = cpu_time;
    tracker->counted_at = now;
    tracker->round++;
    tracker->watched = 0;
    if (PyList_SetSlice(tracker->looked_at, 0, PY_SSIZE_T_MAX, NULL) < 0 || find_active_threads(tracker, clock_has_moved, now) < 0) {
        return -1;
    }
    if (tracker->has_ended) {
        return 0;
    }
    tracker->seen_at = now;
    find_gil_waiters(&tracker->gils, tracker->process, tracker->looked_at, now);
    for (Py_ssize_t i = 0; tracker->is_stopped && i < PyList_GET_SIZE(tracker->looked_at); i++) {
        thread_in(tracker->looked_at, i)->is_waiting_for_gil = 0;
    }

    int has_changed = 0, any_is_ready = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tracker->looked_at); i++) {
        Thread *thread = thread_in(tracker->looked_at, i);
        int changed = thread->is_gone ? 0 : take_look(tracker, thread);
        if (changed < 0) {
            return -1;
        }
        has_changed |= changed;
        any_is_ready |= thread->call.is_ready;
    }
    int memory_may_differ = (any_is_ready && clock_has_moved) || has_changed || cpu_time - tracker->memory_read_at_cpu > READ_MEMORY_AFTER;
    int memory_differs = 0;
    if (memory_may_differ) {
        tracker->memory_read_at_cpu = cpu_time;
        memory_differs = read_footprint(&tracker->footprint);
    }
    /* The round after the last in which other threads worked is told too, since it marks where their work ended. */
    int others_worked = tracker->other_cpu != tracker->other_cpu_before;
    int is_news = has_changed || any_is_ready || memory_differs || others_worked || tracker->others_had_worked;
    tracker->other_cpu_before = tracker->other_cpu;
    tracker->others_had_worked = others_worked;
    return is_news ? add_reading(tracker, now, memory_differs) : 0;
}

/* What Python sees */

static int
Tracker_init(Tracker *tracker, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    PyObject *process, *cpu, *gc, *gil;
    if (!PyArg_ParseTuple(arguments, "O!OOO", &ProcessType, &process, &cpu, &gc, &gil)) {
        return -1;
    }
    if (tracker->process) {
        PyErr_SetString(PyExc_TypeError, "a tracker follows one process");
        return -1;
    }
    tracker->process = (Process *)Py_NewRef(process);
    tracker->cpu = Py_NewRef(cpu);
    tracker->gc = Py_NewRef(gc);
    tracker->gil = Py_NewRef(gil);
    open_footprint(&tracker->footprint, tracker->process->pid);
    tracker->must_list = 1;
    tracker->has_ended = clock_getcpuclockid(tracker->process->pid, &tracker->clock) != 0;
    return 0;
}

static PyObject *
Tracker_new(PyTypeObject *type, PyObject *Py_UNUSED(arguments), PyObject *Py_UNUSED(keywords))
{
    Tracker *tracker = (Tracker *)type->tp_alloc(type, 0);
    if (!tracker) {
        return NULL;
    }
    tracker->has_ended = 1;
    tracker->threads = PyList_New(0);
    tracker->readings = PyList_New(0);
    tracker->looked_at = PyList_New(0);
    if (PyErr_Occurred()) {
        Py_CLEAR(tracker);
    }
    return (PyObject *)tracker;
}

static void
Tracker_dealloc(Tracker *tracker)
{
    if (tracker->process) {
        close_footprint(&tracker->footprint);
    }
    Py_XDECREF(tracker->process);
    Py_XDECREF(tracker->cpu);
    Py_XDECREF(tracker->gc);
    Py_XDECREF(tracker->gil);
    Py_XDECREF(tracker->threads);
    Py_XDECREF(tracker->readings);
    Py_XDECREF(tracker->looked_at);
    Py_TYPE(tracker)->tp_free(tracker);
}

static PyObject *
Tracker_visit(Tracker *tracker, PyObject *Py_UNUSED(none))
{
    return visit(tracker, read_clock(CLOCK_MONOTONIC)) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *
Tracker_is_urgent(Tracker *tracker, PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(is_urgent(tracker));
}

static PyObject *
Tracker_look_again(Tracker *tracker, PyObject *thread)
{
    if (!Py_IS_TYPE(thread, &ThreadType)) {
        return PyErr_Format(PyExc_TypeError, "%R is no thread", thread);
    }
    ((Thread *)thread)->has_run = 1;
    tracker->watched++;
    Py_RETURN_NONE;
}

PyTypeObject TrackerType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "instrument._remote.frames.Tracker",
    .tp_basicsize = sizeof(Tracker),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = Tracker_new,
    .tp_init = (initproc)Tracker_init,
    .tp_dealloc = (destructor)Tracker_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"visit", (PyCFunction)Tracker_visit, METH_NOARGS},
        {"is_urgent", (PyCFunction)Tracker_is_urgent, METH_NOARGS},
        {"look_again", (PyCFunction)Tracker_look_again, METH_O},
        {NULL},
    },
    .tp_members = (PyMemberDef[]){
        {"readings", T_OBJECT, offsetof(Tracker, readings), READONLY},
        {"has_ended", T_BOOL, offsetof(Tracker, has_ended), 0},
        {"must_list", T_BOOL, offsetof(Tracker, must_list), 0},
        {"counts_faults", T_BOOL, offsetof(Tracker, footprint.counts_faults), 0},
        {"is_stopped", T_BOOL, offsetof(Tracker, is_stopped), READONLY},
        {"seen_at", T_LONGLONG, offsetof(Tracker, seen_at), READONLY},
        {"other_cpu", T_LONGLONG, offsetof(Tracker, other_cpu), READONLY},
        {"dropped", T_LONGLONG, offsetof(Tracker, dropped), READONLY},
        {NULL},
    },
};
