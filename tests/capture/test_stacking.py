"""The wrapper passes for the original, above and below other decorators."""

import asyncio
import contextlib
import functools
import inspect
import pickle
import random
import typing

import click
import pytest
from click.testing import CliRunner

from instrument import mark, monitored, profile
from instrument.testing import capture
from tests.jobs import named, tree

both = pytest.mark.parametrize("decorate", [profile("work"), monitored("work")], ids=["profile", "monitored"])
either_order = pytest.mark.parametrize("above", [True, False], ids=["above", "below"])


def stacked(ours, theirs, above):
    return (lambda function: ours(theirs(function))) if above else (lambda function: theirs(ours(function)))


def random_parameters(draw):
    """Among them are the names that the wrapper itself uses."""
    names = draw.sample(["a", "b", "function", "make", "error", "scope", "p0", "p1", "args", "kwargs", "é", "item"], 8)
    positional = [name + "=1" * (at > 1) for at, name in enumerate(names[: draw.randrange(4)])]
    if positional and draw.random() < 0.5:
        positional.insert(draw.randint(1, len(positional)), "/")
    keywords = [name + "=2" * draw.randrange(2) for name in names[4 : 4 + draw.randrange(3)]]
    star = [f"*{names[6]}"] if draw.random() < 0.5 else ["*"] * bool(keywords)
    return ", ".join(positional + star + keywords + [f"**{names[7]}"] * draw.randrange(2)), names


