/* Who holds a GIL, who waits for one, and who is collecting garbage.
 *
 * A thread that sleeps on a futex inside a GIL plainly waits for it. But it wakes every 5 ms to ask again, and on a crowded
 * machine it then spends most of its time in the queue for a CPU. There the kernel shows it exactly as it shows a thread
 * that computes without the GIL, so the two are told apart by what each has been doing.
 */
#include "sampling.h"

/* Asking for the GIL takes less CPU than this between two rounds. */
#define ASKING (200 * MICROSECOND)
/* A thread that was seen computing without the GIL is thought likely to do so again for this long. */
#define HABIT_LASTS (2 * SECOND)

int
read_gils(Gils *gils, Process *process)
{
    const Layout *layout = &process->layout;
    struct iovec to[2 * MOST_GILS], from[2 * MOST_GILS];
    int collecting[MOST_GILS], count = Py_MIN(process->interpreter_count, MOST_GILS);
    static Structure fields[MOST_GILS];
    size_t size = Py_MAX(Py_MAX(layout->gil_locked, layout->gil_last_holder), layout->gil_switches) + sizeof(Address);
    for (int i = 0; i < count; i++) {
        to[2 * i] = (struct iovec){fields[i], size};
        from[2 * i] = (struct iovec){(void *)process->interpreters[i].gil, size};
        to[2 * i + 1] = (struct iovec){&collecting[i], sizeof(int)};
        from[2 * i + 1] = (struct iovec){(void *)process->interpreters[i].collecting, sizeof(int)};
    }
    gils->count = copy_pieces(process, to, from, 2 * count) ? count : 0;

    int holders_are_known = 1;
    for (int i = 0; i < gils->count; i++) {
        Gil *gil = &gils->each[i];
        const ThreadState *last_holder = state_at(process, word_at(fields[i], layout->gil_last_holder));
        gil->is_collecting = collecting[i] != 0;
        gil->is_locked = int_at(fields[i], layout->gil_locked) == 1;
        gil->switches = word_at(fields[i], layout->gil_switches);
        gil->holder = gil->is_locked && last_holder ? last_holder->thread : 0;
        holders_are_known &= !gil->is_locked || last_holder;
    }
    return holders_are_known;
}

const Gil *
gil_held_by(const Gils *gils, const Thread *thread)
{
    for (int i = 0; i < gils->count; i++) {
        if (gils->each[i].holder == thread->address) {
            return &gils->each[i];
        }
    }
    return NULL;
}

int
is_collecting(const Gils *gils, Process *process, const Thread *thread)
{
    for (int i = 0; i < gils->count; i++) {
        const Gil *gil = &gils->each[i];
        /* Without a GIL the collector stops the other threads. If one runs on in native code, either could be the one. */
        int is_the_one = gil->is_locked ? gil->holder == thread->address
                                        : process->layout.free_threaded && gils->ready_threads == 1;
        if (gil->is_collecting && is_the_one) {
            return 1;
        }
    }
    return 0;
}

/* Whether a blocked thread sleeps on a GIL, which then becomes its `gil`. */
static int
sleeps_on_gil(const Gils *gils, Process *process, Thread *thread)
{
    if (thread->call.is_futex && !thread->call.futex) {
        /* The address is not known. But a thread that waits for the GIL keeps waking, and one in a lock does not. */
        int keeps_waking = thread->has_run && (thread->effort < ASKING || thread->wants_gil);
        return keeps_waking && gils->count && gils->each[0].is_locked && !gil_held_by(gils, thread);
    }
    for (int i = 0; thread->call.is_futex && i < Py_MIN(process->interpreter_count, MOST_GILS); i++) {
        if (thread->call.futex - process->interpreters[i].gil < process->layout.gil_size) {
            thread->gil = i;
            return 1;
        }
    }
    return 0;
}

/* For a thread that is ready, and does not hold the GIL. */
static int
wants_gil(const Gil *gil, Thread *thread, long long now)
{
    if (!thread->has_run) {
        return thread->wants_gil;
    }
    if (thread->effort < ASKING) {
        /* Its turn on a CPU came to nothing, unless that turn has only just begun. */
        return thread->queues && (gil->is_locked || gil->had_waiters);
    }
    int never_had_it = !thread->held_gil && gil->switches == gil->switches_before;
    int could_have_had_it = !gil->is_locked && !gil->had_waiters;
    if (never_had_it || could_have_had_it) {
        thread->worked_without_gil_at = now;
    }
    /* One that only runs Python has been made to give the GIL up, and lost its CPU to the thread that it woke. */
    return thread->queues && now - thread->worked_without_gil_at > HABIT_LASTS;
}

void
find_gil_waiters(Gils *gils, Process *process, PyObject *threads, long long now)
{
    int has_taker[MOST_GILS] = {0};
    gils->ready_threads = 0;
    for (int i = 0; i < gils->count; i++) {
        gils->each[i].had_waiters = gils->each[i].waiters > 0;
        gils->each[i].waiters = 0;
        has_taker[i] = gils->each[i].is_locked;
    }
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(threads); i++) {
        Thread *thread = (Thread *)PyList_GET_ITEM(threads, i);
        int holds_gil = gil_held_by(gils, thread) != NULL;
        if (!thread->call.is_ready) {
            thread->wants_gil = thread->is_waiting_for_gil = sleeps_on_gil(gils, process, thread);
        }
        else {
            thread->wants_gil = !holds_gil && thread->gil < gils->count && wants_gil(&gils->each[thread->gil], thread, now);
            /* If the GIL is free, the first of those that want it lacks only a CPU. */
            thread->is_waiting_for_gil = thread->wants_gil && has_taker[thread->gil];
            has_taker[thread->gil] |= thread->wants_gil;
        }
        gils->ready_threads += thread->call.is_ready;
        thread->held_gil = holds_gil;
        gils->each[thread->gil].waiters += thread->is_waiting_for_gil;
    }
    for (int i = 0; i < gils->count; i++) {
        gils->each[i].switches_before = gils->each[i].switches;
    }
}
