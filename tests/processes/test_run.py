"""`instrument run` monitors a program with no edit, and everything passes through it."""

import json
import os
import signal
import sys

import psutil
import pytest

from tests.components.deadline import wait_until
from tests.jobs import named, tree
from tests.processes.system import Terminal, as_pid_1

RUN = [sys.executable, "-m", "instrument", "run"]
ECHO = """
import json, sys
print(json.dumps([__name__, sys.argv[1:], sys.stdin.read()]))
sys.exit(7)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "name"),
    [(["echo.py"], "echo.py"), (["-m", "echo"], "echo"), (["--", sys.executable, "echo.py"], "echo.py")],
)
def test_arguments_input_output_and_status_pass_through(job, program, name):
    job.script(ECHO, "echo.py", prelude=False)
    arguments = ["-q", "--interval", "--", "", "a b", "--help", "secret"]
    done = job.cli("run", "--interval", "20ms", *program, *arguments, input="typed", status=7)
    assert json.loads(done.stdout) == ["__main__", arguments, "typed"]
    assert name in done.stderr
    task = job.load().task(name)
    assert (task.status, task.killed, task.attributes["process.exit.code"]) == ("error", False, 7)
    job.wait_until_quiet()  # The sampler's last files are written under one name and renamed.
    assert not any(b"secret" in path.read_bytes() for path in job.runs()[0].iterdir())


@pytest.mark.parametrize("enabled", ["1", "0"])
def test_a_command_inherits_the_same_descriptors_and_signal_state(job, enabled):
    def state(*prefix):
        # Ignored and blocked signals survive `exec`. The C library keeps 32 and 33 for itself.
        show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
        around = ["sh", "-c", 'trap "" HUP; exec "$@" 7</dev/null', "sh", *prefix]
        masks = job.command([*around, *show], {"INSTRUMENT_ENABLED": enabled}).stdout.split()[1::2]
        descriptors = job.command([*around, "ls", "/proc/self/fd"], {"INSTRUMENT_ENABLED": enabled})
        return [int(mask, 16) & 0x7FFFFFFF for mask in masks], descriptors.stdout, descriptors.stderr

    assert state(*RUN, "-q", "--") == state()
    assert job.dir.exists() == (enabled == "1")


@pytest.mark.parametrize("enabled", ["1", "0"])
def test_a_command_ignores_the_signals_that_its_caller_does(job, enabled):
    def ignored(*prefix):
        around = ["bash", "-c", 'trap "" PIPE XFSZ INT USR1; env --ignore-signal=CHLD "$@"; exit', "bash", *prefix]
        return job.command([*around, "grep", "^SigIgn", "/proc/self/status"], {"INSTRUMENT_ENABLED": enabled}).stdout

    assert ignored(*RUN, "-q", "--") == ignored()


@pytest.mark.parametrize("enabled", ["1", "0"])
@pytest.mark.parametrize("locale", [{"LANG": "C"}, {"LC_CTYPE": "POSIX"}, {}])
def test_a_command_gets_its_callers_variables(job, enabled, locale):
    given = dict.fromkeys(("LANG", "LC_ALL", "LC_CTYPE")) | locale | {"odd.name": "\udcff=\n", "EMPTY": ""}

    def variables(*prefix):
        done = job.command([*prefix, "env", "-0"], given | {"INSTRUMENT_ENABLED": enabled}, errors="surrogateescape")
        return {each for each in done.stdout.split("\0") if not each.startswith(("INSTRUMENT_", "TRACEPARENT="))}

    assert variables(*RUN, "-q", "--") == variables()


@pytest.mark.slow
@pytest.mark.parametrize("enabled", ["1", "0"])
def test_a_script_with_no_interpreter_line_runs_as_under_env(job, enabled):
    for name, text in (("plain", 'echo "$0" "$@"; exit 3'), ("broken", "#!/no/such/interpreter")):
        (job.folder / name).write_text(text)
        (job.folder / name).chmod(0o755)
    variables = {"INSTRUMENT_ENABLED": enabled, "PATH": f"{job.folder}:{os.environ['PATH']}"}
    for command in ("./plain", "plain"):
        expected = job.command(["env", command, "a b"], variables, status=3).stdout
        assert job.cli("run", "-q", command, "a b", env=variables, status=3).stdout == expected
    assert "cannot run './broken'" in job.cli("run", "./broken", env=variables, status=2).stderr


@pytest.mark.parametrize(
    "arguments",
    [[], ["-m"], ["missing.py"], ["job.sh"], ["--", "no-such-command"], ["--", "./data"], ["--interval", "0", "data"]],
)
def test_errors_are_one_line_with_status_2_and_record_nothing(job, arguments):
    (job.folder / "data").touch()
    (job.folder / "job.sh").write_text("echo hello")
    done = job.cli("run", *arguments, status=2)
    assert done.stdout == "" and done.stderr.startswith("instrument: ") and done.stderr.count("\n") == 1
    assert not job.dir.exists()


# It takes its signals one at a time, so a second delivery cannot merge with the first.
LISTENER = """
import os, signal, sys
names = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGWINCH".split()
numbers = [getattr(signal, name) for name in names]
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
if sys.argv[1:]:
    os.setsid()
