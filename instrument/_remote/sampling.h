/* The sampling loop. It comes back to Python for a batch, a new thread, or a wait that has to be explained.
 *
 * rounds.c keeps the time, tracker.c decides which threads of a process to look at and what state each is in,
 * activity.c reads one thread's files in /proc, gil.c the GILs, and footprint.c the memory. All times are nanoseconds.
 */
#ifndef INSTRUMENT_SAMPLING_H
#define INSTRUMENT_SAMPLING_H

#include "reader.h"

#include <time.h>

#pragma GCC visibility push(hidden)

#define MICROSECOND 1000LL
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)

/* /proc/PID/task/TID/syscall has a number and eight words. */
#define LONGEST_CALL 192

/* What the kernel says of a thread. */
typedef struct {
    int is_ready;     /* It is on a CPU, or in the queue for one. */
    int is_futex;     /* It is blocked on one. */
    Address futex;    /* Which one, or 0 if that is not known. */
    int like_sem_wait; /* The call has the form that the C library's semaphores give it. */
    char text[LONGEST_CALL]; /* The raw system call. Empty if it is not known. */
} Call;

/* frames.pyi describes the fields that Python sees. */
typedef struct {
    PyObject_HEAD
    pid_t pid, native;
    Address address; /* Of its outermost thread state. */
    Address ident;   /* What `threading.get_ident()` gives in it. */
    int schedstat_file, syscall_file, stat_file;
    char is_gone;

    long long ran, waited;        /* Of its whole life: on a CPU, and in the queue for one. */
    long long turns;              /* How often it was given a CPU. */
    long long cpu_time;           /* The CPU that it has used since we met it. */
    long long effort;             /* And since the round before. */
    long long ran_at;             /* The latest round in which it was ready, or had run. */
    unsigned round;               /* The latest in which it was looked at. */
    int has_run;                  /* Since its stack was last read. */
    int queues;                   /* Lately it has had to wait for a CPU. */
    long long lately_ran, lately_waited;

    Call call;

    int gil;                /* The interpreter on whose GIL it was last seen waiting. At first, the main one. */
    int wants_gil;          /* It cannot go on without that. */
    int is_waiting_for_gil; /* And another thread has it, or is ahead. */
    int held_gil;           /* At the look before. */
    long long worked_without_gil_at;

    /* The latest blocking call that Python explained, the stack that made it, and the answer. */
    char explained[LONGEST_CALL];
    PyObject *explained_stack, *explanation;
    int is_native_wait;

    /* Where it was last seen blocked, in which call and with which stack, and how often it has come back to that call. */
    Place place;
    char call_at_place[LONGEST_CALL];
    PyObject *stack_at_place;
    unsigned returns;

    PyObject *look; /* The latest (stack, cause, holds_gil, in_native_code, detail), or NULL. */
} Thread;

#define MOST_GILS 16

/* One interpreter's GIL and collector. */
typedef struct {
    int is_locked, is_collecting;
    Address holder;                    /* The thread that has it, by its outermost state, or 0. */
    Address switches, switches_before; /* How often it has changed hands: by now, and by the round before. */
    int waiters, had_waiters;
} Gil;

typedef struct {
    Gil each[MOST_GILS];
    int count; /* 0 in a round in which they were not read. */
    int ready_threads;
} Gils;

/* A process's resident bytes, and its count of minor page faults. */
typedef struct {
    pid_t pid;
    int statm_file, stat_file;
    char counts_faults; /* That takes another read, so `faults` stays 0 unless this is set. */
    long long anonymous, shared, faults;
    long long not_anonymous; /* When `shared` was read. */
} Footprint;

typedef struct Tracker Tracker;

extern PyTypeObject ThreadType, TrackerType;

/* activity.c */

/* Returns the length, or -1. The text ends with a zero. */
ssize_t read_file(int file, char *text, size_t size);

/* Whether the kernel counts each thread's time. Some sandboxes do not. */
int kernel_keeps_counters(void);

/* Brings the counters up to date, and returns the CPU that the thread has used since they were last read. */
long long read_counters(Thread *thread);

/* Brings `call` up to date. Returns 1 if it has changed. */
int read_call(Thread *thread);

/* footprint.c */

void open_footprint(Footprint *footprint, pid_t pid);
void close_footprint(Footprint *footprint);

/* Brings it up to date. Returns 1 if it has changed. */
int read_footprint(Footprint *footprint);

/* By a signal or a debugger. Such a thread still shows the call that it was in. */
int is_stopped(Thread *thread);

/* gil.c */

/* Returns 0 if a GIL is held by a thread that is not listed. */
int read_gils(Gils *gils, Process *process);

/* Sets `is_waiting_for_gil` in each thread of a round's list, and counts each GIL's `waiters`. */
void find_gil_waiters(Gils *gils, Process *process, PyObject *threads, long long now);

/* The first that the thread holds, or NULL. */
const Gil *gil_held_by(const Gils *gils, const Thread *thread);

int is_collecting(const Gils *gils, Process *process, const Thread *thread);

/* tracker.c */

/* Looks at the process once. Returns -1 with a Python error. */
int visit(Tracker *tracker, long long now);

/* Whether its readings should be written at once: it has ended, or its memory soars. */
int is_urgent(Tracker *tracker);

/* rounds.c */

/* Adds the loop's types and functions to the module. Returns -1 with a Python error. */
int add_sampling(PyObject *module);

static inline long long
read_clock(clockid_t clock)
{
    struct timespec time;
    return clock_gettime(clock, &time) == 0 ? time.tv_sec * SECOND + time.tv_nsec : -1;
}

#pragma GCC visibility pop

#endif
