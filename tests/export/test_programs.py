"""An exported program gives eager's answers, before and after its decomposition."""

import copy
import dataclasses
import pickle
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.out_dtype import out_dtype
from torch.export import Dim

import stillrun
from benchmarks.workloads import LARGE, SMALL, build
from eager import Lambda, assert_agree, assert_same, kernels, randn
from stillrun._compat import torchscript as jit

both_forms = pytest.mark.parametrize("decompose", [False, True], ids=["as exported", "decomposed"])


def compiled(model, args, decompose, **settings):
    shapes = torch.export.ShapesCollection()
    for leaf in torch.utils._pytree.tree_leaves((args, settings)):
        if isinstance(leaf, torch.Tensor):
            shapes[leaf] = dict.fromkeys(range(leaf.dim()), Dim.AUTO)
    program = torch.export.export(model.eval(), args, **{"dynamic_shapes": shapes} | settings)
    return stillrun.compile(program.run_decompositions() if decompose else program)


def check_exported(model, calls, decompose=False, **settings):
    fast = compiled(model, copy.deepcopy(calls[0]), decompose, **settings)
    loaded = pickle.loads(pickle.dumps(fast))
    assert_agree(loaded, copy.deepcopy(model), calls)
    assert_agree(fast, model, calls)
    return fast


@pytest.mark.parametrize("name", [*SMALL, *LARGE])
def test_a_workload_gets_the_kernels_of_its_script(name):
    model, args = build(name)
    fast = stillrun.compile(torch.export.export(model, args))
    assert_agree(fast, model, [args])
    report, scripted = fast.explain(*args), stillrun.compile(jit.script(model)).explain(*args)
    assert report.fallback_ops == []
    assert name == "lstm_t32" or kernels(report) == kernels(scripted)


@pytest.mark.parametrize("name", ["encoder_tiny_s16", "resnet18_b1"])
def test_a_decomposed_workload_keeps_its_norms_and_pools_in_the_plan(name):
    model, args = build(name)
    fast = stillrun.compile(torch.export.export(model, args).run_decompositions())
    assert_agree(fast, model, [args])
    assert not any(word in op for op in fast.explain(*args).fallback_ops for word in ("norm", "pool", "softmax"))


EXPRESSIONS = {
    "sizes": lambda x: x.view(x.size(0) * x.size(1))[x.size(0) // 2 :] * (x.size(1) % 3 - x.numel()),
    "float sizes": lambda x: x * (x.size(1) ** -0.5) + x.size(0) / 2,
    "min and max": lambda x: x[: torch.sym_min(x.size(0), 3)] + torch.sym_max(x.size(1), 6),
    "a size as a result": lambda x: (x + 1, x.size(0) * 2, None, 1.5, 'naïve "text"\n'),
    "numbers first": lambda x: (2 - x, 2 / x, 2**x, torch.mul(3, x)),
    "odd numbers": lambda x: (
        x.clamp(max=float("inf")),
        x * -0.0,
        x + 1e-30,
        x * 1j,
        x.masked_fill(x > 0, float("nan")),
    ),
    "bools as numbers": lambda x: (torch.full(x.shape, True), (x > 0) + True, (x > 0).masked_fill(x > 1, False)),
    "ints as floats": lambda x: F.layer_norm(F.dropout(x, 0), x.shape[1:], eps=1),
    "dtypes": lambda x: (x.half().double(), x.to(torch.int16), torch.ones(x.size(0), dtype=torch.bool, device="cpu")),
    "formats": lambda x: x[None, None].repeat(1, 2, 1, 1).clone(memory_format=torch.channels_last) + 1,
    "literals": lambda x: torch.tensor([[1.0], [2.0]]).add_(x.sum()) * x[:1],
    "indexing": lambda x: x[:, [0, 2]] + x[torch.arange(x.size(0)), 1, None],
    "several results": lambda x: (*x.topk(2), x.sort(0).indices, [part + 1 for part in x.chunk(2, 1)][1]),
    "sizes from data": lambda x: x[x > 0].sum() * x.max().item() + x.nonzero().size(0),
    "bits": lambda x: x.view(torch.int32) + 1,
    "a number to copy": lambda x: x.clone().copy_(2) + x,
    "checked algebra": lambda x: torch.linalg.inv(x @ x.t() + torch.eye(x.size(0))),
    "random": lambda x: x + torch.rand(x.shape),
    "strings": lambda x: torch.einsum("ij,kj->ik", x, F.gelu(x, approximate="tanh")),
    "cond on data": lambda x: torch.cond(x.sum() > 0, lambda y: (y + 1, y * 2), lambda y: (y - 1, y * 3), (x,)),
    "cond on a size": lambda x: torch.cond(x.size(0) > 4, torch.sin, torch.cos, (x,)),
    "while": lambda x: torch.while_loop(
        lambda i, y: y.abs().sum() < 500, lambda i, y: (i + 1, y * 2 + x), (torch.zeros(()), x * 1)
    ),
    "while on an int": lambda x: torch.while_loop(lambda i, y: i < x.size(0), lambda i, y: (i + 1, y + x), (0, x * 1)),
}


@both_forms
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_matches_eager(name, decompose):
    calls = [randn((4, 6)), randn((7, 8)), (-torch.rand(5, 4),), (torch.rand(4, 6),)]
    check_exported(Lambda(EXPRESSIONS[name]), calls, decompose)


@both_forms
def test_buffers_and_arguments_are_written(decompose):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))
            self.register_buffer("calls", torch.zeros(3), persistent=False)
            self.gain = torch.full((3,), 2.0)

        def forward(self, x, total):
            self.total += x.mul_(self.gain).sum(0)
            self.calls += 1
            total[0] = self.total[1]
            return self.total * self.calls

    check_exported(Model(), [randn((rows, 3), (4,)) for rows in (2, 5, 2)], decompose)


