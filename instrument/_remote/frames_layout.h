/* All that differs between versions of CPython, for frames.c. */

#if PY_VERSION_HEX >= 0x030F0000
#error "The stack reader knows CPython 3.10 to 3.14."
#elif PY_VERSION_HEX >= 0x030E0000
#include "internal/pycore_interpframe.h"
#elif PY_VERSION_HEX >= 0x030B0000
#include "internal/pycore_frame.h"
#else
#include "frameobject.h"
#endif

/* An address in the other process. */
typedef uintptr_t Address;

typedef struct {
    Address code, previous, instruction;
    int copy;             /* Which thread's copy of the bytecode it runs; 0 is the code's own. */
    char executing;       /* It runs its own instructions, or C. A frame that has returned never has this mark. */
    char may_have_callee; /* One that it called directly, just above it in the chunk. */
    char called_from_c;
    char shim; /* It stands for a call from C, and has no code. */
    char generator;
    char may_be_outermost;
} Frame;

#if PY_VERSION_HEX < 0x030B0000

/* Frames are objects on the heap. A callee always goes through C, and an instruction is given by its index. */
typedef PyFrameObject RawFrame;
#define FRAME_SIZE offsetof(RawFrame, f_blockstack)
#define FRAMES_LIE_TOGETHER 0
#define FIRST_THREAD tstate_head
#define BYTECODE(code) 0
#define INSTRUCTIONS(object) (1 << 24)
#define FIRST_INSTRUCTION(object) (-1)

static Frame
parse_frame(RawFrame *raw)
{
    return (Frame){
        .code = (Address)raw->f_code,
        .previous = (Address)raw->f_back,
        .instruction = (Address)raw->f_lasti * 2,
        .executing = raw->f_state == FRAME_EXECUTING,
        .called_from_c = 1,
        .may_be_outermost = raw->f_state == FRAME_EXECUTING && !raw->f_gen,
    };
}

/* The table is pairs of bytes: a length of bytecode, and a step in lines or -128 for none. */
static int
line_of(const uint8_t *table, const uint8_t *end, unsigned line, int instruction)
{
    for (int reached = 0; table + 1 < end && reached <= instruction * 2; table += 2) {
        reached += table[0];
        line += table[1] == 128 ? 0 : (int8_t)table[1];
    }
    return (int)line;
}

#else

typedef _PyInterpreterFrame RawFrame;
#define FRAME_SIZE offsetof(RawFrame, localsplus)
#define FRAMES_LIE_TOGETHER 1
#define FIRST_THREAD threads.head
#define BYTECODE(code) ((code) + offsetof(PyCodeObject, co_code_adaptive))
#define INSTRUCTIONS(object) Py_MIN((object)->ob_base.ob_size, 1 << 24)
#define FIRST_INSTRUCTION(object) ((object)->_co_firsttraceable)

#if PY_VERSION_HEX < 0x030D0000
#define TOP_FRAME_AT(thread, state) ((Address)(state).cframe + offsetof(_PyCFrame, current_frame))
#else
#define TOP_FRAME_AT(thread, state) ((thread) + offsetof(PyThreadState, current_frame))
#endif

static Frame
parse_frame(RawFrame *raw)
{
    Frame frame = {.previous = (Address)raw->previous, .generator = raw->owner == FRAME_OWNED_BY_GENERATOR};
#if PY_VERSION_HEX < 0x030C0000
    frame.called_from_c = raw->is_entry;
    frame.may_be_outermost = raw->is_entry && !frame.generator;
#else
    frame.shim = frame.called_from_c = frame.may_be_outermost = raw->owner > FRAME_OWNED_BY_FRAME_OBJECT;
#endif
#if PY_VERSION_HEX < 0x030D0000
    frame.code = (Address)raw->f_code;
    frame.instruction = (Address)raw->prev_instr;
#elif PY_VERSION_HEX < 0x030E0000
    frame.code = (Address)raw->f_executable;
    frame.instruction = (Address)raw->instr_ptr;
#else
    frame.code = raw->f_executable.bits & ~(Address)3;
    frame.instruction = (Address)raw->instr_ptr;
#endif
#if PY_VERSION_HEX < 0x030E0000
    /* The top of its values is written back when it calls Python directly, and when it returns. */
    frame.executing = raw->stacktop == -1;
    frame.may_have_callee = !frame.executing;
#else
    /* Its code is cleared when it returns. */
    frame.executing = frame.may_have_callee = frame.code != 0;
#endif
#ifdef Py_GIL_DISABLED
    frame.copy = raw->tlbc_index;
#endif
    return frame;
}

/* An entry begins with a byte that has its top bit set, a form and a length. See CPython's InternalDocs. */
static int
line_of(const uint8_t *table, const uint8_t *end, unsigned line, int instruction)
{
    for (int reached = 0; table < end && reached <= instruction;) {
        int form = *table >> 3 & 15;
        reached += (*table++ & 7) + 1;
        if (form == PY_CODE_LOCATION_INFO_NO_COLUMNS || form == PY_CODE_LOCATION_INFO_LONG) {
            unsigned step = 0;
            for (int shift = 0, more = 1; more && table < end && shift < 32; shift += 6) {
                more = *table & 64;
                step |= (unsigned)(*table++ & 63) << shift;
            }
            line += step & 1 ? -(step >> 1) : step >> 1;
        }
        else if (form >= PY_CODE_LOCATION_INFO_ONE_LINE0 && form <= PY_CODE_LOCATION_INFO_ONE_LINE2) {
            line += form - PY_CODE_LOCATION_INFO_ONE_LINE0;
        }
        while (table < end && !(*table & 128)) {
            table++;
        }
    }
    return (int)line;
}

#endif

#ifdef Py_GIL_DISABLED
#define BYTECODE_COPIES(object) ((Address)(object)->co_tlbc + offsetof(_PyCodeArray, entries))
#else
#define BYTECODE_COPIES(object) 0
#endif
