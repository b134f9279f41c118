"""Seeded changes to a recording. Most re-seal the checksums, or they would get no further than the reader."""

import json
import struct

from instrument._journal import attributes, engine, format, model
from instrument._journal.usage import FIELDS
from tests.journal import segments
from tests.journal.test_format_1 import FIXTURE

INTEGERS = [0, 1, 2, 255, 2**16 - 1, 2**31, 2**32 - 1, 2**53, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
FLOATS = [0.0, -0.0, -1.0, 0.5, 5e-324, 1e-9, 1e18, 9e29, -9e29, 1e308, float("inf"), float("nan")]
TEXTS = ["", "a", "step", "\x1b[2J\x07\x9b", "\0", "a\nb\r", "\u202e", "[/bold]", "</script>", "界" * 300, "killed"]
TEXTS += ["oom_killed", "../..", "0" * 48, "f" * 16, "dask", "1", "%s{}"]
KEYS = [value for name, value in vars(engine).items() if name.isupper() and isinstance(value, str)]
KEYS += ["error.type", "instrument.signal", "cname", "name", "parent", "trace_state", format.SCOPE, format.TRUNCATED]
KEYS += ["instrument.task.cpu_time", "exception.message", "code.file.path", "code.line.number", ""]
FACTS = [*vars(model.Process("")), "exited", "start", "pid_space", "service", "resource", "provider_resource"]
FACTS += ["wrapper", "exports", "time", "cause", "gpu", "spans", "instrument", "uuid", "utilization", "memory_used"]


def seed():
    """The files of the fixture by name: a segment as its header's fields and its records, the others as bytes."""
    files = {}
    for path in sorted((FIXTURE / "recording").iterdir()):
        files[path.name] = data = path.read_bytes()
        if path.suffix == ".seg":
            parts = segments.records(data)
            steps = [subject(part) for part in parts if part[0] == format.BEGIN and b"step" in part][3:]
            files[path.name] = format.HEADER.unpack_from(data)[3], [p for p in parts if subject(p) not in steps]
    files["dropped.json"] = b"{}"
    return files


def subject(record):
    return format.HEAD.unpack_from(record)[4]


def scalar(random):
    integer = random.choice(INTEGERS[:-2]) * random.choice([1, -1])
    return random.choice([integer, random.choice(FLOATS), random.choice(TEXTS), random.random() < 0.5, b"\xff"])


def some_attributes(random):
    def value():
        return tuple(scalar(random) for _ in range(random.randrange(4))) if random.random() < 0.3 else scalar(random)

    return attributes.encode({random.choice(KEYS): value() for _ in range(random.randrange(6))})


def json_value(random):
    odd = random.choice([None, "\ud800", 10**400, [], {}, [[None]], {"a": [1]}, True])
    found = scalar(random)
    return odd if isinstance(found, bytes) or random.random() < 0.3 else found


def change_json(random, data):
    try:
        values = dict(json.loads(data))
    except (ValueError, TypeError):
        values = {}
    for _ in range(random.randint(1, 4)):
        values[random.choice(random.choice([FACTS, list(values) or FACTS]))] = json_value(random)
    return json.dumps(values).encode()


def change_bytes(random, data):
    data, at = bytearray(data), random.randrange(len(data) + 1)
    match random.randrange(6):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 8] = struct.pack("<Q", random.choice(INTEGERS))
        case 2:
            data[at : at + 8] = struct.pack("<d", random.choice(FLOATS))
        case 3:
            data[at:at] = random.randbytes(random.randrange(40))
        case 4:
            size = random.randrange(300)
            data[at : at + size] = bytes(size)
        case _:
            data[at : at + 1] = random.randbytes(1)
    return bytes(data)


def reseal(body):
    body = body.ljust(format.HEAD.size, b"\0")
    return format.seal(body[:2] + struct.pack("<I", len(body) + format.CHECKSUM.size) + body[6:])


def new_record(random, parts):
    """A well-formed record with odd values, about something that is already there."""
    time, about = format.HEAD.unpack_from(random.choice(parts))[3:]
    time = random.choice([time, time, time + 10**9, random.choice(INTEGERS)])
    time = (time + 2**63) % 2**64 - 2**63
    kind, text = random.randint(format.BEGIN, format.GPU + 1), random.choice(TEXTS)
    if kind in (format.BEGIN, format.GPU + 1):
        own = random.choice([random.getrandbits(64), subject(random.choice(parts))])
        return segments.begin(own, text, about, time, some_attributes(random), random.randrange(32))
    if format.ATTRIBUTES <= kind <= format.LINEAGE:
        kind = random.choice([kind, kind, kind, format.ORIGIN])
        return format.note(kind, time, about, text, some_attributes(random), random.choice([0, 1, 2, 8, 255]))
    if format.FIRST <= kind <= format.SAMPLE:
        count = random.choice([0, 3, len(FIELDS), 30])
        return format.numbers(kind, time, about, [random.choice(FLOATS + INTEGERS) for _ in range(count)])
    return format.record(kind, time, about, b"" if kind == format.END else change_json(random, b"{}"))


def change_records(random, parts):
    at = random.randrange(len(parts))
    body = parts[at][:-4]
    match random.randrange(8):
        case 0 if len(parts) > 1:
            del parts[at]
        case 1:
            parts.insert(random.randrange(len(parts)), parts[at])
        case 2:
            parts[at] = reseal(change_bytes(random, body))
        case 3:
            parts[at] = reseal(body[:6] + struct.pack("<Q", random.choice(INTEGERS)) + body[14:])
        case 4 if body[0] >= format.PROCESS:
            parts[at] = reseal(body[: format.HEAD.size] + change_json(random, body[format.HEAD.size :]))
        case 4 if format.FIRST <= body[0] <= format.SAMPLE:
            place = format.HEAD.size + 8 * random.randrange(len(FIELDS))
            parts[at] = reseal(body[:place] + struct.pack("<d", random.choice(FLOATS)) + body[place + 8 :])
        case _:
            parts.insert(at + 1, new_record(random, parts))


def mutate(random, files):
    """The bytes of each file of a changed recording."""
    found = {}
    for name, content in files.items():
        if isinstance(content, bytes):
            data = change_json(random, content) if random.random() < 0.2 else content
        else:
            anchor, parts = content[0], list(content[1])
            for _ in range(random.choice([0, 1, 3, 10, 40])):
                change_records(random, parts)
            header = [anchor, 0, 0]
            if random.random() < 0.1:
                header = [random.choice(INTEGERS[:-2]) * random.choice([1, -1]), *random.choices(INTEGERS, k=2)]
            data = segments.segment(parts, *header)
        for _ in range(random.choice([0, 0, 0, 0, 1, 8])):
            data = change_bytes(random, data)
        if random.random() > 0.05:
            found[name] = data
    return found
