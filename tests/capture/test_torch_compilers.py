"""Code that PyTorch compiles is as it would be without our spans."""

import pytest

from tests.jobs import tree
from tests.missing import need_module

PROGRAM = """
import contextlib, warnings
assert "torch" not in sys.modules
import torch
warnings.simplefilter("error", UserWarning)
in_library = instrument.library("models")

class Nothing:
    def __call__(self, function): return function
def build(ours):
    span, task, scoped = (profile, monitored, in_library) if ours else (None,) * 3
    def decorate(kind): return kind("decorated") if ours else Nothing()

    @decorate(span)
    def inner(x, scale=2): return torch.relu(x) * scale
    @decorate(task)
    def measured(x): return x.cos()
    @decorate(span)
    def parts(x):
        yield x + 1
        yield x + 2
    @decorate(span)
    def breaks(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2
    class Model(torch.nn.Module):
        @decorate(span)
        def forward(self, x): return torch.nn.functional.gelu(x) + inner(x)

    def blocks(x):
        with profile("outer", {"shape": x.shape}) as span, monitored("task") as task, in_library("scoped"):
            x = x + 1
            span.set_attribute("mean", x), task.add_event("added"), mark("here")
            for item in instrument.iterate("wait", [1, 2]):
                x = x * item
            return x
    def no_blocks(x): return (x + 1) * 1 * 2
    def broken_block(x):
        with profile("outer"):
            x = x + 1
            torch._dynamo.graph_break()
            return x * 2
    def broken_as(x):
        with profile("outer") as span:
            x = x + 1
            torch._dynamo.graph_break()
            span.set_attribute("late", 1)
            return x * 2
    return Model, broken_as if ours else inner, {
        "blocks": blocks if ours else no_blocks,
        "decorators": lambda x: measured(inner(x, scale=3)).sin(),
        "generator": lambda x: sum(parts(x)),
        "decorated itself": inner,
        "module": Model(),
        "break in a function": lambda x: breaks(x.sin()).cos(),
        "break in a block": broken_block if ours else breaks,
    }

x = torch.arange(4.0)
def compiled(name, function):
    torch._dynamo.reset()
    graphs = []
    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
        return graph
    run = torch.compile(function, backend=backend, fullgraph="break" not in name)
    return [run(x).tolist() for _ in range(3)], graphs

(Model, broken_as, cases), (Plain, plain, references) = build(True), build(False)
expected = {name: compiled(name, function) for name, function in references.items()}
# The first round compiles before any span has run.
for enabled in (True, False):
    instrument.configure(enabled=enabled)
    for name, function in cases.items():
        assert (found := compiled(name, function)) == expected[name], (name, found, expected[name])
instrument.configure(enabled=True)

# Dynamo cannot resume in a block that has an `as`, and leaves that function to Python.
assert compiled("break", broken_as)[0] == expected["break in a block"][0]

# More decorated functions than one function may have compilations.
for number in range(12):
    exec(f"def add(x): return x + {number}")
    assert torch.compile(profile("add")(add), backend="eager", fullgraph=True)(x)[0] == number
with profile("around"):
    profile("above")(torch.compile(plain, backend="eager"))(x)

warnings.simplefilter("ignore")
with profile("others"):
    for strict in (True, False):
        graphs = [str(torch.export.export(kind(), (x,), strict=strict).graph) for kind in (Model, Plain)]
        assert graphs[0] == graphs[1], graphs
    for made in (torch.jit.trace(Model(), x), torch.fx.symbolic_trace(Model())):
        assert torch.equal(made(x), Plain()(x))

    @profile("scripted")
    def scripted(x: torch.Tensor, scale: float = 2.0): return torch.relu(x) * scale
    class Scripted(torch.nn.Module):
        @monitored
        def forward(self, x): return scripted(torch.abs(x))
    assert torch.equal(torch.jit.script(Scripted())(x), torch.jit.script(scripted)(x))
"""


@pytest.mark.component
def test_compile_export_and_jit_see_through_spans(job):
    need_module("torch")
    recording = job.record(PROGRAM, timeout=170)
    assert tree(recording)["around"] == {"above": {}}
