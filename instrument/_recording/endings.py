"""How a process ended: one ordered table from evidence to an `Ending`.

A run's status, the fate of open spans, the report's opening, export and the gate all read the result, and decide
nothing themselves. Each row of `_TABLE` is a function that returns an `Ending` if its evidence is there, and the first
that does is the answer. So the rows go from what was seen to what is only inferred, and the last says "unknown".
"""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import Literal, NamedTuple

from instrument import _units as units
from instrument._journal import layout
from instrument._journal.heartbeat import Beat, CgroupUse
from instrument._kernel import cgroup
from instrument._kernel import process as kernel
from instrument._real import os
from instrument._recording import inference
from instrument._recording.evidence import Evidence, Failure

Status = Literal["running", "finished", "failed", "killed", "unknown"]

_SECOND = 1_000_000_000
# These have the same numbers on every POSIX system, so they hold for a recording from anywhere.
_SIGINT, _SIGKILL, _SIGTERM = 2, 9, 15
_FATAL_SIGNALS = {4: "SIGILL", 6: "SIGABRT", 8: "SIGFPE", 9: "SIGKILL", 11: "SIGSEGV", 15: "SIGTERM"}
# A shell exits with this plus the number of the signal that killed its command.
_SHELL_OFFSET = 128
# Slurm checks time limits twice a minute, and Slurm and Kubernetes send SIGKILL 30 s after SIGTERM.
_GRACE = 90 * _SECOND
# Shares of a cgroup's limit. The kernel needs some room, so a job is killed a little below the whole.
_FULL, _NEARLY_FULL = 0.97, 0.9
# Seconds from the sampler's last record to a kill, at most: it looks every tenth of a second.
_UNSEEN = 0.3
# Seconds without growth after which memory counts as level.
_LEVEL_AFTER = 0.6
# Dask's nanny terminates a worker at 95% of its `memory_limit`, and may see a rise before the sampler does.
_NEAR_DASKS_LIMIT = 0.8


class Ending(NamedTuple):
    status: Status
    cause: str | None = None
    """For `killed`, one of `causes.CAUSES`."""
    certain: bool = True
    """False where the death or its cause is inferred."""
    reason: str = ""
    """In words: what the cause rests on, what else is known of an exit status, or why the ending is unknown."""
    failure: Failure | None = None
    """For `failed`."""
    stalled: bool = False
    """For `limit_exceeded`: the limit was `--max-stall`."""
    # `judge` fills in the rest.
    exit_code: int | None = None
    signal: str | None = None
    time: int = 0
    """When it went wrong, exited or was last known to be alive."""
    is_over: bool = True
    """False if it is running or may be."""
    was_shut_down: bool = False
    """Its parent or its engine stopped it, as they stop any worker that they are done with."""


def judge(evidence: Evidence) -> Ending:
    ending = next(filter(None, (row(evidence) for row in _TABLE)))
    status = evidence.exit_status
    signal_name = _name_of_signal(-status) if status is not None and status < 0 else None
    if evidence.limit and evidence.stop_signal:
        signal_name = evidence.stop_signal  # It may have handled that, and exited.
    return ending._replace(
        exit_code=status if status is not None and status >= 0 else None,
        signal=signal_name,
        time=evidence.time,
        is_over=evidence.state == "dead" or evidence.exit_record or evidence.replaced or evidence.outlived_the_run,
        was_shut_down=_was_shut_down(evidence, ending),
    )


def _name_of_signal(number: int) -> str:
    known = {each.value: each.name for each in signal.Signals} | _FATAL_SIGNALS
    return known.get(number, f"signal {number}")


def _was_shut_down(evidence: Evidence, ending: Ending) -> bool:
    if ending.status != "killed" or (ending.cause != "killed" and ending.certain):
        return False
    if evidence.facts.stopping:
        return True
    # A Dask worker that is closed says so itself. Its nanny terminates only one that is over its limit.
    return evidence.stop_signal == "SIGTERM" and evidence.facts.lifetime != "announced"


def _killed(cause: str, reason: str = "", *, certain: bool = True) -> Ending:
    return Ending("killed", cause, certain, reason)


def _had_signal(evidence: Evidence) -> bool:
    return evidence.exit_status is not None and evidence.exit_status < 0


