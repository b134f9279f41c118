/* Walks the frames of one thread.
 *
 * The thread runs on while it is read, so a copy can mix two moments. Three things keep such stacks out:
 * a frame that has returned is told by its marker, each instruction must lie inside its code, and a call from one
 * line to one function is believed only once several walks in a row have shown it.
 */
#include "codes.h"

#define WINDOW (32 << 10)
#define PAGE 4096
#define TRIES 8
#define CALL_SLOTS (1 << 15)
/* From 3.14 the low bits of a frame's pointer to its code say how the reference is counted. */
#define TAG_BITS ((Address)3)

typedef struct {
    Address address; /* Its own. */
    Address code, previous, instruction;
    int copy;             /* Which thread's copy of the bytecode it runs; 0 is the code's own. */
    char executing;       /* It runs its own instructions, or C. A frame that has returned never has this mark. */
    char may_have_callee; /* One that it called directly, just above it in the chunk. */
    char called_from_c;
    char shim; /* It stands for a call from C, and has no code. */
    char generator;
    char may_be_outermost;
} Frame;

typedef struct {
    Address start;
    size_t size;
    char bytes[WINDOW + sizeof(Structure)];
} Window;

typedef struct {
    Address top_at, top; /* Where the thread keeps the address of its innermost frame, and that address. */
    int depth;
    int cut;      /* It goes on beyond its outermost frame. */
    int doubtful; /* No frame at its inner end is executing: it is between two frames, or those have returned. */
    Frame frames[MOST_FRAMES]; /* Outermost first. */
} Walk;

/* The sampler has one thread, and no function here lets another run. */
static Window chunk, page;
static struct {
    Address address;
    Structure bytes;
} shims[MOST_SHIMS];
static int shim_count;
static Walk first, again;
static Code *codes[MOST_FRAMES];
static int instructions[MOST_FRAMES];
static uint64_t calls[MOST_FRAMES], believed[CALL_SLOTS];

/* One frame */

/* From 3.11 a thread's frames are stacked in chunks. Before that they are objects on the heap. */
static int
frames_lie_together(Process *process)
{
    return process->layout.minor >= 11;
}

/* In 3.10 a callee always goes through C, and an instruction is given by its index. */
static Frame
parse_frame_object(const Layout *layout, const char *raw)
{
    int executing = (uint8_t)raw[layout->frame_state] == layout->state_executing;
    return (Frame){
        .code = word_at(raw, layout->frame_code),
        .previous = word_at(raw, layout->frame_previous),
        .instruction = (Address)int_at(raw, layout->frame_instruction) * 2,
        .executing = executing,
        .called_from_c = 1,
        .may_be_outermost = executing && !word_at(raw, layout->frame_generator),
    };
}

static Frame
parse_frame(const Layout *layout, const char *raw)
{
    if (layout->minor == 10) {
        return parse_frame_object(layout, raw);
    }
    uint8_t owner = raw[layout->frame_owner];
    Frame frame = {
        .code = word_at(raw, layout->frame_code) & ~TAG_BITS,
        .previous = word_at(raw, layout->frame_previous),
        .instruction = word_at(raw, layout->frame_instruction),
        .copy = layout->frame_copy ? int_at(raw, layout->frame_copy) : 0,
        .generator = owner == layout->owner_generator,
    };
    if (layout->minor == 11) {
        frame.called_from_c = raw[layout->frame_is_entry] != 0;
        frame.may_be_outermost = frame.called_from_c && !frame.generator;
    }
    else {
        frame.shim = frame.called_from_c = frame.may_be_outermost = owner > layout->owner_frame_object;
    }
    if (layout->minor <= 13) {
        /* The top of its values is written back when it calls Python directly, and when it returns. */
        frame.executing = int_at(raw, layout->frame_stack_top) == -1;
        frame.may_have_callee = !frame.executing;
    }
    else {
        /* Its code is cleared when it returns. */
        frame.executing = frame.may_have_callee = frame.code != 0;
    }
    return frame;
}

