"""TorchScript's operators that take or give any number of values, and those that can never run here."""

import io
import pickle

import pytest
import torch
from torch import Tensor, nn

import stillrun
from eager import assert_agree, check, define, randn
from stillrun._compat import torchscript as jit

SOURCES = {
    "tolist": "sizes: List[int] = (x[0] > 9).long().add(1).tolist()\n    return [p.mean(1) for p in x.split(sizes, 1)]",
    "nested tolist": "rows: List[List[float]] = x.tolist()\n    return rows",
    "tolist of a number": "value: float = x.sum().tolist()\n    return value",
    "tolist of a constant": "steps: List[int] = torch.arange(x.size(0)).tolist()\n    return steps",
    "format": "return '{} of {}'.format(x.size(0), 'rows'), 'none'.format()",
    "percent": "return '%d of %s' % (x.size(0), 'rows')",
    "einsum": "return torch.einsum(x, [0, 1], x, [2, 1], [0, 2])",
    "has_torch_function": "return torch.overrides.has_torch_function((x, x))",
}


@pytest.mark.parametrize("name", SOURCES)
def test_what_a_script_can_say(name):
    check(define(f"def forward(x):\n    {SOURCES[name]}"), [randn((2, 3)), randn((4, 2))])


# As TorchScript's own passes leave them.
NODES = {
    "prim::ConstantChunk[chunks=2, dim=0](%x)": ("Tensor", 2),
    "prim::VarConcat(%x, %x, %zero)": ("Tensor", 1),
    "prim::VarStack(%x, %x, %x, %zero)": ("Tensor", 1),
    "prim::BroadcastSizes(%sizes, %sizes)": ("int[]", 1),
    "prim::ChunkSizes[chunks=2, dim=0](%sizes)": ("int[]", 2),
    "prim::AutogradAnyNonZero(%x, %x)": ("bool", 1),
    "prim::AutogradAllNonZero(%x, %x)": ("bool", 1),
    "prim::AutogradAllZero(%x, %x)": ("bool", 1),
    "prim::MMTreeReduce(%x, %x, %x, %x)": ("Tensor", 1),
    "prim::MMBatchSide[side=0](%x, %x, %x)": ("Tensor", 2),
}


@pytest.mark.parametrize("node", NODES)
def test_what_a_pass_can_leave(node):
    kind, count = NODES[node]
    names = [f"%r{i}" for i in range(count)]
    graph = torch._C.parse_ir(f"""graph(%x : Tensor):
      %zero : int = prim::Constant[value=0]()
      %sizes : int[] = aten::size(%x)
      {", ".join(f"{name} : {kind}" for name in names)} = {node}
      %all : ({", ".join([kind] * count)}) = prim::TupleConstruct({", ".join(names)})
      return (%all)""")
    function = torch._C._create_function_from_graph("forward", graph)
    with torch.jit.optimized_execution(False):
        assert_agree(stillrun.compile(function), function, [randn((4, 4)), randn((2, 2))])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.scale = nn.Parameter(torch.randn(4, 1, 1))

    def forward(self, x):
        y = nn.functional.hardswish(self.first(x))
        return (self.second(y) * self.scale + y).relu().mean([2, 3])


def test_a_module_that_was_optimized_for_inference_runs_and_says_why_it_cannot_be_saved():
    model = Residual().eval()
    optimized = jit.optimize_for_inference(jit.script(model))
    assert "MKLDNN" in str(optimized.graph)
    fast = stillrun.compile(optimized)
    assert_agree(fast, model, [randn((1, 4, 6, 6)), randn((2, 4, 5, 7))])
    for save in (pickle.dumps, lambda fast: fast.save(io.BytesIO())):
        with pytest.raises(RuntimeError, match=r"cannot save.*optimize_for_inference"):
            save(fast)


class Forces(nn.Module):
    def forward(self, x: Tensor):
        x = x.detach().requires_grad_(True)
        return torch.autograd.grad([x.square().sum()], [x])[0]


class Backward(nn.Module):
    def forward(self, x: Tensor):
        x.sum().backward()
        return x


class Sometimes(nn.Module):
    def __init__(self):
        super().__init__()
        self.forces = Forces()

    def forward(self, x: Tensor, derive: bool):
        return self.forces(x) if derive else x + 1


class WithAnotherMethod(Forces):
    @torch.jit.export
    def energy(self, x: Tensor):
        return x.square().sum()


@pytest.mark.parametrize("kind", [Forces, Backward])
def test_compile_refuses_what_every_call_would_fail_on(kind):
    with pytest.raises(RuntimeError, match=r"^stillrun: every call.*test_conventions\.py:\d+ needs autograd"):
        stillrun.compile(kind())


def test_autograd_that_a_call_can_avoid_fails_when_it_is_reached():
    x, branching, other = torch.ones(3), stillrun.compile(Sometimes()), stillrun.compile(WithAnotherMethod())
    for call in (lambda: branching(x, True), lambda: other(x)):
        with pytest.raises(RuntimeError, match=r"stillrun: aten::grad at .* needs autograd"):
            call()
    assert branching(x, False).tolist() == [2, 2, 2]
    assert other.energy(x) == 3
