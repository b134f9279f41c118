"""`profile` and `monitored` on every kind of function."""

import asyncio
import dataclasses
import functools
import gc
import inspect
import pickle
import sys
import traceback
import types

import pytest
from opentelemetry import trace

from instrument import monitored, profile
from instrument.testing import capture
from tests.jobs import named, tree

both = pytest.mark.parametrize("decorate", [profile, monitored], ids=["profile", "monitored"])


@monitored
@profile("inner")
def at_module_level(a, /, b=2, *, c=3):
    """Its docstring."""
    return a + b + c


def test_a_decorated_function_looks_and_pickles_like_the_original():
    assert (at_module_level.__name__, at_module_level.__doc__) == ("at_module_level", "Its docstring.")
    assert str(inspect.signature(at_module_level)) == "(a, /, b=2, *, c=3)"
    assert pickle.loads(pickle.dumps(at_module_level)) is at_module_level
    with capture() as captured:
        assert at_module_level(1, c=4) == 7
    assert tree(captured) == {"at_module_level": {"inner": {}}}


@both
def test_methods_of_every_sort(decorate):
    class Model:
        @decorate("method")
        def method(self, x):
            return self, x

        @decorate("outside")
        @classmethod
        def made(cls):
            return cls

        @staticmethod
        @decorate("inside")
        def static(x):
            return x

        async def __call__(self):
            return 1

    model = Model()
    with capture() as captured:
        assert (model.method(1), model.made(), model.static(2)) == ((model, 1), Model, 2)
        assert decorate("partial")(functools.partial(pow, 2))(3) == 8
        assert asyncio.run(decorate("object")(model)()) == 1
        with pytest.raises(TypeError):
            decorate("class")(Model)
    assert list(tree(captured)) == ["method", "outside", "inside", "partial", "object"]


def test_a_task_is_named_for_its_function():
    class Model:
        @monitored
        def fit(self):
            with monitored():
                pass

    @monitored(attributes={"a": 1})
    def train():
        Model().fit()

    with capture() as captured:
        train()
    assert tree(captured) == {"train": {"Model.fit": {"fit": {}}}}
    assert captured.task("train").attributes["a"] == 1


@both
def test_coroutines_keep_their_own_children_while_they_overlap(decorate):
    @decorate("fetch")
    async def fetch(name, both_started):
        both_started.append(name)
        while len(both_started) < 2:
            await asyncio.sleep(0)
        with profile(name):
            await asyncio.sleep(0)
        return name

    async def main():
        started = []
        return await asyncio.gather(fetch("a", started), fetch("b", started))

    assert inspect.iscoroutinefunction(fetch)
    with capture() as captured:
        assert asyncio.run(main()) == ["a", "b"]
    assert tree(captured) == {"fetch": {"a": {}, "b": {}}}
    assert named(captured, "a").parent_id != named(captured, "b").parent_id


@both
def test_a_cancelled_coroutine_cleans_up_and_ends(decorate):
    @decorate("wait")
    async def wait():
        try:
            await asyncio.Event().wait()
        finally:
            with profile("cleanup"):
                await asyncio.sleep(0)

    async def main():
        task = asyncio.create_task(wait())
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with capture() as captured:
        asyncio.run(main())
    assert tree(captured) == {"wait": {"cleanup": {}}}
    assert all(span.ended and span.status == "unset" for span in captured.spans)


@both
def test_a_generators_span_is_current_only_while_it_runs(decorate):
    @decorate("echo")
    def echo():
        with profile("body"):
            got = yield "first"
            try:
                yield got
            except KeyError:
                with profile("caught"):
                    pass
                yield "recovered"
        return "done"

    assert inspect.isgeneratorfunction(echo)
    with capture() as captured, profile("consumer") as consumer:
        generator = echo()
        assert next(generator) == "first"
        assert trace.get_current_span() is consumer
        with profile("between"):
            assert generator.send("sent") == "sent"
        assert generator.throw(KeyError()) == "recovered"
        with pytest.raises(StopIteration, match="done"):
            next(generator)
        assert trace.get_current_span() is consumer
    assert tree(captured) == {"consumer": {"echo": {"body": {"caught": {}}}, "between": {}}}
    assert all(span.ended and span.status == "unset" for span in captured.spans)