def outcome(finish, function, args, kwargs):
    try:
        started = function(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return finish(started)


def finished(awaitable):
    with pytest.raises(StopIteration) as stop:
        awaitable.send(None)
    return stop.value.value


KINDS = {
    "def f({}) -> 'int': return dict(locals())": lambda result: result,
    "def f({}): yield dict(locals())": next,
    "async def f({}): return dict(locals())": finished,
    "async def f({}): yield dict(locals())": lambda items: finished(anext(items)),
}


@both
def test_any_parameters_are_seen_and_bound_as_in_the_original(decorate):
    draw = random.Random(0)
    with capture():
        for _ in range(100):
            (source, finish), (parameters, names) = draw.choice(list(KINDS.items())), random_parameters(draw)
            exec(source.format(parameters), space := {})
            original, wrapper = space["f"], decorate(space["f"])
            assert inspect.getfullargspec(wrapper) == inspect.getfullargspec(original)
            assert inspect.signature(wrapper, eval_str=True) == inspect.signature(original, eval_str=True)
            for _ in range(10):
                call = range(draw.randrange(4)), dict.fromkeys(draw.sample(names[:6], draw.randrange(3)), 9)
                expected = outcome(finish, original, *call)
                assert outcome(finish, wrapper, *call) == expected
                if isinstance(expected, dict) and "/" not in parameters:  # `getcallargs` ignores that mark.
                    assert inspect.getcallargs(wrapper, *call[0], **call[1]) == expected


@both
def test_callables_that_are_no_functions_show_their_parameters(decorate):
    class Model:
        def __call__(self, x, y=2):
            pass

    for target in (Model(), Model().__call__, functools.partial(Model(), y=3), functools.cache(Model.__call__), divmod):
        assert inspect.signature(decorate(target)) == inspect.signature(target)
        assert {"x", "y"} <= {*(spec := inspect.getfullargspec(decorate(target))).args, *spec.kwonlyargs}


@profile("cached")
@functools.cache
def cached_at_module_level(x):
    return x


@both
@either_order
def test_a_cache(decorate, above):
    class Table:
        @stacked(decorate, functools.lru_cache(8), above)
        def row(self, number: int):
            return [number]

    table = Table()
    with capture() as captured:
        assert table.row(1) is table.row(1)
        assert (table.row.cache_info().hits, table.row.__name__) == (1, "row")
        Table.row.cache_clear()
    assert Table.row.cache_info().currsize == 0 and typing.get_type_hints(Table.row) == {"number": int}
    assert len(captured.spans) == (2 if above else 1)
    assert pickle.loads(pickle.dumps(cached_at_module_level)) is cached_at_module_level


@both
@either_order
def test_a_context_manager_is_covered_from_its_setup_to_its_cleanup(decorate, above):
    @stacked(decorate, contextlib.contextmanager, above)
    def opened(name):
        mark("set up")
        with contextlib.suppress(KeyError):
            yield name
        mark("cleaned up")

    @stacked(decorate, contextlib.asynccontextmanager, above)
    async def connected():
        mark("set up")
        yield
        mark("cleaned up")

    async def main():
        async with connected():
            pass

    with capture() as captured:
        with opened("x") as name:
            raise KeyError(name)
        asyncio.run(main())
    assert [[event.name for event in span.events] for span in captured.spans] == [["set up", "cleaned up"]] * 2


@both
@either_order
def test_properties_and_other_descriptors(decorate, above):
    class Model:
        @stacked(decorate, property, above)
        def size(self):
            """Its docstring."""
            return self._size

        @stacked(decorate, size.setter, above)
        def size(self, value):
            self._size = value

        @stacked(decorate, functools.cached_property, above)
        def weights(self):
            return []

        @stacked(decorate, functools.singledispatchmethod, above)
        def show(self, value):
            return "anything"

        @show.register
        def _(self, value: int):
            return "a number"

    model = Model()
    with capture() as captured:
        model.size = 3
        assert (model.size, Model.size.__doc__) == (3, "Its docstring.")
        assert model.weights is model.weights
        assert (model.show(""), model.show(1)) == ("anything", "a number")
    assert [(span.name, span.parent_id) for span in captured.spans] == [("work", None)] * (5 if above else 4)


def test_a_bare_monitored_names_a_descriptor_for_its_function():
    class Model:
        size = monitored(property(lambda self: 1))

        @monitored
        @functools.cached_property
        def weights(self):
            return 2

    with capture() as captured:
        assert (Model().size, Model().weights) == (1, 2)
    assert list(tree(captured)) == ["Model.<lambda>", "Model.weights"]


@both
@either_order
def test_single_dispatch(decorate, above):
    @stacked(decorate, functools.singledispatch, above)
    def show(value):
        return "anything"

    show.register(int, lambda value: "a number")
    with capture() as captured:
        assert (show(""), show(1)) == ("anything", "a number")
    assert len(captured.spans) == (2 if above else 1)


@both
@either_order
def test_a_command_that_its_group_runs(decorate, above):
    group = click.Group()

    @stacked(decorate, group.command(), above)
    @click.option("--epochs", default=1)
    def train(epochs):
        mark("trained", {"epochs": epochs})

    with capture() as captured:
        assert CliRunner().invoke(group, ["train", "--epochs", "3"]).exit_code == 0
    assert isinstance(train, click.Command)
    assert named(captured, "work").events[0].attributes == {"epochs": 3}


class Compiled:
    """In the manner of Numba's dispatcher, and of Ray's remote function."""

    def __init__(self):
        self.signatures = []

    def __call__(self, x):
        self.signatures.append(type(x))
        return x

    def __getitem__(self, grid):
        return lambda: grid

    def remote(self):
        return "elsewhere"


@both
def test_a_callable_object_keeps_its_methods_and_state(decorate, caplog, monkeypatch):
    monkeypatch.setattr("instrument._guard._warned", set())
    target = Compiled()
    decorated = decorate(target)
    decorated.debug = True
    holder = type("Holder", (), {"kernel": decorated})()
    with capture() as captured:
        assert (holder.kernel(1), decorated[4](), decorated.signatures) == (1, 4, [int])
    assert len(captured.spans) == 2 and target.debug and isinstance(decorated, Compiled)
    assert pickle.loads(pickle.dumps(decorated)).signatures == [int]
    assert not caplog.text and decorated.remote() == "elsewhere" and "does not cover remote()" in caplog.text


@both
def test_a_decorator_that_returns_before_the_work_gets_a_warning(decorate, caplog, monkeypatch):
    monkeypatch.setattr("instrument._guard._warned", set())

    def numbers():
        yield 1

    with capture():
        assert decorate(functools.wraps(numbers)(lambda: list(numbers())))() == [1] and not caplog.text
        assert list(decorate(functools.wraps(numbers)(lambda: numbers()))()) == [1]
    assert "numbers covers only the call" in caplog.text


def test_a_task_takes_attributes_and_events_and_both_work_with_async_with():
    async def fetch():
        async with monitored() as task, profile("inner") as span:
            await asyncio.sleep(0)
            task.set_attribute("rows", 1)
            task.set_attributes({"path": None})
            task.add_event("halfway", {"n": 2})
            span.set_attribute("late", True)
        task.set_attribute("too late", 1)
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(profile("fails"))
            await stack.enter_async_context(monitored("too"))
            raise KeyError

    with capture() as captured, pytest.raises(KeyError):
        asyncio.run(fetch())
    assert tree(captured) == {"fetch": {"inner": {}}, "fails": {"too": {}}}
    task = captured.task("fetch")
    assert (task.attributes["rows"], task.attributes["path"], task.events[0].attributes) == (1, "None", {"n": 2})
    assert "too late" not in task.attributes and named(captured, "inner").attributes == {"late": True}
    assert named(captured, "fails").error_type == named(captured, "too").error_type == "KeyError"