static int
frame_in(Process *process, Window *window, Address address, Frame *frame)
{
    size_t size = process->layout.frame_size;
    if (window->size < size || address - window->start > window->size - size) {
        return 0;
    }
    *frame = parse_frame(&process->layout, window->bytes + (address - window->start));
    frame->address = address;
    return 1;
}

static int
frame_at(Process *process, Address address, Frame *frame)
{
    if (frame_in(process, &chunk, address, frame) || frame_in(process, &page, address, frame)) {
        return 1;
    }
    for (int i = 0; i < shim_count; i++) {
        if (shims[i].address == address) {
            *frame = parse_frame(&process->layout, shims[i].bytes);
            frame->address = address;
            return 1;
        }
    }
    /* Callers tend to lie just below, in an earlier chunk. */
    page.start = frames_lie_together(process) ? address - address % PAGE : address;
    page.size = address - page.start + process->layout.frame_size;
    return copy(process, page.bytes, page.start, page.size) && frame_in(process, &page, address, frame);
}

/* The index of the frame's instruction in its code. Returns 0 if it lies outside. */
static int
find_instruction(Process *process, const Frame *frame, const Code *code, int *instruction)
{
    Address bytecode = process->layout.minor == 10 ? 0 : frame->code + process->layout.code_size;
    if (frame->copy && !copy(process, &bytecode, code->copies + frame->copy * sizeof bytecode, sizeof bytecode)) {
        return 0;
    }
    intptr_t index = (intptr_t)(frame->instruction - bytecode) / 2;
    *instruction = (int)index;
    return index >= -1 && index < code->instructions;
}

