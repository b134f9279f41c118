"""Heartbeats are found among other records, and whatever stands in their place gives a verdict all the same."""

import json
import random

import pytest

from instrument._analysis import catalog
from instrument._analysis.summary import summarize
from instrument._findings.report import Report
from instrument._journal import format, heartbeat, layout
from instrument._recording.run import Run
from instrument._views import report_json


def test_the_index_finds_each_whole_heartbeat_and_nothing_else(tmp_path):
    chance, sampler = random.Random(14), layout.new_journal(layout.SAMPLER)
    for _ in range(50):
        data, expected = format.header(0, 1000, 0), []
        for time in range(1, 100):
            subject, memory = chance.randrange(2), chance.randrange(1 << 40)
            record = format.numbers(heartbeat.HEARTBEAT, time, subject, [memory, *[0] * chance.randrange(9)])
            if (fate := chance.choice(("whole", "torn", "other"))) == "whole" and subject:
                expected.append((time + 1000, memory))
            other = format.record(format.SAMPLE, time, subject, record[:6] + chance.randbytes(40))
            data += {"whole": record, "torn": record[:-4] + bytes(4), "other": other}[fate]
        layout.write_file(layout.segment_path(tmp_path, sampler, 1), data)
        found = heartbeat.Index(tmp_path, {sampler: [1]}).vitals(f"p-{1:016x}", None)
        assert [beat[:2] for beat in found.beats] == expected


@pytest.mark.slow
def test_odd_values_in_the_file_about_a_death_leave_it_a_death(job):
    job.run("with monitored('task'): os.kill(os.getpid(), 9)", {"INSTRUMENT_SAMPLER": "off"}, status=-9)
    (folder,) = map(str, job.runs())
    (journal,) = layout.journals(folder)
    chance = random.Random(14)
    odd = [None, True, -1, 0, 1, 5 << 58, 1 << 70, 1e29, float("nan"), "text", [], {}]

    def rows():
        return chance.choice([*odd, *[[chance.choices(odd, k=chance.randrange(8)) for _ in range(9)]] * 30])

    for _ in range(100):
        death = {name: chance.choice(odd) for name in ("time", "cause", "reason")} | {"beats": rows(), "cgroup": rows()}
        layout.write_json(layout.death_path(folder, journal), death)
        found = Report(summarize(run := Run(folder)), run)
        assert found.verdict.status == catalog.describe(folder).status == "killed"
        assert found.findings[0].title == "Killed in task"
        json.dumps(report_json.measurements(found), allow_nan=False)
