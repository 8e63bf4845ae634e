"""Below a limit a model just works; past one the error is clear and the model stays usable."""

import subprocess
import sys
import textwrap

import pytest
import torch
from torch import Tensor

import stillrun
from eager import assert_agree, assert_same, check, define
from stillrun._compat import torchscript as jit

DEEPEST = 64
MORE_THAN_16_BITS = 70_000


def compile_graph(lines):
    """Compiles a graph given as text, which spares a very long model TorchScript's front end."""
    return stillrun.compile(torch._C._create_function_from_graph("forward", torch.parse_ir("\n".join(lines))))


def nested(depth):
    """A function that unwraps a tensor from `depth` lists, with an argument for it."""
    function, _ = define(f"def forward(value: {'List[' * depth}Tensor{']' * depth}):\n    return value{'[0]' * depth}")
    value = torch.ones(2)
    for _ in range(depth):
        value = [value]
    return function, value


def test_containers_nest_close_to_the_limit():
    function, value = nested(DEEPEST - 1)
    assert_same(stillrun.compile(function)(value), torch.ones(2))


def test_containers_nested_past_the_limit_are_refused():
    function, value = nested(DEEPEST + 2)
    with pytest.raises((RuntimeError, ValueError), match=str(DEEPEST)):
        stillrun.compile(function)(value)


def test_a_graph_of_more_values_than_a_plan_holds_runs():
    # A cumprod over one row changes no value but is a step that nothing fuses. `early` has to cross every cut.
    lines = ["graph(%x : Tensor):", "  %none : NoneType = prim::Constant()"]
    lines += ["  %zero : int = prim::Constant[value=0]()", "  %one : int = prim::Constant[value=1]()"]
    lines += ["  %early : Tensor = aten::tanh(%x)", "  %v0 : Tensor = aten::neg(%x)"]
    for n in range(0, MORE_THAN_16_BITS, 2):
        lines.append(f"  %v{n + 1} : Tensor = aten::add(%v{n}, %one, %one)")
        lines.append(f"  %v{n + 2} : Tensor = aten::cumprod(%v{n + 1}, %zero, %none)")
    lines += [f"  %y : Tensor = aten::add(%v{MORE_THAN_16_BITS}, %early, %one)", "  return (%y)"]
    fast = compile_graph(lines)
    calls = [(torch.tensor([[1.0, -2.0, start]]),) for start in (0.0, 5000.0)]
    assert_agree(lambda x: fast(x) - MORE_THAN_16_BITS // 2, lambda x: x.tanh() - x, calls, floor=100.0)


def test_a_long_pointwise_chain_runs():
    lines = ["graph(%v0 : Tensor):", "  %one : int = prim::Constant[value=1]()"]
    lines += [f"  %v{n + 1} : Tensor = aten::add(%v{n}, %one, %one)" for n in range(20_000)]
    fast = compile_graph([*lines, "  return (%v20000)"])
    assert fast(torch.arange(3.0)).tolist() == [20_000, 20_001, 20_002]


def test_a_cat_of_more_tensors_than_a_plan_holds_runs():
    def model(parts: list[Tensor]):
        return torch.cat(parts) * 2

    x = torch.randn(MORE_THAN_16_BITS, 2)
    fast = stillrun.compile(jit.script(model))
    for _ in range(2):
        assert torch.equal(fast(list(x.split(1))), x * 2)


def outer_sum(x, n: int):
    column = x.expand(n, 1)
    return (column @ column.t()).cumsum(0)[-1, :1] + 1


@pytest.mark.parametrize("n", [2**20, 2**31, 2**40], ids=["past the arena", "past 64 bits of bytes", "of elements"])
def test_an_impossible_size_is_an_error(n):
    x = torch.ones(1, 1)
    fast = check(outer_sum, [(x, 3)])
    with pytest.raises((RuntimeError, MemoryError), match=r"(?i)arena|bytes|overflow|memory"):
        fast(x, n)
    assert_same(fast(x, 3), outer_sum(x, 3))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the size of the address space from /proc")
def test_a_failed_allocation_under_a_memory_cap_is_an_exception(tmp_path):
    jit.script(outer_sum).save(str(tmp_path / "model.pt"))
    program = """
        import pathlib, resource, sys, torch, stillrun

        torch.set_num_threads(1)
        fast, x = stillrun.load(sys.argv[1]), torch.ones(1, 1)
        fast(x, 3)
        cap = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**29
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        try:
            fast(x, 30_000)
        except (RuntimeError, MemoryError):
            print("raised", fast(x, 3).item())
    """
    command = [sys.executable, "-c", textwrap.dedent(program), tmp_path / "model.pt"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.stdout == "raised 4.0\n", run.stderr
