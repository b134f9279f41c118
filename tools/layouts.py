"""Generates `instrument/_remote/layouts.py` from the headers of real interpreters.

    python tools/layouts.py [PYTHON ...]

It needs a C compiler and one Python of each minor version. By default it takes the one that runs it and those that
`.ci/components.sh` installs. A version's free-threaded layout comes from the same headers.

To read something new, add a row to `FIELDS` and run this. For the C code to see it, also name it in `layout.h`. For a
new version of CPython, raise `NEWEST`, and run this and `tests/stacks/test_layouts.py`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "instrument/_remote/layouts.py"
OLDEST, NEWEST = 10, 15
FIRST_FREE_THREADED = FIRST_TO_PUBLISH = 13


class Field(NamedTuple):
    """One value of a layout. A name may have several rows, for different versions."""

    name: str
    value: str
    """A C expression."""
    since: int = OLDEST
    until: int = NEWEST
    published: str | None = None
    """The member of `_Py_DebugOffsets` in which a process states this value itself."""
    only_free_threaded: bool = False


def at(structure, member):
    return f"offsetof({structure}, {member})"


RUNTIME, INTERPRETER, THREAD = "_PyRuntimeState", "PyInterpreterState", "PyThreadState"
GIL, FRAME, CODE = "struct _gil_runtime_state", "_PyInterpreterFrame", "PyCodeObject"

FIELDS = [
    Field("minor", "PY_MINOR_VERSION"),
    Field("free_threaded", "FREE_THREADED", published="free_threaded"),
    # The interpreters are a list, newest first, and so are the states of each one's threads.
    Field("runtime_interpreters", at(RUNTIME, "interpreters.head"), published="runtime_state.interpreters_head"),
    Field("interpreter_next", at(INTERPRETER, "next"), published="interpreter_state.next"),
    Field("interpreter_id", at(INTERPRETER, "id"), published="interpreter_state.id"),
    Field("interpreter_threads", at(INTERPRETER, "tstate_head"), until=10),
    Field("interpreter_threads", at(INTERPRETER, "threads.head"), 11, published="interpreter_state.threads_head"),
    Field("interpreter_gc", at(INTERPRETER, "gc"), published="interpreter_state.gc"),
    Field("gc_collecting", at("struct _gc_runtime_state", "collecting"), published="gc.collecting"),
    # Up to 3.11 the one GIL lies in the runtime. From 3.12 each interpreter points to its own, or to a shared one.
    Field("runtime_gil", at(RUNTIME, "ceval.gil"), until=11),
    Field("interpreter_gil", at(INTERPRETER, "ceval.gil"), 12, published="interpreter_state.ceval_gil"),
    Field("gil_size", f"sizeof({GIL})"),
    Field("gil_locked", at(GIL, "locked")),
    Field("gil_switches", at(GIL, "switch_number")),
    Field("gil_last_holder", at(GIL, "last_holder")),
    Field("thread_next", at(THREAD, "next"), published="thread_state.next"),
    Field("thread_interpreter", at(THREAD, "interp"), published="thread_state.interp"),
    Field("thread_ident", at(THREAD, "thread_id"), published="thread_state.thread_id"),
    # The innermost frame. 3.11 and 3.12 keep its address on the C stack, in the "cframe".
    Field("thread_frame", at(THREAD, "frame"), until=10),
    Field("thread_frame", at(THREAD, "current_frame"), 13, published="thread_state.current_frame"),
    Field("thread_cframe", at(THREAD, "cframe"), until=12),
    Field("cframe_frame", at("_PyCFrame", "current_frame"), 11, 12),
    # The chunk of memory in which the inner frames are stacked.
    Field("thread_chunk", at(THREAD, "datastack_chunk"), 11, published="thread_state.datastack_chunk"),
    Field("thread_chunk_top", at(THREAD, "datastack_top"), 11),
    Field("thread_chunk_limit", at(THREAD, "datastack_limit"), 11),
    # In 3.10 a frame is an object. A frame's size is that of the part before its variables.
    Field("frame_size", at("PyFrameObject", "f_blockstack"), until=10),
    Field("frame_size", at(FRAME, "localsplus"), 11, published="interpreter_frame.localsplus"),
    Field("frame_previous", at("PyFrameObject", "f_back"), until=10),
    Field("frame_previous", at(FRAME, "previous"), 11, published="interpreter_frame.previous"),
    Field("frame_code", at("PyFrameObject", "f_code"), until=10),
    Field("frame_code", at(FRAME, "f_code"), 11, 12),
    Field("frame_code", at(FRAME, "f_executable"), 13, published="interpreter_frame.executable"),
    Field("frame_instruction", at("PyFrameObject", "f_lasti"), until=10),
    Field("frame_instruction", at(FRAME, "prev_instr"), 11, 12),
    Field("frame_instruction", at(FRAME, "instr_ptr"), 13, published="interpreter_frame.instr_ptr"),
    Field("frame_state", at("PyFrameObject", "f_state"), until=10),
    Field("frame_generator", at("PyFrameObject", "f_gen"), until=10),
    Field("frame_is_entry", at(FRAME, "is_entry"), 11, 11),
    Field("frame_stack_top", at(FRAME, "stacktop"), 11, 13),
    Field("frame_owner", at(FRAME, "owner"), 11, published="interpreter_frame.owner"),
    Field("state_executing", "FRAME_EXECUTING", until=10),
    Field("owner_generator", "FRAME_OWNED_BY_GENERATOR", 11),
    Field("owner_frame_object", "FRAME_OWNED_BY_FRAME_OBJECT", 11),
    # Without the GIL, each thread may run its own copy of a function's bytecode.
    Field("frame_copy", at(FRAME, "tlbc_index"), 14, published="interpreter_frame.tlbc_index", only_free_threaded=True),
    Field("code_copies", at(CODE, "co_tlbc"), 14, published="code_object.co_tlbc", only_free_threaded=True),
    Field("copies_entries", at("_PyCodeArray", "entries"), 14, only_free_threaded=True),
    Field("code_name", at(CODE, "co_name"), published="code_object.name"),
    Field("code_qualified_name", at(CODE, "co_qualname"), 11, published="code_object.qualname"),
    Field("code_file", at(CODE, "co_filename"), published="code_object.filename"),
    Field("code_lines", at(CODE, "co_linetable"), published="code_object.linetable"),
    Field("code_first_line", at(CODE, "co_firstlineno"), published="code_object.firstlineno"),
    Field("code_flags", at(CODE, "co_flags")),
    Field("code_constants", at(CODE, "co_consts")),
    Field("code_first_traceable", at(CODE, "_co_firsttraceable"), 11),
    # From 3.11 the bytecode follows at once.
    Field("code_size", f"sizeof({CODE})", until=10),
    Field("code_size", at(CODE, "co_code_adaptive"), 11, published="code_object.co_code_adaptive"),
    Field("object_type", at("PyObject", "ob_type"), published="pyobject.ob_type"),
    Field("object_length", at("PyVarObject", "ob_size"), published="bytes_object.ob_size"),
    Field("bytes_data", at("PyBytesObject", "ob_sval"), published="bytes_object.ob_sval"),
    Field("text_length", at("PyASCIIObject", "length"), published="unicode_object.length"),
    Field("text_state", at("PyASCIIObject", "state"), published="unicode_object.state"),
    Field("text_kind_bit", "TEXT_BIT(kind)"),
    Field("text_compact_bit", "TEXT_BIT(compact)"),
    Field("text_ascii_bit", "TEXT_BIT(ascii)"),
    Field("text_ascii_data", "sizeof(PyASCIIObject)", published="unicode_object.asciiobject_size"),
    Field("text_data", "sizeof(PyCompactUnicodeObject)"),
    # What a type says of its instances, against which a layout is checked.
    Field("type_instance_size", at("PyTypeObject", "tp_basicsize")),
    Field("type_members", at("PyTypeObject", "tp_members")),
    # The rest is for finding asyncio's tasks: in a registry that a module holds, or from 3.14 in each thread's list.
    Field("interpreter_modules", at(INTERPRETER, "modules"), until=11),
    Field("interpreter_modules", at(INTERPRETER, "imports.modules"), 12, published="interpreter_state.imports_modules"),
    Field("thread_dict", at(THREAD, "dict"), until=12),
    Field("thread_public_size", f"sizeof({THREAD})", 13, published="thread_state.size"),
    Field("thread_running_loop", at("_PyThreadStateImpl", "asyncio_running_loop"), 13),
    Field("thread_tasks", at("_PyThreadStateImpl", "asyncio_tasks_head"), 14),
    # A coroutine's frame lies inside it, except in 3.10. The frame's variables are followed by its stack of values.
    Field("generator_frame", at("PyGenObject", "gi_frame"), until=10),
    Field("generator_frame", at("PyGenObject", "gi_iframe"), 11, 13),
    Field("generator_frame", at("PyGenObject", "gi_iframe"), 14, published="gen_object.gi_iframe"),
    Field("frame_globals", at("PyFrameObject", "f_globals"), until=10),
    Field("frame_globals", at(FRAME, "f_globals"), 11),
    Field("frame_variables", at("PyFrameObject", "f_localsplus"), until=10),
    Field("frame_variables", at(FRAME, "localsplus"), 11, published="interpreter_frame.localsplus"),
    Field("frame_values", at("PyFrameObject", "f_valuestack"), until=10),
    Field("frame_value_count", at("PyFrameObject", "f_stackdepth"), until=10),
    Field("frame_values_end", at(FRAME, "stackpointer"), 14, published="interpreter_frame.stackpointer"),
    Field("code_names", at(CODE, "co_names")),
    Field("object_header", "sizeof(PyObject)"),
    Field("type_name", at("PyTypeObject", "tp_name")),
    Field("type_flags", at("PyTypeObject", "tp_flags")),
    Field("type_mro", at("PyTypeObject", "tp_mro")),
    Field("type_dict_offset", at("PyTypeObject", "tp_dictoffset")),
    Field("type_cached_keys", at("PyHeapTypeObject", "ht_cached_keys")),
    # How far before an instance the address of its dictionary is kept.
    Field("managed_dict_before", "3 * sizeof(PyObject *)", 11, 12),
    Field("managed_dict_before", "-MANAGED_DICT_OFFSET", 13),
    Field("list_items", at("PyListObject", "ob_item")),
    Field("tuple_items", at("PyTupleObject", "ob_item"), published="tuple_object.ob_item"),
    Field("set_mask", at("PySetObject", "mask")),
    Field("set_table", at("PySetObject", "table")),
    Field("cell_value", at("PyCellObject", "ob_ref")),
    Field("weak_reference_object", at("PyWeakReference", "wr_object")),
    Field("function_name", at("PyFunctionObject", "func_name")),
    Field("function_closure", at("PyFunctionObject", "func_closure")),
    Field("builtin_self", at("PyCFunctionObject", "m_self")),
    Field("dict_keys", at("PyDictObject", "ma_keys")),
    Field("dict_values", at("PyDictObject", "ma_values")),
    Field("keys_count", at("PyDictKeysObject", "dk_nentries")),
    Field("keys_indices", at("PyDictKeysObject", "dk_indices")),
    Field("keys_size", at("PyDictKeysObject", "dk_size"), until=10),
    Field("keys_kind", at("PyDictKeysObject", "dk_kind"), 11),
    Field("keys_log2_index_bytes", at("PyDictKeysObject", "dk_log2_index_bytes"), 11),
    Field("values_items", "0", until=10),
    Field("values_items", at("PyDictValues", "values"), 11),
]

PROGRAM = """
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#include <stddef.h>
#include "frameobject.h"
#include "internal/pycore_code.h"
#include "internal/pycore_interp.h"
#include "internal/pycore_runtime.h"
#if PY_MINOR_VERSION >= 11
#include "internal/pycore_dict.h"
#include "internal/pycore_frame.h"
#else
/* 3.10 does not install the header that has this. */
struct _dictkeysobject {
    Py_ssize_t dk_refcnt, dk_size;
    void *dk_lookup;
    Py_ssize_t dk_usable, dk_nentries;
    char dk_indices[];
};
#endif
#if PY_MINOR_VERSION >= 13
#include "internal/pycore_object.h"
#endif
#if PY_MINOR_VERSION >= 14
#include "internal/pycore_interpframe.h"
#endif