def _may_have_had(evidence: Evidence, *signals: int) -> bool:
    """Whether one of these signals ended it, as far as the exit status is known."""
    return evidence.exit_status is None or -evidence.exit_status in signals


# Rows for a process that is running, or that ended by itself.


def _was_left_running(evidence: Evidence) -> Ending | None:
    """Its part in the run has ended, and well."""
    return Ending("finished") if evidence.outlived_the_run else None


def _stopped_for_a_stall(evidence: Evidence) -> Ending | None:
    if not evidence.stalled_at or evidence.state == "running":
        return None
    return _killed("limit_exceeded", evidence.limit)._replace(stalled=True)


def _stopped_at_a_limit(evidence: Evidence) -> Ending | None:
    return _killed("limit_exceeded", evidence.limit) if evidence.limit and not evidence.stalled_at else None


def _replaced_itself(evidence: Evidence) -> Ending | None:
    """The process goes on, but nothing is known of the program that it has become."""
    if not evidence.replaced:
        return None
    return Ending("unknown", reason="it replaced itself with another program, whose exit status is not known")


def _running(evidence: Evidence) -> Ending | None:
    if evidence.state != "running" or evidence.exit_record:
        return None
    return Ending("running", certain=not evidence.is_inferred)


def _interrupted(evidence: Evidence) -> Ending | None:
    """After Ctrl-C, Python cleans up and then dies of the signal. One that recorded no exit had no chance to."""
    if evidence.exit_status != -_SIGINT or (evidence.records and not evidence.exit_record):
        return None
    return Ending("failed", failure=evidence.failure or {"type": "KeyboardInterrupt", "message": ""})


def _shell_relayed_an_oom_kill(evidence: Evidence) -> Ending | None:
    if evidence.exit_status == _SHELL_OFFSET + _SIGKILL and evidence.oom_kill:
        return _killed("oom_killed", certain=False)
    return None


def _raised_before_a_signal(evidence: Evidence) -> Ending | None:
    """A rank that has raised may still be shutting down when its launcher terminates it, or may abort as it does."""
    failure = evidence.failure
    if not (failure and evidence.exit_record and _had_signal(evidence)) or "status" in failure:
        return None
    return Ending("failed", failure=failure)


def _exited(evidence: Evidence) -> Ending | None:
    code = evidence.exit_status
    # A signal counts even after an exit record: native code can crash as the interpreter shuts down.
    if _had_signal(evidence) or (code is None and not evidence.exit_record):
        return None
    if code == 0 or not (code or evidence.failure):
        return Ending("finished")
    failure = evidence.failure or {"type": "SystemExit", "message": f"exit status {code}", "status": code}
    return Ending("failed", reason=_about_the_exit_code(evidence), failure=failure)


def _about_the_exit_code(evidence: Evidence) -> str:
    # A pool or a launcher that has lost a process takes some seconds to give up.
    if evidence.oom_kill or evidence.earlier_oom_kill:
        return "just after the OOM killer ended a process in its cgroup"
    if name := _FATAL_SIGNALS.get((evidence.exit_status or 0) - _SHELL_OFFSET):
        return f"which a shell gives when its command is killed by {name}"
    return ""


def _may_be_alive(evidence: Evidence) -> Ending | None:
    if evidence.state == "dead":
        return None
    return Ending("unknown", reason=evidence.grounds or "nothing was recorded of its end")


def _end_of_journal_is_lost(evidence: Evidence) -> Ending | None:
    if evidence.records_missing and not evidence.witnessed:
        return Ending("unknown", reason="the end of its recording is missing")
    return None


# Rows for a process that is gone and did not exit: what killed it?


def _oom_kill_was_seen(evidence: Evidence) -> Ending | None:
    return _killed("oom_killed") if evidence.oom_kill and _may_have_had(evidence, _SIGKILL) else None


def _crashed(evidence: Evidence) -> Ending | None:
    """No scheduler and no OOM killer sends other signals than these two, so the signal says it all."""
    return None if _may_have_had(evidence, _SIGKILL, _SIGTERM) else _killed("killed")


