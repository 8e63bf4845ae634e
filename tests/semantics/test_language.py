"""The whole of TorchScript: control flow, containers, calls, and operators that we have never seen."""

import enum
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor, nn

import stillrun
from eager import assert_agree, assert_same, check, randn
from stillrun._compat import torchscript as jit


def test_loops_exit_early():
    def model(xs, limit: float):
        total = torch.zeros_like(xs[0])
        for t in range(xs.size(0)):
            if t == 1:
                continue
            if bool(xs[t].sum() < -limit):
                return total * -1
            total = total + xs[t].abs()
            if bool(total.sum() > limit):
                break
        return total

    check(model, [(torch.randn(8, 3), limit) for limit in (100.0, 0.1, 4.0, -9.0, 100.0)])


def test_writes_before_an_exception_stay_and_those_after_it_never_happen():
    def model(x):
        x.add_(1)
        if bool(x.sum() > 10):
            raise RuntimeError("too bright")
        return x.mul_(2)

    check(model, [(torch.full((4,), fill),) for fill in (0.0, 9.0, 0.0)], may_raise=True)


def test_an_error_in_a_branch_is_raised_only_when_it_is_taken():
    def model(x, broken: bool):
        if broken:
            return x + torch.ones(2, 3).mm(torch.ones(2, 3)).sum()
        return x * 2

    check(model, [(torch.randn(3), broken) for broken in (False, True, False)], may_raise=True)


def test_dicts_strings_and_scalars_go_in_and_out():
    def model(features: dict[str, Tensor], prefix: str, gains: list[float], exact: bool):
        scaled = {prefix + name.upper(): value * gains[-1] for name, value in features.items()}
        return scaled, prefix + prefix, sum(gains), not exact, {len(features): [gains]}

    a, b = randn((3,), (2, 2))
    check(
        model,
        [({"a": a, "b": b}, "x_", [0.5], True), ({"b": a, "a": b}, "", [1.0, 2.0], False), ({}, "é", [3.0], True)],
    )


class Box(NamedTuple):
    corner: Tensor
    scale: float


def test_a_named_tuple_keeps_its_fields():
    def model(box: Box) -> Box:
        return Box(box.corner * box.scale, box.scale + 1)

    box = Box(torch.randn(2), 2.0)
    assert check(model, [(box,), (Box(torch.randn(5), 0.5),)])(box).scale == 3.0


def test_optionals_of_any_type_may_change_between_calls():
    def model(x, dim: int | None, shifts: list[Tensor | None]):
        for shift in shifts:
            if shift is not None:
                x = x + shift
        return None if dim is None else x.sum(dim)

    x, shift = randn((2, 3), (3,))
    check(model, [(x, None, []), (x, 0, [shift, None]), (x, 1, [None, shift]), (x, None, [None])])


def test_keywords_and_defaults_follow_the_models_signature():
    def model(x, gain: float = 2.0, bias: Tensor | None = None, dims: tuple[int, int] = (0, 1)):
        y = x.transpose(dims[0], dims[1]) * gain
        return y if bias is None else y + bias

    fast = stillrun.compile(jit.script(model))
    x, bias = randn((3, 3), (3,))
    for keywords in ({}, {"bias": bias}, {"dims": (1, 1), "gain": -1.0}, {}):
        assert_same(fast(x, **keywords), model(x, **keywords))
        assert_same(fast(**keywords, x=x), model(x, **keywords))


def test_a_model_may_take_and_return_nothing():
    def constant():
        return torch.arange(4) * 2

    def silent(x):
        x.zero_()

    check(constant, [(), ()])
    check(silent, [randn((3,)), randn((3,))])


class Mode(enum.Enum):
    SUM = 1
    PRODUCT = 2


class Accumulator:
    def __init__(self, total: Tensor):
        self.total = total

    def add(self, x: Tensor, mode: Mode):
        self.total = self.total + x if mode == Mode.SUM else self.total * x


