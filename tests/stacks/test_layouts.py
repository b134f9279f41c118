"""The layouts against real headers, and the refusal of whatever they do not describe."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

from instrument._remote import layout, layouts
from tests.components import location, pythons
from tests.components.deadline import wait_until
from tests.stacks.programs import UNEDITED, by_name, every_python, interpreter_of, need_reader, report, start, unedited
from tools import layouts as generator

WAITING = "import sys; print(flush=True); sys.stdin.read()"


@pytest.fixture
def runtime():
    need_reader()
    from instrument._remote import runtime

    return runtime


@pytest.mark.component
@every_python
def test_the_layout_that_a_process_is_read_by_is_the_one_in_its_headers(job, python):
    remote = interpreter_of(start(job, python, WAITING)[1].pid)
    headers = generator.headers_of(pythons.need(python))
    assert (remote.layout, layout.published_places(headers.build)) == generator.measure(headers)


@pytest.mark.slow
@pytest.mark.component
@pytest.mark.parametrize("python", ["3.10", "debian", "3.12", "3.15"])
def test_the_layouts_hold_where_a_mutex_is_larger_as_on_aarch64(tmp_path, python):
    """That is how the structures of 64-bit Linux differ. From 3.13 a process would publish what moved."""
    (larger := tmp_path / "larger.h").write_text(
        "#define _GNU_SOURCE 1\n#include <pthread.h>\n#define pthread_mutex_t struct { long words[6]; }\n"
    )
    headers = generator.headers_of(pythons.need(python))
    measured, published = generator.measure(headers, ["-include", str(larger)])
    committed = layout.committed(headers.build)
    # The GIL ends with a mutex, of which only the first word is ever waited on.
    assert measured.pop("gil_size") == committed["gil_size"] + 16
    assert {name for name in measured if measured[name] != committed[name]} <= published.keys()


@pytest.mark.slow
@pytest.mark.component
def test_the_one_build_that_cannot_be_installed_has_the_layout_of_its_headers():
    headers = generator.headers_of(pythons.need("3.15"))._replace(free_threaded=True)
    measured, published = generator.measure(headers)
    assert published == layout.published_places("3.15t")
    unpublished = measured.keys() - published.keys() - layout.MOVES_WITH.keys()
    assert {name: measured[name] for name in unpublished}.items() <= layout.committed("3.15t").items()


@every_python
def test_the_layout_of_any_other_build_is_refused(job, runtime, python):
    remote = interpreter_of(start(job, python, WAITING)[1].pid)
    own = remote.layout
    for build in layouts.BUILDS:
        other = layout.committed(build)
        if (other["minor"], other["free_threaded"]) != (own["minor"], own["free_threaded"]):
            # It claims the right version, as it would if the process's version had been mistaken.
            with pytest.raises((ValueError, runtime.NoInterpreter)):
                remote.use(own | {name: other[name] for name in own.keys() & other.keys() - {"minor"}})


def test_another_program_is_no_python_and_nor_is_one_that_has_ended(job, runtime):
    child = job.spawn(["sh", "-c", "echo; read line"])
    child.stdout.readline()
    for _ in range(2):
        with pytest.raises(runtime.NotPython):
            runtime.Interpreter(child.pid)
        child.kill()
        child.wait()


def test_a_python_that_has_become_another_program_is_read_no_further(job):
    code = "import os; print(flush=True); input(); os.execvp('sh', ['sh', '-c', 'echo; read line'])"
    _, child = start(job, "default", code)
    remote = interpreter_of(child.pid)
    print(file=child.stdin, flush=True)
    child.stdout.readline()
    assert remote.has_new_threads()
    with pytest.raises(OSError):
        remote.threads()


def compiled(job, name, source, *flags):
    command = [location.need_program("cc"), "-x", "c", "-", "-o", job.folder / name, *flags]
    subprocess.run(command, input="#include <unistd.h>\n" + source, text=True, check=True)
    return job.folder / name


def embedding(job, source):
    folder, library = sysconfig.get_config_vars("LIBDIR", "LDLIBRARY")
    if not sysconfig.get_config_var("Py_ENABLE_SHARED") or not Path(folder, library).exists():
        pytest.skip("this Python has no libpython")
    declarations = "void Py_InitializeEx(int); int PyRun_SimpleStringFlags(const char *, void *);\n"
    return compiled(job, "server", declarations + source, f"-L{folder}", f"-l:{library}", f"-Wl,-rpath,{folder}")


def started(job, program):
    """The program prints a line when it is ready."""
    child = job.spawn([program])
    child.stdout.readline()
    return child


@pytest.mark.parametrize(
    ("name", "exports", "reason"),
    [
        ("python3", "", "not a 64-bit CPython that exports its symbols; install"),
        ("pypy3", "", "it runs PyPy"),
        ("python3.9", "long Py_GetVersion, _PyRuntime;", "older than 3.10; run it with 3.10 to 3.15"),
        ("server", "long Py_GetVersion, Py_Version = 0x040000F0;", "Python 4.0, .* reads 3.10 to 3.15; upgrade"),
        ("server", "long Py_GetVersion, Py_Version = 0x030F00B1;", "an alpha or beta of Python 3.15"),
        ("server", "long Py_GetVersion, Py_Version = 0x030E00F0, _PyRuntime[999];", "does not publish its offsets"),
        ("server", "long Py_GetVersion, Py_Version = 0x030C00F0, _PyRuntime[999];", "exports no PyType_Type"),
    ],
)
def test_a_program_that_only_resembles_a_known_python_is_refused_with_the_reason(job, runtime, name, exports, reason):
    source = exports + 'int main(void) { write(1, "\\n", 1); pause(); }'
    # The real Pythons all have the other kind of hash table.
    child = started(job, compiled(job, name, source, "-rdynamic", "-Wl,--hash-style=sysv"))
    with pytest.raises(runtime.Unreadable, match=reason):
        runtime.Interpreter(child.pid)


def test_a_program_that_embeds_python_is_read_once_it_has_started_it(job, runtime):
    source = r"""
        void wait_for_a_line(void) { char line; write(1, "\n", 1); read(0, &line, 1); }
        int main(void) {
            wait_for_a_line();
            Py_InitializeEx(0);
            wait_for_a_line();
            PyRun_SimpleStringFlags("def embedded(): __import__('os').read(0, 1)\nembedded()", 0);
        }
    """
    child = started(job, embedding(job, source))
    with pytest.raises(runtime.Starting):
        runtime.Interpreter(child.pid)
    print(file=child.stdin, flush=True)
    child.stdout.readline()
    remote = runtime.Interpreter(child.pid)
    ((thread, _),) = remote.threads()
    assert remote.stack(thread, False) == ()
    print(file=child.stdin, flush=True)
    wait_until(lambda: [frame[0] for frame in remote.stack(thread, False) or ()] == ["<module>", "embedded"], "a stack")


@pytest.mark.slow
def test_a_run_reads_a_program_that_starts_its_python_only_after_much_else(job, runtime):
    source = r"""
        #include <time.h>
        int main(void) {
            while (clock() < CLOCKS_PER_SEC / 2) {}
            sleep(1);
            Py_InitializeEx(0);
            return PyRun_SimpleStringFlags("exec(open('job.py').read())", 0);
        }
    """
    unedited(job, "def embedded():\n    until_seen()\nembedded()")
    job.cli("run", "-q", "--", embedding(job, source))
    assert any(function["name"] in ("embedded", "until_seen", "seen") for function in report(job)["functions"])


OVERWRITE = """
import ctypes
def overwrite(symbol, offset, value):
    address = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, symbol))
    with open("/proc/self/mem", "wb") as memory:
        memory.seek(address + offset)
        memory.write(value.to_bytes(8, "little"))