def _at_the_schedulers_time_limit(evidence: Evidence) -> Ending | None:
    due = evidence.facts.time_limit_at
    if not due or not -3 * _SECOND < evidence.host_time - due * _SECOND < _GRACE:
        return None
    reason = "probably at the scheduler's time limit, which was due just then"
    return _killed("killed", reason, certain=not evidence.is_inferred)


def _whole_job_was_terminated(evidence: Evidence) -> Ending | None:
    if not any(beat.signal and evidence.host_time - beat.time < _GRACE for beat in evidence.vitals.beats):
        return None
    reason = "the job was sent SIGTERM, as when it is cancelled, preempted or out of time"
    return _killed("killed", _with_where_to_ask(reason, evidence), certain=not evidence.is_inferred)


def _over_dasks_limit(evidence: Evidence) -> Ending | None:
    limit = evidence.facts.worker_memory_limit
    if not limit or evidence.facts.stopping:
        return None
    named = f"Dask's memory_limit of {units.size(limit)}"
    if evidence.stop_signal == "SIGTERM":
        return _killed("oom_killed", f"its nanny terminated it, as it does near {named}", certain=False)
    last_beats = [beat for beat in evidence.vitals.beats if evidence.host_time - beat.time < 1.5 * _SECOND]
    held = max((beat.memory or 0 for beat in last_beats), default=0)
    # A nanny stops only its worker. If the sampler went too, something else ended them both.
    if held < limit * _NEAR_DASKS_LIMIT or not evidence.witnessed:
        return None
    return _killed("oom_killed", f"it held {units.size(held)} of {named}", certain=False)


def _cgroup_ran_full(evidence: Evidence) -> Ending | None:
    """Under cgroup v2 an OOM kill can take the sampler too. But so can a scheduler, so nearly full is not enough."""
    last = _last_use_of_cgroup(evidence)
    if last is None or not last.used or not last.limit:
        return None
    due = evidence.vitals.beats[-1].due or 1.0
    if last.used >= last.limit * _NEARLY_FULL:
        # This near the limit the kernel takes away the sampler's own pages, so it can fall silent well before the kill.
        expected = last.used + _rate_of_growth(evidence, over=_LEVEL_AFTER) * (due + inference.LATE)
    else:
        # What a spool had yet to copy is lost too.
        unseen = max(_UNSEEN, due - 1, _last_gap(evidence))
        expected = last.used + _rate_of_growth(evidence, over=_UNSEEN) * unseen
    is_about_to_fill = last.used > last.limit / 2 and expected >= last.limit
    if last.used < last.limit * _FULL and not is_about_to_fill:
        return None
    reason = f"the job and its sampler stopped together, with the cgroup at {_use_in_words(last)}"
    return _killed("oom_killed", f"{reason} and rising fast" if is_about_to_fill else reason, certain=False)


def _last_use_of_cgroup(evidence: Evidence) -> CgroupUse | None:
    """Only where the sampler stopped together with the process. One that died earlier says nothing of the end."""
    vitals = evidence.vitals
    if evidence.witnessed or not vitals.cgroup or not vitals.beats:
        return None
    silence = ((vitals.beats[-1].due or 1.0) + inference.LATE) * _SECOND
    return vitals.cgroup[-1] if evidence.host_time <= vitals.cgroup[-1].time + silence else None


def _rate_of_growth(evidence: Evidence, over: float) -> float:
    """Bytes a second, over the last so many seconds. Memory grows in steps, so two records alone can show none."""
    *earlier, last = evidence.vitals.cgroup
    lately = [use for use in earlier if last.time - use.time < over * _SECOND] or earlier[-1:]
    rates = [((last.used or 0) - use.used) / max(0.02, (last.time - use.time) / _SECOND) for use in lately if use.used]
    return max(rates, default=0.0)


def _last_gap(evidence: Evidence) -> float:
    """Seconds between the last two records. A sampler that is starved of CPU may have been as late again."""
    uses = evidence.vitals.cgroup[-2:]
    return (uses[-1].time - uses[0].time) / _SECOND


def _use_in_words(use: CgroupUse) -> str:
    return f"{units.size(use.used or 0)} of its {units.size(use.limit or 0)}"