def test_script_classes_and_enums_work_inside_a_model():
    def model(xs):
        accumulator = Accumulator(xs[0] * 2)
        for t in range(xs.size(0)):
            accumulator.add(xs[t].tanh(), Mode.SUM if t % 2 == 0 else Mode.PRODUCT)
        return accumulator.total

    check(model, [randn((trips, 3)) for trips in (5, 2, 5)])


def test_forked_tasks_in_a_list_are_awaited():
    def halve(x):
        return (x * 0.5).tanh()

    def model(xs):
        futures = [jit.fork(halve, x + 1) for x in xs.unbind(0)]
        return torch.stack([jit.wait(future) for future in futures])

    check(model, [randn((rows, 4)) for rows in (5, 2, 5)])


@pytest.fixture(scope="module")
def kept():
    """Registers three custom operators, and gives the list in which one of them keeps its arguments."""
    tensors = []
    library = torch.library.Library("stillrun_tests", "DEF")
    library.define("positives(Tensor x) -> Tensor")
    library.define("double_(Tensor(a!) x) -> ()")
    library.define("keep(Tensor x) -> Tensor")
    library.impl("positives", lambda x: x[x > 0], "CPU")
    library.impl("double_", lambda x: (x.mul_(2), None)[1], "CPU")
    library.impl("keep", lambda x: (tensors.append(x), x.clone())[1], "CPU")
    yield tensors
    library._destroy()


@pytest.mark.usefixtures("kept")
def test_a_custom_operator_may_size_its_result_by_data():
    def model(x):
        return torch.ops.stillrun_tests.positives(x - 0.5).sqrt() + 1

    fast = check(model, [randn((20,)) for _ in range(4)])
    assert fast.explain(torch.randn(20)).fallback_ops == ["stillrun_tests::positives"]


@pytest.mark.usefixtures("kept")
def test_a_custom_operator_may_write_its_argument():
    def model(x):
        y = x + 1
        before = y.tanh()
        torch.ops.stillrun_tests.double_(y[1:])
        return before + y.tanh()

    check(model, [randn((n,)) for n in (4, 9, 4)])


def test_a_custom_operator_may_keep_its_argument(kept):
    def model(x):
        return torch.ops.stillrun_tests.keep(x + 1) * 2

    fast = stillrun.compile(jit.script(model), debug=True)
    inputs = randn((5,), (5,), (300,))
    for x in inputs:
        fast(x)
    assert_same(kept, [x + 1 for x in inputs])


@pytest.mark.filterwarnings("ignore:(?s).*deprecated")
def test_a_quantised_module_runs_through_the_fallback_with_its_custom_classes():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)).eval()
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    fast = stillrun.compile(jit.script(quantised))
    assert_agree(fast, quantised, [randn((rows, 8)) for rows in (2, 9, 1, 2)])
    assert "quantized::linear_dynamic" in fast.explain(torch.randn(2, 8)).fallback_ops


@pytest.mark.filterwarnings("ignore:(?s).*deprecated")
def test_quantised_and_sparse_tensors_pass_between_operators():
    def model(x, sparse):
        coarse = torch.quantize_per_tensor(x * 2, 0.25, 0, torch.qint8).relu().dequantize()
        return torch.mm(sparse * 2, coarse) + 1

    check(model, [(torch.randn(n, 3), torch.eye(n).to_sparse()) for n in (4, 2, 4)])


class Doubled:
    def __init__(self, gain: torch.Tensor):
        self.gain = gain

    def __enter__(self):
        self.gain.mul_(2)

    def __exit__(self, kind: Any, value: Any, traceback: Any):
        self.gain.div_(2)


def nested_blocks(x: torch.Tensor, gain: torch.Tensor, index: torch.Tensor):
    with Doubled(gain), Doubled(x):
        return x.index_select(0, index) * gain


def test_an_error_leaves_each_with_block_by_its_exit():
    fast, x, gain = stillrun.compile(jit.script(nested_blocks)), torch.arange(4.0), torch.ones(())
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        fast(x, gain, torch.tensor([9]))
    assert gain == 1 and torch.equal(x, torch.arange(4.0)) and fast(x, gain, torch.tensor([3])) == 12
