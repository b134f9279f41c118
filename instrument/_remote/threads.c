/* Lists the interpreters of the other process and their threads, and checks that they point at each other. */
#include "reader.h"

#define MOST_STATES 8192

/* The lists are read into these, and become the process's only if they are whole. */
static Interpreter interpreters[MOST_INTERPRETERS];
static ThreadState states[MOST_STATES];

static int
copy_words(Process *process, Address *to, const Address *from, int count)
{
    struct iovec to_pieces[MOST_INTERPRETERS + 1], from_pieces[MOST_INTERPRETERS + 1];
    for (int i = 0; i < count; i++) {
        to_pieces[i] = (struct iovec){&to[i], sizeof(Address)};
        from_pieces[i] = (struct iovec){(void *)from[i], sizeof(Address)};
    }
    return copy_pieces(process, to_pieces, from_pieces, count);
}

/* The address of the newest interpreter. 0 if there is none, or the process runs another program by now. */
static Address
newest_interpreter(Process *process)
{
    const Layout *layout = &process->layout;
    enum { NEWEST, TYPE_OF_CODE_TYPE, COUNT };
    Address words[COUNT];
    Address from[] = {process->runtime + layout->runtime_interpreters, process->code_type + layout->object_type};
    return copy_words(process, words, from, COUNT) && words[TYPE_OF_CODE_TYPE] == process->type_type ? words[NEWEST] : 0;
}

/* Fills `interpreters`, oldest first, and returns their number. 0 unless the list leads to the main one. */
static int
read_interpreters(Process *process, Address address)
{
    const Layout *layout = &process->layout;
    enum { NEXT, ID, THREAD, GIL, COUNT };
    Address words[COUNT] = {0};
    int count = 0;
    for (; address; address = words[NEXT]) {
        Address from[] = {address + layout->interpreter_next, address + layout->interpreter_id,
                          address + layout->interpreter_threads, address + layout->interpreter_gil};
        if (count == MOST_INTERPRETERS || !copy_words(process, words, from, COUNT)) {
            return 0;
        }
        memmove(interpreters + 1, interpreters, count++ * sizeof *interpreters);
        interpreters[0] = (Interpreter){
            .address = address,
            .gil = layout->minor <= 11 ? process->runtime + layout->runtime_gil : words[GIL],
            .collecting = address + layout->interpreter_gc + layout->gc_collecting,
            .newest_thread = words[THREAD],
        };
    }
    return words[ID] == 0 ? count : 0;
}

/* Adds the states of one interpreter to the `count` in `states`, newest first, and returns the new count or -1. */
static int
read_states(Process *process, int interpreter, int count)
{
    const Layout *layout = &process->layout;
    Structure state;
    for (Address address = interpreters[interpreter].newest_thread; address; address = word_at(state, layout->thread_next)) {
        if (count == MOST_STATES || !copy(process, state, address, layout->thread_size)
            || word_at(state, layout->thread_interpreter) != interpreters[interpreter].address) {
            return -1;
        }
        states[count++] = (ThreadState){address, address, word_at(state, layout->thread_ident), interpreter};
    }
    return count;
}

/* Marks the states through which a thread of an older interpreter runs a subinterpreter's code. */
static void
find_guests(Process *process, int count)
{
    for (int i = 0; i < count; i++) {
        ThreadState *state = &states[i];
        for (int older = 0; !state->is_guest && states[older].interpreter < state->interpreter; older++) {
            if (states[older].ident == state->ident) {
                state->thread = states[older].thread;
                state->is_guest = 1;
            }
        }
        /* Up to 3.12 a subinterpreter keeps its first state, even after the thread that made it has ended. */
        int is_first = i == count - 1 || states[i + 1].interpreter != state->interpreter;
        state->is_guest |= process->layout.minor <= 12 && state->interpreter && is_first;
    }
}

static void *
duplicate(const void *items, size_t size)
{
    void *kept = PyMem_Malloc(size);
    return kept ? memcpy(kept, items, size) : PyErr_NoMemory();
}

void
forget_threads(Process *process)
{
    PyMem_Free(process->interpreters);
    PyMem_Free(process->states);
    process->interpreters = NULL;
    process->states = NULL;
    process->interpreter_count = process->state_count = 0;
}

int
list_threads(Process *process)
{
    Address newest = newest_interpreter(process);
    if (!newest) {
        errno = errno ? errno : EFAULT;
        PyErr_SetFromErrno(PyExc_OSError);
        return -1;
    }
    int interpreter_count = read_interpreters(process, newest), state_count = 0;
    for (int i = 0; i < interpreter_count && state_count >= 0; i++) {
        state_count = read_states(process, i, state_count);
    }
    if (!interpreter_count || state_count < 0) {
        return 0;
    }
    find_guests(process, state_count);
    forget_threads(process);
    if (!(process->interpreters = duplicate(interpreters, interpreter_count * sizeof *interpreters))
        || !(process->states = duplicate(states, state_count * sizeof *states))) {
        return -1;
    }
    process->interpreter_count = interpreter_count;
    process->state_count = state_count;
    return 1;
}

int
has_new_threads(Process *process)
{
    Address from[MOST_INTERPRETERS + 1], words[MOST_INTERPRETERS + 1];
    int count = process->interpreter_count;
    for (int i = 0; i < count; i++) {
        from[i] = process->interpreters[i].address + process->layout.interpreter_threads;
    }
    from[count] = process->runtime + process->layout.runtime_interpreters;
    if (!count || !copy_words(process, words, from, count + 1)) {
        return 1;
    }
    for (int i = 0; i < count; i++) {
        if (words[i] != process->interpreters[i].newest_thread) {
            return 1;
        }
    }
    return words[count] != process->interpreters[count - 1].address;
}

int
has_interpreter(Process *process, Address address)
{
    for (int i = 0; i < process->interpreter_count; i++) {
        if (process->interpreters[i].address == address) {
            return 1;
        }
    }
    return 0;
}

const ThreadState *
state_at(Process *process, Address address)
{
    for (int i = 0; i < process->state_count; i++) {
        if (process->states[i].address == address) {
            return &process->states[i];
        }
    }
    return NULL;
}

/* The thread on whose C stack that address lies. A thread's `ident` is the address of a block at the top of its stack.
 * Only the main thread's is elsewhere, and its stack lies above them all. */
static Address
thread_of_stack(Process *process, Address address)
{
    const ThreadState *nearest = NULL;
    Address main_thread = 0;
    for (int i = 0; i < process->state_count; i++) {
        const ThreadState *state = &process->states[i];
        if (!state->is_guest && state->ident > address && (!nearest || state->ident < nearest->ident)) {
            nearest = state;
        }
        main_thread = state->interpreter == 0 ? state->address : main_thread;
    }
    return nearest ? nearest->address : main_thread;
}

int
is_run_by(Process *process, ThreadState *guest, Address thread)
{
    /* Up to 3.12 any thread may borrow the state, which still names the thread that made it. But while it runs code, it
     * points into the C stack of the borrower. At other times it points into itself. */
    if (process->layout.minor <= 12) {
        Address cframe;
        if (!copy(process, &cframe, guest->address + process->layout.thread_cframe, sizeof cframe)
            || cframe - guest->address < NEAR) {
            return 0;
        }
        guest->thread = thread_of_stack(process, cframe);
    }
    return guest->thread == thread;
}