def _oom_kill_was_counted_since(evidence: Evidence) -> Ending | None:
    """The cgroup's count has no dates or names, so a kill is put down to this process only if it is a likely victim."""
    process, facts = evidence.process, evidence.facts
    beat = evidence.vitals.beats[-1] if evidence.vitals.beats else Beat(0)
    count_before = facts.oom_kills if beat.oom_kills is None else beat.oom_kills
    if evidence.witnessed or facts.pid_space != kernel.pid_space() or count_before is None or not process.memory_limit:
        return None
    kills = (cgroup.oom_kills(facts.memory_cgroup) or 0) - count_before
    held = beat.memory or process.peak_memory or 0
    if kills <= 0 or held < process.memory_limit / 4 or kills <= _later_oom_deaths(evidence):
        return None
    reason = "the OOM killer has struck in its cgroup since it was last seen, and it was a large process there"
    return _killed("oom_killed", reason, certain=False)


def _later_oom_deaths(evidence: Evidence) -> int:
    """How many later deaths in this cgroup the samplers of any run put down to the OOM killer."""
    count = 0
    for run in layout.runs(os.path.dirname(evidence.folder)):
        for name in layout.names_in(run):
            death = layout.read_json(os.path.join(run, name)) if name.endswith(".end") else {}
            is_later = type(death.get("time")) is int and death["time"] > evidence.host_time
            is_here = death.get("memory_cgroup") == evidence.facts.memory_cgroup
            count += is_later and is_here and death.get("cause") == "oom_killed"
    return count


def _signal_was_seen(evidence: Evidence) -> Ending | None:
    if not _had_signal(evidence):
        return None
    return _killed("killed", _reason_not_known(evidence))


def _cut_off(evidence: Evidence) -> Ending | None:
    """It was in a span, or was a worker whose every orderly end is noted, and it left no record."""
    if not (evidence.open_spans or evidence.facts.lifetime or evidence.stop_signal or evidence.is_inferred):
        return None
    return _killed("killed", _reason_not_known(evidence), certain=not evidence.is_inferred)


def _took_no_way_out(evidence: Evidence) -> Ending | None:
    """Native code can still leave unseen, through the C library's `_exit`."""
    if not evidence.notes_exits:
        return None
    reason = "it did not exit by any of Python's ways, and its exit status is not known"
    return _killed("killed", _with_where_to_ask(reason, evidence), certain=False)


def _left_no_trace(evidence: Evidence) -> Ending:
    return Ending("unknown", reason="it left no exit record, and its exit status is not known")


def _reason_not_known(evidence: Evidence) -> str:
    """What can be said of a kill that no row explains."""
    known = [evidence.grounds] if evidence.grounds else []
    last = _last_use_of_cgroup(evidence)
    if last is not None and last.used and last.limit and last.used >= last.limit * _NEARLY_FULL:
        known.append(f"its cgroup held {_use_in_words(last)}, but was not about to fill")
    if evidence.process.scheduler:
        return _with_where_to_ask("; ".join([*known, "the reason is not known"]), evidence)
    return "; ".join(known)


def _with_where_to_ask(reason: str, evidence: Evidence) -> str:
    job = evidence.process.job_id
    if job and evidence.process.scheduler == "slurm":
        return f"{reason}. If Slurm ended it, this says why: sacct -j {job} -o JobID,State,ExitCode"
    if job and evidence.process.scheduler == "kubernetes":
        return f"{reason}. If Kubernetes ended it, this says why: kubectl describe pod {job}"
    return reason


_TABLE: tuple[Callable[[Evidence], Ending | None], ...] = (
    _was_left_running,
    _stopped_for_a_stall,
    _stopped_at_a_limit,
    _replaced_itself,
    _running,
    _interrupted,
    _shell_relayed_an_oom_kill,
    _raised_before_a_signal,
    _exited,
    _may_be_alive,
    _end_of_journal_is_lost,
    # From here on the process is gone, and did not say that it exited.
    _oom_kill_was_seen,
    _crashed,
    _at_the_schedulers_time_limit,
    _whole_job_was_terminated,
    _over_dasks_limit,
    _cgroup_ran_full,
    _oom_kill_was_counted_since,
    _signal_was_seen,
    _cut_off,
    _took_no_way_out,
    _left_no_trace,
)
