/* Turns the address of a code object and an instruction in it into a name, a file and a line, and remembers them. */
#include "codes.h"

#define MOST_PIECES 256
#define MOST_INSTRUCTIONS (1 << 24)
/* Of all processes together, at about 1 KiB each. Past this, each process keeps only its share. */
#define MOST_CODES 16384
/* A code object's names are read again until they have stayed the same this often, and now and then after that. */
#define TRUSTED_AFTER 8
/* Code at an address that has held other code has to stay the same for longer. */
#define TRUSTED_AFTER_REUSE 96
#define RECHECK_EVERY 128
/* A function that has lasted this many samples has even its header read only now and then. */
#define SETTLED_AFTER 32
#define GLANCE_EVERY 8
/* A module that has been out of sight for this many walks has most likely ended, so its names are read again. */
#define MODULE_AWAY 32

/* Tables of lines */

/* In 3.10 the table is pairs of bytes: a length of bytecode, and a step in lines or -128 for none. */
static int
line_in_pairs(const uint8_t *table, const uint8_t *end, unsigned line, int instruction)
{
    for (int reached = 0; table + 1 < end && reached <= instruction * 2; table += 2) {
        reached += table[0];
        line += table[1] == 128 ? 0 : (int8_t)table[1];
    }
    return (int)line;
}

enum { FORM_SAME_LINE = 10, FORM_TWO_LINES_ON = 12, FORM_NO_COLUMNS = 13, FORM_LONG = 14 };

/* From 3.11 an entry begins with a byte that has its top bit set, a form and a length. See CPython's InternalDocs. */
static int
line_in_entries(const uint8_t *table, const uint8_t *end, unsigned line, int instruction)
{
    for (int reached = 0; table < end && reached <= instruction;) {
        int form = *table >> 3 & 15;
        reached += (*table++ & 7) + 1;
        if (form == FORM_NO_COLUMNS || form == FORM_LONG) {
            unsigned step = 0;
            for (int shift = 0, more = 1; more && table < end && shift < 32; shift += 6) {
                more = *table & 64;
                step |= (unsigned)(*table++ & 63) << shift;
            }
            line += step & 1 ? -(step >> 1) : step >> 1;
        }
        else if (form >= FORM_SAME_LINE && form <= FORM_TWO_LINES_ON) {
            line += form - FORM_SAME_LINE;
        }
        while (table < end && !(*table & 128)) {
            table++;
        }
    }
    return (int)line;
}

PyObject *
frame_tuple(Process *process, Code *code, int instruction)
{
    if (code->last_frame && code->last_instruction == instruction) {
        return code->last_frame;
    }
    PyObject *key = PyLong_FromLong(instruction);
    PyObject *frame = key ? PyDict_GetItemWithError(code->frames, key) : NULL;
    if (key && !frame) {
        const uint8_t *table = (uint8_t *)PyBytes_AS_STRING(code->lines), *end = table + PyBytes_GET_SIZE(code->lines);
        int line = process->layout.minor == 10 ? line_in_pairs(table, end, code->first_line, instruction)
                                               : line_in_entries(table, end, code->first_line, instruction);
        PyObject *made = Py_BuildValue("OOii", code->name, code->file, line, code->first_line);
        frame = made && PyDict_SetItem(code->frames, key, made) == 0 ? made : NULL;
        Py_XDECREF(made);
    }
    Py_XDECREF(key);
    code->last_frame = frame;
    code->last_instruction = instruction;
    return frame;
}

/* Names */

/* `name` with its classes, as `qualified` gives them, but without the functions around those: "Model.fit" for
 * "build.<locals>.Model.fit". A name such as "<lambda>" stays as it is, and so does one that was changed on its own. */
static PyObject *
with_classes(PyObject *name, PyObject *qualified)
{
    Py_ssize_t length = PyUnicode_GET_LENGTH(qualified), dot = length - PyUnicode_GET_LENGTH(name) - 1;
    int is_extension = dot > 0 && PyUnicode_READ_CHAR(qualified, dot) == '.'
                       && PyUnicode_Tailmatch(qualified, name, 0, length, 1) == 1;
    if (!is_extension || !PyUnicode_IsIdentifier(name)) {
        return Py_NewRef(name);
    }
    Py_ssize_t end_of_locals = PyUnicode_FindChar(qualified, '>', 0, dot, -1);
    return PyUnicode_Substring(qualified, end_of_locals < 0 ? 0 : end_of_locals + sizeof ">." - 1, length);
}

static PyObject *
copy_name(Process *process, const char *object)
{
    const Layout *layout = &process->layout;
    Address name_at = word_at(object, layout->code_name), qualified_at = word_at(object, layout->code_qualified_name);
    PyObject *name = copy_text(process, name_at);
    if (!name || !layout->code_qualified_name || qualified_at == name_at) {
        return name;
    }
    PyObject *qualified = copy_text(process, qualified_at);
    PyObject *whole = qualified ? with_classes(name, qualified) : NULL;
    Py_DECREF(name);
    Py_XDECREF(qualified);
    return whole;
}

/* The table of code objects */

static int processes_with_codes, codes_of_all;

static void
empty_code(Code *code)
{
    Py_CLEAR(code->name);
    Py_CLEAR(code->file);
    Py_CLEAR(code->lines);
    Py_CLEAR(code->frames);
    code->last_frame = NULL;
}

