/* Where one build of CPython keeps what the reader needs. tools/layouts.py says what each name means, and which versions
 * have it. One that a version lacks is 0.
 */
#ifndef INSTRUMENT_LAYOUT_H
#define INSTRUMENT_LAYOUT_H

/* Every value has a limit, which is checked when a layout is set. A structure that is copied whole therefore fits in a
 * buffer of its limit and one more word, whatever the other process claims. */
#define NEAR 512      /* An offset into a structure that is copied whole. */
#define FAR (1 << 24) /* An offset that is only ever added to an address in the other process. */
#define BIT 28
#define BYTE 255

typedef char Structure[NEAR + sizeof(void *)];

#define LAYOUT_FIELDS(FIELD) \
    FIELD(minor, BYTE) \
    FIELD(free_threaded, 1) \
    FIELD(runtime_interpreters, FAR) \
    FIELD(runtime_gil, FAR) \
    FIELD(interpreter_next, FAR) \
    FIELD(interpreter_id, FAR) \
    FIELD(interpreter_threads, FAR) \
    FIELD(interpreter_gil, FAR) \
    FIELD(interpreter_gc, FAR) \
    FIELD(gc_collecting, FAR) \
    FIELD(gil_size, NEAR) \
    FIELD(gil_locked, NEAR) \
    FIELD(gil_switches, NEAR) \
    FIELD(gil_last_holder, NEAR) \
    FIELD(thread_next, NEAR) \
    FIELD(thread_interpreter, NEAR) \
    FIELD(thread_ident, NEAR) \
    FIELD(thread_frame, NEAR) \
    FIELD(thread_cframe, NEAR) \
    FIELD(cframe_frame, FAR) \
    FIELD(thread_chunk, NEAR) \
    FIELD(thread_chunk_top, NEAR) \
    FIELD(thread_chunk_limit, NEAR) \
    FIELD(frame_size, NEAR) \
    FIELD(frame_previous, NEAR) \
    FIELD(frame_code, NEAR) \
    FIELD(frame_instruction, NEAR) \
    FIELD(frame_state, NEAR) \
    FIELD(frame_generator, NEAR) \
    FIELD(frame_is_entry, NEAR) \
    FIELD(frame_stack_top, NEAR) \
    FIELD(frame_owner, NEAR) \
    FIELD(frame_copy, NEAR) \
    FIELD(state_executing, BYTE) \
    FIELD(owner_generator, BYTE) \
    FIELD(owner_frame_object, BYTE) \
    FIELD(code_name, NEAR) \
    FIELD(code_qualified_name, NEAR) \
    FIELD(code_file, NEAR) \
    FIELD(code_lines, NEAR) \
    FIELD(code_first_line, NEAR) \
    FIELD(code_flags, NEAR) \
    FIELD(code_constants, NEAR) \
    FIELD(code_size, NEAR) \
    FIELD(code_first_traceable, NEAR) \
    FIELD(code_copies, NEAR) \
    FIELD(copies_entries, FAR) \
    FIELD(object_type, NEAR) \
    FIELD(object_length, NEAR) \
    FIELD(bytes_data, NEAR) \
    FIELD(text_length, NEAR) \
    FIELD(text_state, NEAR) \
    FIELD(text_kind_bit, BIT) \
    FIELD(text_compact_bit, BIT) \
    FIELD(text_ascii_bit, BIT) \
    FIELD(text_ascii_data, NEAR) \
    FIELD(text_data, FAR)

typedef struct {
#define DECLARE(name, limit) size_t name;
    LAYOUT_FIELDS(DECLARE)
#undef DECLARE
    size_t thread_size; /* As much of a thread's state as holds the fields above. */
} Layout;

#endif