@both
def test_a_generator_that_is_dropped_ends_and_one_never_started_records_nothing(decorate):
    @decorate("numbers")
    def numbers():
        yield from range(10)

    with capture() as captured:
        numbers()
        next(numbers())
        gc.collect()
    assert [(span.name, span.ended, span.status) for span in captured.spans] == [("numbers", True, "unset")]


@both
def test_async_generators(decorate, caplog):
    @decorate("stream")
    async def stream():
        try:
            got = yield "first"
            try:
                yield got
            except KeyError:
                yield "recovered"
        finally:
            with profile("cleanup"):
                await asyncio.sleep(0)

    left_open = []

    async def main():
        generator = stream()
        assert await anext(generator) == "first"
        assert trace.get_current_span() is trace.INVALID_SPAN
        assert await generator.asend("sent") == "sent"
        assert await generator.athrow(KeyError()) == "recovered"
        await generator.aclose()
        assert [item async for item in stream()] == ["first", None]
        left_open.append(stream())
        await anext(left_open[0])

    assert inspect.isasyncgenfunction(stream)
    with capture() as captured:
        asyncio.run(main())
    assert tree(captured) == {"stream": {"cleanup": {}}}
    assert [(span.ended, span.status) for span in captured.spans] == [(True, "unset")] * 6
    assert not caplog.records


@both
def test_an_exception_comes_out_with_the_traceback_that_it_would_have_had(decorate):
    def function():
        raise ValueError

    def generator():
        yield function()

    async def coroutine():
        function()

    def frames(wrap):
        found = []
        for call in (wrap(function), lambda: next(wrap(generator)()), lambda: wrap(coroutine)().send(None)):
            with pytest.raises(ValueError) as raised:
                call()
            found.append(traceback.extract_tb(raised.tb))
        # Python 3.10 keeps the frames of the wrapper that re-raises.
        ours = ("wrapper", "__next__", "step") if sys.version_info < (3, 11) else ()
        return [[f.name for f in each if f.name not in ours] for each in found]

    with capture() as captured:
        assert frames(decorate("x")) == frames(lambda plain: plain)
    assert [span.error_type for span in captured.spans] == ["ValueError"] * 3


def test_on_finish_gets_the_usage_even_on_failure_and_cannot_hide_the_result(caplog):
    seen = []

    @monitored(on_finish=seen.append)
    def fails():
        raise KeyError

    with capture() as captured:
        with pytest.raises(KeyError):
            fails()
        with monitored("block", on_finish=seen.append) as task:
            pass
        assert monitored(on_finish=lambda usage: 1 / 0)(lambda: "result")() == "result"
    assert seen == [captured.task("fails").usage, captured.task("block").usage]
    assert task.usage == seen[1]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"name": 1}, TypeError),
        ({"attributes": [1]}, TypeError),
        ({"on_finish": 1}, TypeError),
        ({"interval": 0}, ValueError),
        ({"interval": -1}, ValueError),
        ({"interval": float("nan")}, ValueError),
        ({"sampler": "sometimes"}, ValueError),
    ],
)
def test_a_bad_argument_of_monitored_raises_at_once(arguments, error):
    with pytest.raises(error):
        monitored(**arguments)


@both
def test_an_exception_that_refuses_assignment_passes_through(decorate):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    @decorate("fail")
    def fail():
        raise Frozen(3)

    with capture(), pytest.raises(Frozen):
        fail()


@both
def test_a_generator_based_coroutine_can_still_be_awaited(decorate):
    @decorate("old")
    @types.coroutine
    def old():
        yield
        return 7

    async def main():
        return await old()

    with capture() as captured:
        assert asyncio.run(main()) == 7
    assert tree(captured) == {"old": {}}


def test_a_task_that_starts_its_own_successor_keeps_none_of_those_before_it():
    from instrument._capture.usage.totals import TaskTotals

    @monitored
    async def poll(left, done):
        if left:
            running.add(asyncio.create_task(poll(left - 1, done)))
            await asyncio.sleep(0)
        else:
            running.clear()
            gc.collect()
            done.set_result(sum(type(each) is TaskTotals for each in gc.get_objects()))

    async def main():
        done = asyncio.get_running_loop().create_future()
        await poll(300, done)
        return await done

    running = set()
    with capture():
        assert asyncio.run(main()) < 50


def test_a_finished_task_pickles_with_its_usage():
    with capture(), monitored("task") as task:
        pass
    assert pickle.loads(pickle.dumps(task)).usage == task.usage
