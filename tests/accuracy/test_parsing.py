"""The parser at a task's edges. With the compiled modules, this holds `calls.h` to the plain one of the sampler."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from instrument._kernel import own, process

COUNTS = st.lists(st.integers(0, 10**18 - 1), min_size=7, max_size=7)
TEXT = b"rchar: %d\nwchar: %d\nsyscr: %d\nsyscw: %d\nread_bytes: %d\nwrite_bytes: %d\ncancelled_write_bytes: %d\n"
seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@seeded
@given(COUNTS)
def test_the_counters_less_our_own(counts):
    text = TEXT % tuple(counts)
    assert own.io_less(text, [1, 2, 3, 4], 10) == process.minus(process.parse_io(text), (11, 2, 3, 4))


@seeded
@given(st.binary(max_size=8).filter(lambda word: word.split() == [word] and not word.isdigit()), st.integers(0, 3))
@example(b"9" * 19, 0)
@example(b"-1", 1)
def test_another_file_under_our_descriptor_gives_no_figure(word, which):
    words = (TEXT % ((5,) * 7)).split()
    assert own.io_less(b" ".join(words[:11]), [0] * 4, 0) is None
    assert own.io_less(b" ".join([word + b"?", *words[1:]]), [0] * 4, 0) is None
    words[(1, 3, 9, 11)[which]] = word
    assert own.io_less(b" ".join(words), [0] * 4, 0) is None