void
forget_codes(Process *process)
{
    processes_with_codes -= process->code_count > 0;
    for (int i = 0; process->code_count && i < CODE_SLOTS; i++) {
        if (process->codes[i]) {
            empty_code(process->codes[i]);
            PyMem_Free(process->codes[i]);
            process->codes[i] = NULL;
            process->code_count--;
            codes_of_all--;
        }
    }
}

/* The table always has a free slot: it is emptied before a walk that could fill it. */
static Code *
code_at(Process *process, Address address)
{
    size_t slot = mix(0, address) % CODE_SLOTS;
    while (process->codes[slot] && process->codes[slot]->address != address) {
        slot = (slot + 1) % CODE_SLOTS;
    }
    if (!process->codes[slot] && (process->codes[slot] = PyMem_Calloc(1, sizeof(Code)))) {
        process->codes[slot]->address = address;
        processes_with_codes += process->code_count == 0;
        process->code_count++;
        codes_of_all++;
    }
    return process->codes[slot];
}

static int
load_code(Process *process, Code *code, const char *object)
{
    const Layout *layout = &process->layout;
    Code fresh = {.first_line = int_at(object, layout->code_first_line)};
    int whole = (fresh.name = copy_name(process, object))
                && (fresh.file = copy_text(process, word_at(object, layout->code_file)))
                && (fresh.lines = copy_bytes(process, word_at(object, layout->code_lines)))
                && (fresh.frames = PyDict_New());
    if (whole) {
        fresh.identity = mix(mix(fresh.first_line, PyObject_Hash(fresh.name)), PyObject_Hash(fresh.file));
        fresh.identity = mix(fresh.identity, PyObject_Hash(fresh.lines));
    }
    if (whole && (!code->name || fresh.identity != code->identity)) {
        fresh.address = code->address;
        fresh.walk = code->walk;
        fresh.reused = code->name != NULL;
        empty_code(code);
        *code = fresh;
    }
    else {
        empty_code(&fresh);
    }
    return whole;
}

/* A freed code object's address is soon another's, often with its names at the same addresses too. */
static int
refresh_code(Process *process, Code *code, const char *object)
{
    const Layout *layout = &process->layout;
    if (word_at(object, layout->object_type) != process->code_type) {
        return 0;
    }
    uint64_t header = mix(int_at(object, layout->code_first_line), word_at(object, layout->code_name));
    header = mix(mix(header, word_at(object, layout->code_file)), word_at(object, layout->code_lines));
    header = mix(header, word_at(object, layout->code_constants));
    int trusted = code->name && header == code->header && !code->reused && code->sightings >= TRUSTED_AFTER;
    if ((!trusted || code->sightings % RECHECK_EVERY == 0) && !load_code(process, code, object)) {
        return 0;
    }
    code->header = header;
    code->sightings++;
    code->reused &= code->sightings < TRUSTED_AFTER_REUSE;
    code->is_function = int_at(object, layout->code_flags) & CO_OPTIMIZED;
    if (layout->minor == 10) {
        /* Its bytecode is another object, which is not worth a read. */
        code->instructions = MOST_INSTRUCTIONS;
        code->first_instruction = -1;
    }
    else {
        code->instructions = Py_MIN((Py_ssize_t)word_at(object, layout->object_length), MOST_INSTRUCTIONS);
        code->first_instruction = int_at(object, layout->code_first_traceable);
    }
    code->copies = word_at(object, layout->code_copies) + layout->copies_entries;
    return 1;
}

static int
refresh_codes(Process *process, Code **codes, int count)
{
    /* Packed as tightly as they are long, to touch few lines of the cache. */
    static char objects[MOST_PIECES * sizeof(Structure)];
    struct iovec to[MOST_PIECES], from[MOST_PIECES];
    size_t size = process->layout.code_size;
    for (int i = 0; i < count; i++) {
        to[i] = (struct iovec){objects + i * size, size};
        from[i] = (struct iovec){(void *)codes[i]->address, size};
    }
    if (count && !copy_pieces(process, to, from, count)) {
        return 0;
    }
    for (int i = count - 1; i >= 0; i--) {
        if (!refresh_code(process, codes[i], to[i].iov_base)) {
            return 0;
        }
    }
    return 1;
}

/* Notes that this walk has met the code, and says whether its header must be read. */
static int
is_due(Process *process, Code *code, int all)
{
    int repeated = code->name && code->walk == process->walk;
    int settled = code->is_function && !code->reused && code->sightings >= SETTLED_AFTER;
    if (!code->is_function && process->walk - code->walk > MODULE_AWAY) {
        code->sightings = 0;
    }
    code->walk = process->walk;
    if (!repeated && settled && !all && code->sightings % GLANCE_EVERY) {
        code->sightings++;
        return 0;
    }
    return !repeated;
}

int
look_up_codes(Process *process, const Address *addresses, Code **codes, int count, int all)
{
    int over_its_share = codes_of_all > MOST_CODES && process->code_count > count + MOST_CODES / processes_with_codes;
    if (over_its_share || process->code_count + count > CODE_SLOTS * 3 / 4) {
        forget_codes(process);
    }
    process->walk++;
    Code *due[MOST_PIECES];
    int due_count = 0;
    for (int i = 0; i < count; i++) {
        if (!(codes[i] = code_at(process, addresses[i]))) {
            return 0;
        }
        if (is_due(process, codes[i], all)) {
            due[due_count++] = codes[i];
        }
        if (due_count == MOST_PIECES) {
            if (!refresh_codes(process, due, due_count)) {
                return 0;
            }
            due_count = 0;
        }
    }
    return refresh_codes(process, due, due_count);
}