PyObject *
lone_frame(Process *process, Address address)
{
    Structure raw = {0};
    if (!copy(process, raw, address, process->layout.frame_size)) {
        Py_RETURN_NONE;
    }
    Frame frame = parse_frame(&process->layout, raw);
    Code *code;
    int instruction;
    /* An instruction outside the code may mean that the address holds other code by now. */
    for (int all = 0; all <= 1 && !frame.shim && !PyErr_Occurred(); all++) {
        if (look_up_codes(process, &frame.code, &code, 1, all) && find_instruction(process, &frame, code, &instruction)) {
            return Py_XNewRef(frame_tuple(process, code, instruction));
        }
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* One walk */

/* Copies the chunk that holds the thread's inner frames, along with the address of the innermost. */
static int
copy_top(Process *process, Address thread, Walk *walk)
{
    const Layout *layout = &process->layout;
    Structure state;
    chunk.size = page.size = 0;
    shim_count = process->shims_of == thread ? process->shim_count : 0;
    process->shims_of = thread;
    process->shim_count = 0;
    if (!copy(process, state, thread, layout->thread_size)
        || !has_interpreter(process, word_at(state, layout->thread_interpreter))) {
        return 0;
    }
    if (!frames_lie_together(process)) {
        walk->top_at = thread + layout->thread_frame;
        walk->top = word_at(state, layout->thread_frame);
        return 1;
    }
    walk->top_at = layout->minor <= 12 ? word_at(state, layout->thread_cframe) + layout->cframe_frame
                                       : thread + layout->thread_frame;
    Address end = Py_MIN(word_at(state, layout->thread_chunk_top) + 1024, word_at(state, layout->thread_chunk_limit));
    chunk.size = Py_MIN(end - word_at(state, layout->thread_chunk), WINDOW);
    chunk.start = end - chunk.size;
    struct iovec to[2 + MOST_SHIMS] = {{&walk->top, sizeof(Address)}, {chunk.bytes, chunk.size}};
    struct iovec from[2 + MOST_SHIMS] = {{(void *)walk->top_at, sizeof(Address)}, {(void *)chunk.start, chunk.size}};
    for (int i = 0; i < shim_count; i++) {
        shims[i].address = process->shims[i];
        to[2 + i] = (struct iovec){shims[i].bytes, layout->frame_size};
        from[2 + i] = (struct iovec){(void *)shims[i].address, layout->frame_size};
    }
    return copy_pieces(process, to, from, 2 + shim_count);
}

/* The innermost executing frame that was called since the address of `top` was read. Else short calls would be
 * seen only if they lasted through both reads. */
static Address
newest_callee(Process *process, Address top)
{
    Frame frame, callee;
    Address newest = top;
    for (int level = 0; level < 8 && frame_in(process, &chunk, top, &frame) && frame.may_have_callee; level++) {
        Address at = top + process->layout.frame_size;
        while (frame_in(process, &chunk, at, &callee) && callee.previous != top) {
            at += sizeof(Address);
        }
        if (!frame_in(process, &chunk, at, &callee) || !callee.code) {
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
    int from_c = 0, executing = 0, steps = 0;
    if (!copy_top(process, thread, walk)) {
        return 0;
    }
    address = running ? newest_callee(process, walk->top) : walk->top;
    walk->depth = 0;
    while (address && walk->depth < MOST_FRAMES) {
        steps++;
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
        else if (process->shim_count < MOST_SHIMS) {
            process->shims[process->shim_count++] = frame.address;
        }
        from_c = frame.called_from_c;
    }
    /* From 3.15 every thread begins with one shim, which is all that it has outside Python. */
    int is_outside_python = !steps || (steps == 1 && frame.shim && process->layout.minor >= 15);
    /* A generator that has yielded has no caller any more. */
    if (!address && !is_outside_python && !(walk->depth && frame.may_be_outermost)) {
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

/* Fills `codes`, `instructions` and `calls` for the frames of `walk`. */
static int
resolve(Process *process, Walk *walk, int all)
{
    static Address addresses[MOST_FRAMES];
    for (int i = 0; i < walk->depth; i++) {
        addresses[i] = walk->frames[i].code;
    }
    if (!look_up_codes(process, addresses, codes, walk->depth, all)) {
        return 0;
    }
    for (int i = 0; i < walk->depth; i++) {
        if (!find_instruction(process, &walk->frames[i], codes[i], &instructions[i])) {
            return 0;
        }
        calls[i] = mix(i ? mix(codes[i - 1]->identity, instructions[i - 1]) : 0, codes[i]->identity);
    }
    return 1;
}

/* Believing a walk */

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
    /* Frames that are copied one by one tear more often, and in a steady loop each time alike. */
    int rounds = frames_lie_together(process) ? 2 : 4;
    int agreed = first.depth;
    for (int round = 0, failures = 0; round < rounds && agreed;) {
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

/* Stacks */

static PyObject *
stack_of_state(Process *process, Address state, int running)
{
    static PyObject *cut_frame, *found[MOST_FRAMES + 1];
    int depth = -1, count = 0;
    for (int i = 0; i < TRIES && depth < 0 && !PyErr_Occurred(); i++) {
        depth = read_stack(process, state, running);
    }
    if (depth < 0) {
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    if (first.cut) {
        cut_frame = cut_frame ? cut_frame : Py_BuildValue("ssii", "…", "<deeper>", 0, 0);
        if (!(found[count++] = cut_frame)) {
            return NULL;
        }
    }
    for (int i = 0; i < depth; i++) {
        /* As in a traceback, a frame that has yet to begin is left out. */
        int begun = first.frames[i].generator || instructions[i] >= codes[i]->first_instruction;
        if (begun && !(found[count++] = frame_tuple(process, codes[i], instructions[i]))) {
            return NULL;
        }
    }
    PyObject *stack = PyTuple_New(count);
    for (int i = 0; stack && i < count; i++) {
        PyTuple_SET_ITEM(stack, i, Py_NewRef(found[i]));
    }
    return stack;
}

static int
is_stack(PyObject *result)
{
    return result && result != Py_None;
}

/* The frames that the thread has in subinterpreters that it has entered, older interpreters first. */
static PyObject *
frames_as_guest(Process *process, Address thread, int running)
{
    PyObject *frames = PyTuple_New(0);
    for (int i = 0; frames && i < process->state_count && PyTuple_GET_SIZE(frames) < MOST_FRAMES; i++) {
        ThreadState *state = &process->states[i];
        if (state->is_guest && is_run_by(process, state, thread)) {
            /* A state that cannot be read has been deleted, as happens when the thread leaves that interpreter. */
            PyObject *inner = stack_of_state(process, state->address, running);
            if (inner != Py_None) {
                Py_SETREF(frames, inner ? PySequence_Concat(frames, inner) : NULL);
            }
            Py_XDECREF(inner);
        }
    }
    return frames;
}

PyObject *
stack_of(Process *process, Address thread, int running)
{
    PyObject *outer = stack_of_state(process, thread, running);
    if (process->interpreter_count == 1 || !is_stack(outer)) {
        return outer;
    }
    PyObject *inner = frames_as_guest(process, thread, running);
    if (!inner) {
        Py_CLEAR(outer);
    }
    else if (PyTuple_GET_SIZE(inner)) {
        /* The two parts belong together only if the outer one has stood still meanwhile. */
        PyObject *later = stack_of_state(process, thread, running);
        int has_stood = is_stack(later) && PyObject_RichCompareBool(outer, later, Py_EQ) == 1;
        Py_SETREF(outer, has_stood ? PySequence_Concat(outer, inner) : Py_XNewRef(later));
        Py_XDECREF(later);
    }
    Py_XDECREF(inner);
    return outer;
}

/* Telling that a thread is where it was */

static uint64_t
mix_frame(uint64_t hash, const Frame *frame)
{
    return mix(mix(mix(mix(hash, frame->code), frame->instruction), frame->previous), frame->executing);
}

void
mark_place(Process *process, Place *place)
{
    place->depth = 0;
    if (process->interpreter_count > 1 || first.cut || first.depth > DEEPEST_PLACE || believed_depth(first.depth) < first.depth) {
        return;
    }
    place->top_at = first.top_at;
    place->top = first.top;
    place->hash = 0;
    for (int i = 0; i < first.depth; i++) {
        place->frames[i] = first.frames[i].address;
        place->hash = mix_frame(place->hash, &first.frames[i]);
    }
    place->depth = first.depth;
}

int
is_at_place(Process *process, const Place *place, int checks_top)
{
    Address top = place->top;
    struct iovec to[DEEPEST_PLACE + 1], from[DEEPEST_PLACE + 1];
    to[0] = (struct iovec){&top, sizeof top};
    from[0] = (struct iovec){(void *)place->top_at, sizeof top};
    const char *copies[DEEPEST_PLACE];
    size_t size = process->layout.frame_size, used = 0;
    int last = 0;
    for (int i = 0; i < place->depth; i++) {
        /* A frame that lies just above its caller is copied in the same piece. */
        size_t gap = place->frames[i] - ((Address)from[last].iov_base + from[last].iov_len);
        if (!last || gap > PAGE / 2) {
            gap = 0;
            last++;
            to[last] = (struct iovec){chunk.bytes + used, 0};
            from[last] = (struct iovec){(void *)place->frames[i], 0};
        }
        if (used + gap + size > WINDOW) {
            return 0;
        }
        copies[i] = chunk.bytes + used + gap;
        used += gap + size;
        to[last].iov_len = from[last].iov_len += gap + size;
    }
    int skipped = !checks_top;
    if (!place->depth || process->interpreter_count > 1 || !copy_pieces(process, to + skipped, from + skipped, last + 1 - skipped)) {
        return 0;
    }
    uint64_t hash = 0;
    for (int i = 0; i < place->depth; i++) {
        Frame frame = parse_frame(&process->layout, copies[i]);
        hash = mix_frame(hash, &frame);
    }
    return hash == place->hash && top == place->top;
}