@both_forms
def test_buffers_that_take_each_others_values_are_written_at_once(decompose):
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("near", torch.ones(3))
            self.register_buffer("far", torch.zeros(3))

        def forward(self, x):
            y = self.near + self.far
            self.far.copy_(self.near)
            self.near.copy_(x)
            return y

    check_exported(Delay(), [randn((3,)) for _ in range(3)], decompose)


def test_a_decomposed_reshape_takes_other_strides():
    check_exported(Lambda(lambda x: x.flatten() + 1), [randn((3, 4)), (torch.randn(4, 3).t(),)], decompose=True)


def test_rounding_to_digits_is_refused():
    with pytest.raises(NotImplementedError, match="round"):
        compiled(Lambda(lambda x: x + round(x.size(0) / 7, 2)), randn((3,)), False)


@pytest.mark.parametrize("enabled", [False, True])
def test_autocast_and_no_grad_blocks_match_eager(enabled):
    def model(x):
        with torch.no_grad(), torch.autocast("cpu", enabled=enabled):
            return x @ x.t()

    check_exported(Lambda(model), [randn((3, 5)), randn((4, 2))])


Pair = namedtuple("Pair", ["left", "right"])


@dataclasses.dataclass
class Request:
    x: torch.Tensor
    extras: dict


torch.export.register_dataclass(Request, serialized_type_name="tests.Request")


class Nested(nn.Module):
    def forward(self, plain, größe, request, *rest, gain, **named):
        y = plain["a"][0] + plain["b"][1] + größe.left + request.x * request.extras[1] + rest[0] * gain + named["a-b"]
        return {"pair": Pair(y, größe.right), "request": Request(-y, {}), "list": [y * 2, 3]}


def nested_call(rows):
    a, b, c, d, e, f, g, h, i = randn(*[(rows, 2)] * 9)
    return ({"a": [a, b], "b": [c, d]}, Pair(e, f), Request(g, {1: 2.5, "n": None}), h), {"a-b": i, "gain": 3}


@pytest.mark.parametrize("stored", [False, True])
def test_nested_and_keyword_arguments_and_results(stored):
    args, kwargs = nested_call(3)
    fast = compiled(Nested(), args, False, kwargs=kwargs)
    fast = pickle.loads(pickle.dumps(fast)) if stored else fast
    for rows in (3, 5):
        args, kwargs = nested_call(rows)
        got, want = fast(*args, **dict(reversed(kwargs.items()))), Nested()(*args, **kwargs)
        assert (type(got["pair"]).__name__, type(got["request"]).__name__) == ("Pair", "Request")
        assert_same(*(torch.utils._pytree.tree_leaves(result) for result in (got, want)))
    assert fast.explain(*args, **kwargs).fallback_ops == []
    with pytest.raises(TypeError, match="by position"):
        fast(*args, *kwargs.values())
    with pytest.raises(TypeError, match="'gain' is missing"):
        fast(*args, **{"a-b": kwargs["a-b"]})
    with pytest.raises(ValueError, match="'request' does not nest"):
        fast(*args[:2], Request(args[3], {}), args[3], **kwargs)


def test_a_custom_operator_runs_in_the_fallback():
    @torch.library.custom_op("stillrun_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    fast = check_exported(Lambda(lambda x: twice(x + 1)), [randn((3,)), randn((5,))])
    assert fast.explain(*randn((3,))).fallback_ops == ["stillrun_tests::twice"]


def test_another_higher_order_operator_is_named():
    model = Lambda(lambda x: out_dtype(torch.ops.aten.mm.default, torch.int32, x, x))
    with pytest.raises(NotImplementedError, match="out_dtype"):
        compiled(model, (torch.ones(2, 2, dtype=torch.int8),), False)


def test_an_exported_model_is_the_child_of_a_traced_parent():
    model = Lambda(lambda x: Pair(x + 1, x * 2))
    fast = compiled(model, randn((3,)), False)
    parent = Lambda(lambda x: fast(x).right)
    parent.child = fast
    assert_agree(jit.trace(parent, randn((3,))), lambda x: model(x).right, [randn((5,))])


def test_no_route_warns_of_torchscript(tmp_path):
    code = """
import pickle, stillrun, torch
model, x = torch.nn.Linear(3, 2).eval(), torch.ones(2, 3)
torch.export.save(torch.export.export(model, (x,)), "model.pt2")
for fast in (stillrun.compile(model), stillrun.compile(model, x), stillrun.load("model.pt2")):
    fast.save("saved.pt")
    for other in (fast, stillrun.load("saved.pt"), pickle.loads(pickle.dumps(fast))):
        torch.testing.assert_close(other(x), model(x))
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="stillrun")(x), model(x))
"""
    run = subprocess.run([sys.executable, "-W", "always", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "torch.jit" not in run.stderr and "TorchScript" not in run.stderr
