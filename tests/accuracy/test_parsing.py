"""The parser at a task's edges. With the compiled modules, this holds `calls.h` to the plain one of the sampler."""

import sys
import tempfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from instrument._capture.usage.threads import TaskThread, no_io
from instrument._kernel import own, process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the other systems have no such files")
COUNTS = st.lists(st.integers(0, 2**53), min_size=7, max_size=7)
TEXT = b"rchar: %d\nwchar: %d\nsyscr: %d\nsyscw: %d\nread_bytes: %d\nwrite_bytes: %d\ncancelled_write_bytes: %d\n"
seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def counters_in(text, ours=(0, 0, 0, 0)):
    thread = TaskThread(0, all_ours := no_io())
    for index, count in enumerate(ours):
        thread.disown(index, count)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(text)
        found = thread._io_in(own.ProcFile(file.name), thread)
    assert all_ours.tolist() == [ours[0] + len(text), *ours[1:]]
    return found


@seeded
@given(COUNTS)
def test_the_counters_less_our_own(counts):
    text = TEXT % tuple(counts)
    assert counters_in(text, (1, 2, 3, 4)) == process.minus(process.parse_io(text), (1, 2, 3, 4))


@seeded
@given(st.binary(max_size=8).filter(lambda word: word.split() == [word] and not word.isdigit()), st.integers(0, 3))
@example(b"9" * 19, 0)
@example(b"-1", 1)
def test_another_file_under_our_descriptor_gives_no_figure(word, which):
    words = (TEXT % ((5,) * 7)).split()
    assert counters_in(b"") is counters_in(b" ".join(words[:11])) is None
    assert counters_in(b" ".join([b"?" + word, *words[1:]])) is None
    words[(1, 3, 9, 11)[which]] = word
    assert counters_in(b" ".join(words)) is None
