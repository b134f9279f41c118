"""Counts the words in Python's own `email` package with Parsl. Run it, then: instrument report"""

import email
import os

import parsl
from parsl import Config, File, HighThroughputExecutor, bash_app, python_app

from instrument import profile
from instrument.integrations.parsl import enable

PARTS = 4


@bash_app
def find_sources(folder, outputs=()):
    import shlex

    return f"find {shlex.quote(folder)} -name '*.py' > {shlex.quote(str(outputs[0]))}"


@python_app
def count_words(part, parts, inputs=()):
    import re
    from collections import Counter
    from pathlib import Path

    from instrument import profile

    with profile("read"):
        texts = [Path(name).read_text() for name in Path(inputs[0]).read_text().splitlines()[part::parts]]
    return Counter(word for text in texts for word in re.findall(r"[a-z]{4,}", text))


@python_app
def merge(first, *others):
    return sum(others, first)


if __name__ == "__main__":
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=2)
    with parsl.load(Config(executors=[executor], usage_tracking=0)):
        enable()
        with profile("word count"):
            found = find_sources(os.path.dirname(email.__file__), outputs=[File(os.path.abspath("runinfo/sources"))])
            counts = [count_words(part, PARTS, inputs=[found.outputs[0]]) for part in range(PARTS)]
            print("most common:", merge(*counts).result().most_common(3))
