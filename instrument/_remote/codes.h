/* What is remembered of the other process's code objects, between codes.c and walk.c. */
#ifndef INSTRUMENT_CODES_H
#define INSTRUMENT_CODES_H

#include "reader.h"

#pragma GCC visibility push(hidden)

struct Code {
    Address address;
    uint64_t header, identity; /* Hashes of its header, and of its names and lines. */
    unsigned sightings, walk;
    int reused;      /* Its address has lately held another function. */
    int is_function; /* A module's code is freed as soon as it has run. */
    int first_line, first_instruction;
    Py_ssize_t instructions;
    Address copies; /* Of its bytecode, one for each thread of a free-threaded build. */
    PyObject *name, *file, *lines;
    PyObject *frames; /* By instruction, the tuple that Python gets. */
    PyObject *last_frame; /* Borrowed from those: an outer frame stays at one instruction for many samples. */
    int last_instruction;
};

/* Fills `codes` for the code objects at `addresses`, at most MOST_FRAMES, and returns 0 if one is no code object. They are
 * valid until the next call. Unless `all` is set, those that have long stayed the same are mostly not read again. */
int look_up_codes(Process *process, const Address *addresses, Code **codes, int count, int all);

/* A borrowed (name, file, line, first line). */
PyObject *frame_tuple(Process *process, Code *code, int instruction);

void forget_codes(Process *process);

#pragma GCC visibility pop

#endif
