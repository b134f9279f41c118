"""A wrapper lets go of the arguments as it calls, so that decorating a function does not raise its peak memory."""

import asyncio
import inspect
import weakref

import pytest

from instrument import bind, monitored, profile
from instrument._capture.provider import TracerProvider
from instrument.testing import capture

DECORATORS = {
    "profile": profile("step"),
    "monitored": monitored,
    "limited": monitored(max_time=600),
    "tracer": TracerProvider().get_tracer("library").start_as_current_span("step"),
    "stacked": lambda function: monitored(profile("step")(function)),
}


class Table:
    def __init__(self):
        Table.latest = weakref.ref(self)


def is_freed():
    return Table.latest() is None


def plain(table, scale=1):
    del table
    return is_freed()


def by_keyword(*, scale=1, table):
    del table
    return is_freed()


def with_options(table, *more, scale=1, **options):
    del table, more, options
    return is_freed()


def only_tables(*tables):
    del tables
    return is_freed()


def only_options(**options):
    options.clear()
    return is_freed()


def generator(table, **options):
    del table
    yield is_freed()


async def coroutine(table, *more):
    del table
    return is_freed()


async def async_generator(table):
    del table
    yield is_freed()


async def first(items):
    return [item async for item in items].pop()


def in_a_class(decorate):
    class Model:
        @decorate
        def fit(self, table):
            del table
            return is_freed()

    return Model()


LAZY = {
    "generator": lambda decorate: list(decorate(generator)(Table(), scale=2)).pop(),
    "coroutine": lambda decorate: asyncio.run(decorate(coroutine)(Table(), 2)),
    "async generator": lambda decorate: asyncio.run(first(decorate(async_generator)(Table()))),
}
CALLS = LAZY | {
    "positional": lambda decorate: decorate(plain)(Table()),
    "named": lambda decorate: decorate(plain)(scale=2, table=Table()),
    "keyword-only": lambda decorate: decorate(by_keyword)(table=Table()),
    "no options": lambda decorate: decorate(with_options)(Table()),
    "options": lambda decorate: decorate(with_options)(Table(), 1, scale=2, colour="red"),
    "among *args": lambda decorate: decorate(only_tables)(1, Table()),
    "among **kwargs": lambda decorate: decorate(only_options)(table=Table()),
    "method": lambda decorate: in_a_class(decorate).fit(Table()),
    "bound method": lambda decorate: decorate(in_a_class(lambda function: function).fit)(Table()),
}


@pytest.fixture(scope="module", autouse=True)
def _recording():
    with capture():
        yield


@pytest.mark.parametrize("decorate", DECORATORS.values(), ids=DECORATORS)
def test_an_argument_is_freed_when_it_would_be_without_the_decorator(decorate):
    undecorated = {name: call(lambda function: function) for name, call in CALLS.items()}
    assert all(undecorated[name] for name in LAZY)
    assert {name: call(decorate) for name, call in CALLS.items()} == undecorated


@pytest.mark.parametrize("call", LAZY.values(), ids=LAZY)
def test_a_bound_generator_or_coroutine_lets_go_too(call):
    assert call(bind)


def test_any_arguments_arrive_as_they_were_given():
    def echo(first, /, second=2, *more, flag=False, **options):
        return first, second, more, flag, list(options.items())

    odd = {"first": 1, "not a name": 2, "class": 3, "ﬁ": 4, "__debug__": 5, "values": 6}
    calls = [((1,), {}), ((1, 2, 3), {"flag": True, "z": 1, "a": 2}), (range(40), {}), ((1,), odd)]
    wrapped = profile("step")(echo)
    for args, kwargs in calls + [((1,), {name: value}) for name, value in odd.items()]:
        assert wrapped(*args, **kwargs) == echo(*args, **kwargs)
    assert inspect.getfullargspec(wrapped) == inspect.getfullargspec(echo)
