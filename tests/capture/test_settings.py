"""Settings as people type them."""

import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instrument import _settings, configure


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *(("enabled", text, True) for text in ("1", "TRUE", " Yes ", "on", True)),
        *(("enabled", text, False) for text in ("0", "False", "no\r", "OFF", False)),
        *(("enabled", text, False) for text in ('"false"', "'0'", ' " No " ', "n", "F", "disabled", "none")),
        *(("enabled", text, True) for text in ('"true"', "y", "Enabled")),
        *(("stacks", text, "off") for text in ('"off"', "disabled")),
        *(("sampler", text, "off") for text in ("'off'", "disabled", "0", "none")),
        *(("exit_timeout", text, 5400) for text in ("1h30m", "1h 30min", "1 hour 30 minutes", "01:30:00", "90:00")),
        *(("exit_timeout", text, 129_600) for text in ("1.5d", "1d12h", "1-12", "1-12:00", "1-12:00:00", "36:00:00")),
        *(("exit_timeout", text, 90) for text in ("1m30s", "1 minute 30 seconds", "9e1", "9.e1s", '"1:30"')),
        *(("interval", text, 0.1) for text in ("0.1", ".1", "100ms", " 100 MS ", "1e-1s", 0.1)),
        ("interval", datetime.timedelta(seconds=2), 2),
        ("exit_timeout", "0", 0),
        ("exit_timeout", "2min", 120),
        *(("max_size", text, 512 << 20) for text in ("512M", "512m", "512 MiB", "512Mi", "0.5G", 512 << 20)),
        ("max_size", "1GB", 10**9),
        ("sampler", " Per_Task ", "per-task"),
        ("run_id", " nightly-7 ", "nightly-7"),
    ],
)
def test_spellings(name, typed, value):
    assert _settings.parse(name, typed) == pytest.approx(value)


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("enabled", "maybe"),
        *(("interval", text) for text in (0, "0ms", "-1", "nan", "inf", "1e999", "0,1", "fast", True)),
        *(("max_size", text) for text in ("big", "-1G", "1", "1 parsec")),
        *(("run_id", text) for text in ("..", "a/b", ".hidden", "x" * 300, "a\nb")),
        ("dir", 5),
        ("sampler", "each"),
        ("enabled", '"false'),
        *(("exit_timeout", text) for text in ("1h30", "1:75", "1:2:3:4", "-1:00", "1 30", "h", "9" * 400 + ":00")),
    ],
)
def test_a_bad_value_in_code_is_an_error_that_names_it_and_changes_nothing(name, typed):
    with pytest.raises(ValueError, match=f"^{name}=.*expected"):
        configure(**{"exact_peak": False, name: typed})
    assert _settings.configured == {}


def test_an_unknown_setting_lists_the_real_ones():
    with pytest.raises(TypeError, match=r"intervall.*interval"):
        configure(intervall=None)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(_settings.Settings._fields), st.text() | st.from_regex(r"[0-9.e+-]{1,8} ?[a-zA-Z]{0,3}"))
def test_any_text_is_a_value_that_survives_being_passed_on_or_a_value_error(name, text):
    try:
        value = _settings.parse(name, text)
    except ValueError:
        return
    assert _settings.parse(name, str(value)) == value


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 400), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_every_way_to_write_a_duration_agrees(days, hours, minutes, seconds):
    forms = (
        f"{days}-{hours:02}:{minutes:02}:{seconds:02}",
        f"{days * 24 + hours}:{minutes:02}:{seconds:02}",
        f"{days}d{hours}h{minutes}m{seconds}s",
        f"{days} days {hours} hours {minutes} minutes {seconds} seconds",
    )
    true = datetime.timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()
    assert {_settings.parse("exit_timeout", form) for form in forms} == {true}


@pytest.mark.parametrize(
    "variable", [{"INSTRUMENT_ENABLED": '"false"'}, {"INSTRUMENT_ENABLED": "disabled"}, {"OTEL_SDK_DISABLED": "'true'"}]
)
def test_off_as_an_env_file_leaves_it_records_nothing(job, variable):
    done = job.run('with monitored("task"): pass', variable)
    assert not done.stderr and not job.dir.exists()


def test_a_quoted_folder_is_that_folder(job):
    job.run('with profile("span"): pass', {"INSTRUMENT_DIR": '".instrument"'})
    assert len(job.runs()) == 1


def test_a_time_limit_may_be_written_as_for_slurm_but_a_time_of_day_is_not_taken_for_one(job):
    job.cli("run", "-q", "--max-time", "02:00:00", "--", "true")
    assert "2025-03-01T14:30" in job.cli("report", "--since", "14:30", status=2).stderr


def test_code_beats_the_environment_and_a_bad_variable_warns_once_by_name(job):
    done = job.run(
        """
        from instrument._settings import current
        assert (current().interval, current().sampler, current().max_size) == (0.1, "off", 1 << 30)
        instrument.configure(sampler="shared")
        assert current().sampler == "shared"
        instrument.configure(sampler=None)
        assert current().sampler == "off"
        """,
        {"INSTRUMENT_INTERVAL": "fast", "INSTRUMENT_SAMPLER": " OFF ", "INSTRUMENT_MAX_SIZE": "  "},
    )
    (warning,) = done.stderr.splitlines()
    assert "INSTRUMENT_INTERVAL='fast'" in warning
