"""Settings: `configure()` beats the environment, which beats the default."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from instrument._guard import warn_once
from instrument._real import os

SamplerMode = Literal["shared", "per-task", "off"]
StacksMode = Literal["on", "off", "thread"]


class Settings(NamedTuple):
    enabled: bool = True
    dir: str | None = None
    run_id: str | None = None
    interval: float = 0.1
    sampler: SamplerMode = "shared"
    max_size: int = 1 << 30
    exit_timeout: float = 10.0
    exact_peak: bool = False
    gpu: bool = True
    gpu_sync: bool = False
    name: str | None = None
    tags: str = ""
    """As `INSTRUMENT_TAGS` is written, so that it travels like any other setting. `parse_tags` reads it."""
    stacks: StacksMode = "on"
    stack_interval: float = 0.01
    faulthandler: bool = False

    @property
    def root(self) -> str:
        """The folder that holds the runs."""
        return os.path.abspath(self.dir or ".instrument")


_QUANTITY = r"\+?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-zµμ]*)"
_SECONDS = {
    unit: seconds
    for units, seconds in (
        (("us", "µs", "μs"), 1e-6),
        (("ms", "msec"), 1e-3),
        (("", "s", "sec", "secs", "second", "seconds"), 1),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hr", "hrs", "hour", "hours"), 3600),
        (("d", "day", "days"), 86400),
    )
    for unit in units
}
# Slurm's ways to write a time limit, each with the seconds that its fields stand for.
_CLOCK_FORMS = {
    r"(\d+):([0-5]\d)": (60, 1),
    r"(\d+):([0-5]\d):([0-5]\d)": (3600, 60, 1),
    r"(\d+)-(\d\d?)": (86400, 3600),
    r"(\d+)-(\d\d?):([0-5]\d)": (86400, 3600, 60),
    r"(\d+)-(\d\d?):([0-5]\d):([0-5]\d)": (86400, 3600, 60, 1),
}
_A_DURATION = "a duration such as 100ms, 2s, 1h30m or 02:00:00"
# A bare K, M or G is binary, as in Slurm and Docker. KB, MB and GB are decimal.
_BYTES: dict[str, float] = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_ON = ("1", "true", "t", "yes", "y", "on", "enable", "enabled")
_OFF = ("0", "false", "f", "no", "n", "off", "disable", "disabled", "none")
_BOOLEANS = dict.fromkeys(_ON, True) | dict.fromkeys(_OFF, False)
_MIN_SIZE = 64 << 10
_MAX_NAME, _MAX_TAGS = 200, 2000


def _unquoted(text: str) -> str:
    """Without the spaces and quotes around it. Docker's `--env-file` and Windows's `set` keep the quotes."""
    text = text.strip()
    quote, inside = text[:1], text[1:-1]
    if len(text) >= 2 and quote in "\"'" and text.endswith(quote) and quote not in inside:
        return inside.strip()
    return text


def _word(value: object) -> str:
    return _unquoted(str(value)).lower()


def _quantity(value: object, units: Mapping[str, float], expected: str) -> float:
    match = re.fullmatch(_QUANTITY, _word(value))
    if match and match[2] in units and math.isfinite(number := float(match[1]) * units[match[2]]):
        return number
    raise ValueError(f"expected {expected}")


def parse_bool(value: object) -> bool:
    try:
        return _BOOLEANS[_word(value)]
    except KeyError:
        raise ValueError("expected 1/0, true/false, yes/no or on/off") from None


def parse_duration(value: object) -> float:
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    text = _word(value)
    for form, units in _CLOCK_FORMS.items():
        if match := re.fullmatch(form, text):
            fields = (_quantity(field, _SECONDS, _A_DURATION) for field in match.groups())
            return sum(field * unit for field, unit in zip(fields, units, strict=True))
    # A unit followed by a digit ends one part of "1h30m". The "e" of "1e3" is no unit.
    parts = re.split(r"(?<=[a-z])(?<![\d.]e)\s*(?=\d)", text)
    if len(parts) > 1 and not text[-1].isalpha():
        raise ValueError(f"expected {_A_DURATION}, with a unit after each number")
    return sum(_quantity(part, _SECONDS, _A_DURATION) for part in parts)


def parse_interval(value: object) -> float:
    if (seconds := parse_duration(value)) <= 0:
        raise ValueError("expected a duration above 0")
    return seconds


def parse_size(value: object) -> int:
    return int(_quantity(value, _BYTES, "a size such as 512M or 1GiB"))


def _parse_max_size(value: object) -> int:
    if (size := parse_size(value)) < _MIN_SIZE:
        raise ValueError("expected at least 64KiB")
    return size


def parse_sampler(value: object) -> SamplerMode:
    modes: tuple[SamplerMode, ...] = ("shared", "per-task", "off")
    for mode in modes:
        if mode == _word(value).replace("_", "-"):
            return mode
    if _word(value) in _OFF:
        return "off"
    raise ValueError("expected shared, per-task or off")


def _parse_stacks(value: object) -> StacksMode:
    if (text := _word(value)) == "thread":
        return "thread"
    if text not in _BOOLEANS:
        raise ValueError("expected on, off or thread")
    return "on" if _BOOLEANS[text] else "off"


def allow_stacks(variables: Mapping[str, str]) -> bool:
    """Whether a process that started with these may be read from outside."""
    stacks, enabled = (_word(variables.get(f"INSTRUMENT_{name}", "")) for name in ("STACKS", "ENABLED"))
    sdk_is_off = _word(variables.get("OTEL_SDK_DISABLED", "")) in _ON
    return stacks not in ("thread", *_OFF) and enabled not in _OFF and not sdk_is_off


def _parse_dir(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in (path := os.fsdecode(value)) or not path:
        raise ValueError("expected a folder")
    return os.path.abspath(os.path.expanduser(path))


def _parse_run_id(value: object) -> str:
    text = str(value).strip()
    if not re.fullmatch(r"\w[\w.:+@=, -]*", text) or len(text.encode()) > 200:
        raise ValueError("expected a folder name of letters, digits, '.', '_' or '-', up to 200 bytes")
    return text


def parse_name(value: object) -> str:
    if not (text := str(value).strip()) or len(text) > _MAX_NAME or not text.isprintable():
        raise ValueError(f"expected a name of up to {_MAX_NAME} printable characters")
    return text


def parse_tags(value: object) -> dict[str, str]:
    """From a mapping, or from `a=1,b=2`, which may be percent-encoded."""
    if isinstance(value, Mapping):
        pairs = [(str(key), str(item)) for key, item in value.items()]
    else:
        from urllib.parse import unquote

        split = [item.partition("=") for item in str(value).split(",") if item.strip()]
        if not all(equals for _, equals, _ in split):
            raise ValueError("expected pairs such as size=large,lr=0.1, with %2C for a comma in a value")
        pairs = [(unquote(key), unquote(item)) for key, _, item in split]
    tags = {key.strip(): item.strip() for key, item in pairs}
    if "" in tags or not "".join([*tags, *tags.values()]).isprintable():
        raise ValueError("expected tags with a key each, and only printable characters")
    return tags


def _tags_as_text(value: object) -> str:
    escaped = {ord(each): f"%{ord(each):02X}" for each in "%,="}
    text = ",".join(f"{key.translate(escaped)}={item.translate(escaped)}" for key, item in parse_tags(value).items())
    if len(text) > _MAX_TAGS:
        raise ValueError(f"expected at most {_MAX_TAGS:,} characters of tags")
    return text


_PARSERS: dict[str, Callable[[object], Any]] = {
    "enabled": parse_bool,
    "dir": _parse_dir,
    "run_id": _parse_run_id,
    "interval": parse_interval,
    "sampler": parse_sampler,
    "max_size": _parse_max_size,
    "exit_timeout": parse_duration,
    "exact_peak": parse_bool,
    "gpu": parse_bool,
    "gpu_sync": parse_bool,
    "name": parse_name,
    "tags": _tags_as_text,
    "stacks": _parse_stacks,
    "stack_interval": parse_interval,
    "faulthandler": parse_bool,
}

configured: dict[str, Any] = {}
borrowed_variables: dict[str, str] = {}
"""The `OTEL_*` variables of the client that this worker serves. In `os.environ`, every task could read its token."""
_current: Settings | None = None


def variable(name: str) -> str:
    """An environment variable without the spaces and quotes around it. Empty means unset."""
    return _unquoted(borrowed_variables.get(name) or os.environ.get(name, ""))


def sdk_disabled() -> bool:
    return variable("OTEL_SDK_DISABLED").lower() in _ON


def parse(name: str, value: object) -> Any:
    """A setting's value as given in code, or an error that names it."""
    if name not in _PARSERS:
        raise TypeError(f"unknown setting {name!r}; the settings are {', '.join(_PARSERS)}")
    try:
        return _PARSERS[name](value)
    except ValueError as error:
        raise ValueError(f"{name}={value!r}: {error}") from None