print("ready", flush=True)
while (number := signal.sigtimedwait(numbers, 60).si_signo) != signal.SIGALRM:
    print(signal.Signals(number).name, flush=True)
signal.sigtimedwait(numbers, 0.3) and print("one too many")
"""


@pytest.mark.slow
@pytest.mark.parametrize("own_group", [[], ["in a group of its own"]])
def test_a_signal_to_the_wrapper_or_to_the_group_arrives_exactly_once(job, own_group):
    wrapper = job.spawn([*RUN, "-q", job.script(LISTENER, prelude=False), *own_group], start_new_session=True)
    assert wrapper.stdout.readline() == "ready\n"
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1):
        # Once SIGUSR2 has arrived the wrapper has dealt with the first, so the third cannot merge with it.
        for send, sent in ((os.killpg, number), (os.kill, signal.SIGUSR2), (os.kill, number)):
            send(wrapper.pid, sent)
            assert wrapper.stdout.readline() == sent.name + "\n"
    wrapper.send_signal(signal.SIGALRM)
    assert wrapper.communicate() == ("", "") and wrapper.returncode == 0


def test_ctrl_c_pressed_again_and_again_arrives_once_each_time(job):
    terminal = Terminal(job, [*RUN, "-q", job.script(LISTENER, prelude=False)])
    terminal.expect(b"ready")
    for _ in range(20):
        terminal.shown = b""
        terminal.type(b"\x03")
        terminal.expect(b"SIGINT")
        assert terminal.shown.count(b"SIGINT") == 1
    terminal.shown = b""
    terminal.process.send_signal(signal.SIGALRM)
    status, shown = terminal.finish()
    assert (status, shown.replace("^C", "").strip()) == (0, "")


@pytest.mark.slow
def test_as_pid_1_it_forwards_signals_reaps_orphans_and_drains(job, receiver):
    script = job.script("""
        orphan = subprocess.check_output(["sh", "-c", "sleep 0.05 >/dev/null & echo $!"], text=True).strip()
        wait_for(lambda: not os.path.exists(f"/proc/{orphan}"))
        with monitored("serve"):
            print(os.getppid(), flush=True)
            time.sleep(120)
        """)
    container = job.spawn([*as_pid_1(), *RUN, script], receiver.environ())
    assert container.stdout.readline() == "1\n"
    (first,) = psutil.Process(container.pid).children()
    first.terminate()
    _, report = container.communicate()
    assert container.returncode == 128 + signal.SIGTERM and "serve" in report and "instrument:" not in report
    assert {span.name: span.attributes["error.type"] for span in receiver.spans} == {
        "job.py": "killed",
        "serve": "killed",
    }
    assert tree(recording := job.load()) == {"job.py (killed)": {"serve (killed)": {}}}
    assert named(recording, "job.py").attributes["instrument.signal"] == "SIGTERM"


def test_a_background_process_that_outlives_the_command_does_not_hold_it_up(job):
    done = job.cli("run", "-q", "--", "sh", "-c", "sleep 100 >/dev/null 2>&1 & echo $!", timeout=60)
    background = psutil.Process(int(done.stdout))
    wait_until(lambda: background.name() == "sleep", "the shell's fork to become its command")
    background.kill()
