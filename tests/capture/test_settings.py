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
        ("sampler", "none"),
    ],
)
def test_a_bad_value_in_code_is_an_error_that_names_it_and_changes_nothing(name, typed):
    with pytest.raises(ValueError, match=f"^{name}=.*expected"):
        configure(**{"exact_peak": False, name: typed})
    assert _settings.configured == {}


def test_an_unknown_setting_lists_the_real_ones():
    with pytest.raises(TypeError, match=r"intervall.*interval"):
        configure(intervall=None)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(_settings.Settings._fields), st.text() | st.from_regex(r"[0-9.e+-]{1,8} ?[a-zA-Z]{0,3}"))
def test_any_text_is_a_value_that_survives_being_passed_on_or_a_value_error(name, text):
    try:
        value = _settings.parse(name, text)
    except ValueError:
        return
    assert _settings.parse(name, str(value)) == value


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