def _from_environment() -> dict[str, Any]:
    found = {}
    for name, parser in _PARSERS.items():
        key = f"INSTRUMENT_{name.upper()}"
        if text := variable(key):
            try:
                found[name] = parser(text)
            except ValueError as error:
                warn_once(key, f"ignoring {key}={text!r}: {error}")
    if sdk_disabled():
        found["enabled"] = False
    return found


def current() -> Settings:
    """The settings in force. The environment is read at first use, and again after `update`."""
    global _current
    if _current is None:
        _current = Settings(**_from_environment() | configured)
    return _current


def is_enabled() -> bool:
    """As `current().enabled`, but the program may still change the environment before the settings' first use."""
    settings = _current or Settings(**_from_environment() | configured)
    return settings.enabled


def update(changes: Mapping[str, object]) -> None:
    """Apply all of `changes` or none. `None` hands a setting back to the environment."""
    global _current
    parsed = {name: parse(name, value) for name, value in changes.items() if value is not None or name not in _PARSERS}
    for name in changes:
        configured.pop(name, None)
    configured.update(parsed)
    _current = None


def exporters(signal: Literal["TRACES", "METRICS"]) -> list[str]:
    """The exporters that the standard variables ask for. None unless the user names one or an endpoint."""
    if named := variable(f"OTEL_{signal}_EXPORTER").lower():
        names = dict.fromkeys(name.strip() for name in named.split(","))
        return [name for name in names if name not in ("", "none")]
    endpoint = variable(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT") or variable("OTEL_EXPORTER_OTLP_ENDPOINT")
    return ["otlp"] if endpoint else []


def exporting() -> bool:
    return bool(exporters("TRACES") or exporters("METRICS"))