#ifdef Py_GIL_DISABLED
#define FREE_THREADED 1
#else
#define FREE_THREADED 0
#endif

/* The position of a bit field in the state of a str. */
#define TEXT_BIT(field) ({ \\
    PyASCIIObject text; unsigned state; \\
    memset(&text, 0, sizeof text); text.state.field = 1; memcpy(&state, &text.state, sizeof state); \\
    __builtin_ctz(state); })

int main(void) {
%s
    return 0;
}
"""


class Headers(NamedTuple):
    minor: int
    free_threaded: bool
    folders: list[str]

    @property
    def build(self):
        return f"3.{self.minor}{'t' if self.free_threaded else ''}"


def headers_of(python):
    ask = (
        "import json, sys, sysconfig as s; print(json.dumps([sys.version_info[1], "
        "bool(s.get_config_var('Py_GIL_DISABLED')), [s.get_path('include'), s.get_path('platinclude')]]))"
    )
    return Headers(*json.loads(subprocess.check_output([python, "-I", "-c", ask])))


def measure(headers, flags=()):
    """The layout, and for each value that a process publishes, its place in `_Py_DebugOffsets`."""
    fields = [
        field
        for field in FIELDS
        if field.since <= headers.minor <= field.until and (headers.free_threaded or not field.only_free_threaded)
    ]
    published = [field for field in fields if field.published and headers.minor >= FIRST_TO_PUBLISH]
    values = [field.value for field in fields] + [at("_Py_DebugOffsets", field.published) for field in published]
    source = PROGRAM % "\n".join(f'    printf("%ld\\n", (long)({value}));' for value in values)
    flags = [*flags, *(f"-I{folder}" for folder in headers.folders)]
    if headers.free_threaded:
        flags.append("-DPy_GIL_DISABLED=1")
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-w", "-DNDEBUG", *flags, "-x", "c", "-", "-o", f"{folder}/measure"]
        subprocess.run(command, input=source, text=True, check=True)
        numbers = map(int, subprocess.check_output([f"{folder}/measure"]).split())
    return {field.name: next(numbers) for field in fields}, {field.name: next(numbers) for field in published}


def table(title, columns):
    """`columns` has a dict for each build."""
    names = [name for name in dict.fromkeys(field.name for field in FIELDS) if any(name in c for c in columns.values())]
    width = max(map(len, names)) + len('"":')
    lines = [f"{title}: dict[str, tuple[int | None, ...]] = {{"]
    lines.append(f"    {'#':{width}}  " + " ".join(f"{build:>6}" for build in columns))
    for name in names:
        cells = ",".join(f"{column.get(name)!s:>6}" for column in columns.values())
        lines.append(f"    {json.dumps(name) + ':':{width}} ({cells}),")
    return "\n".join([*lines, "}"])


def generate(pythons):
    by_minor = {headers.minor: headers for headers in map(headers_of, pythons) if not headers.free_threaded}
    builds = []
    for minor in range(OLDEST, NEWEST + 1):
        if minor not in by_minor:
            sys.exit(f"No Python 3.{minor} was given. Install it with .ci/components.sh, or name one of each version.")
        builds.append(by_minor[minor])
        if minor >= FIRST_FREE_THREADED:
            builds.append(by_minor[minor]._replace(free_threaded=True))
    measured = {headers.build: measure(headers) for headers in builds}
    parts = [
        '"""Where each 64-bit CPython keeps things. Generated by tools/layouts.py, which explains the names."""',
        f"BUILDS = {json.dumps(list(measured))}",
        "# fmt: off\n" + table("VALUES", {build: layout for build, (layout, _) in measured.items()}),
        "# Where in its `_Py_DebugOffsets` a process states the value itself.\n"
        + table("PUBLISHED", {build: places for build, (_, places) in measured.items()}),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    from tests.components import pythons

    OUTPUT.write_text(generate(sys.argv[1:] or pythons.installed()))