"""


@pytest.mark.component
@pytest.mark.parametrize("field", ["thread_frame", "frame_code", "code_name", "text_length", "thread_ident"])
def test_a_process_that_publishes_a_wrong_offset_is_refused(job, runtime, field):
    place = layout.published_places("3.14")[field]
    wrong = layout.committed("3.14")[field] + 16
    _, child = start(job, "3.14", f"{OVERWRITE}overwrite('_PyRuntime', {place}, {wrong})\n{WAITING}")
    with pytest.raises(runtime.NoInterpreter):
        runtime.Interpreter(child.pid)


# Its child is a Python 3.99, as far as anything outside can tell.
FROM_THE_FUTURE = """
def future_work():
    until_seen(sys.argv[1])

overwrite("Py_Version", 0, 0x036300F0)
if os.fork():
    os.wait()
else:
    future_work()
"""


@pytest.mark.slow
def test_a_future_python_is_named_in_one_line_with_a_remedy_that_works(job, runtime):
    if sysconfig.get_python_version() == "3.10":
        pytest.skip("3.10 does not export its version")
    code = UNEDITED.replace("f'[\"{name}\",'", "name") + OVERWRITE + FROM_THE_FUTURE
    script = job.script(code, prelude=False)
    job.cli("run", "-q", script, "it runs Python 3.99")
    (note,) = (note for note in report(job)["stack_notes"] if note.startswith("No stacks"))
    assert "reads 3.10 to 3.15; upgrade instrument" in note and note.count("INSTRUMENT_STACKS=thread") == 1
    assert "future_work" not in by_name(report(job)["functions"])

    job.cli("run", "-q", script, "future_work", env={"INSTRUMENT_STACKS": "thread"})
    assert "future_work" in by_name(report(job)["functions"])
