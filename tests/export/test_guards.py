"""An export refuses what it did not record, by name, and accepts what `program.module()` accepts."""

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import stillrun
from benchmarks.workloads import build
from eager import Lambda, Raised, assert_agree, assert_same, outcome, randn


class Two(nn.Module):
    def forward(self, x, y):
        return x.sum() + y.sum()


def test_a_loop_exported_at_32_steps_refuses_40_and_works_afterwards(tmp_path):
    model, args = build("lstm_t32")
    torch.export.save(export(model, args), tmp_path / "lstm.pt2")
    fast = stillrun.load(tmp_path / "lstm.pt2")
    fast.save(tmp_path / "lstm.pt")
    for candidate in (fast, stillrun.load(tmp_path / "lstm.pt")):
        with pytest.raises(ValueError, match=r"'xs' has size 40 in dimension 0, but .* exactly 32"):
            candidate(torch.randn(40, 1, 64))
        assert_agree(candidate, model, [args])


n = Dim("n", min=3, max=9)
m = Dim("m", min=2)


@pytest.mark.parametrize(
    ("shapes", "sizes", "message"),
    [
        ([{0: n}, None], (2, 8), "'x' has size 2 in dimension 0.* at least 3"),
        ([{0: n}, None], (10, 8), "'x' has size 10 in dimension 0.* at most 9"),
        ([{0: n}, {0: 2 * n}], (5, 8), r"'y' has size 8 in dimension 0 and .*'x' has size 5.*y.size\(0\) == 2 \* x"),
        ([None, {0: 3 * m + 2}], (4, 9), "'y' has size 9 in dimension 0.* a multiple of 3, plus 2"),
        ([{0: m + 1}, {0: m + 5}], (4, 9), "'y' has size 9 in dimension 0"),
    ],
)
def test_ranges_and_relations_are_named(shapes, sizes, message):
    fast = stillrun.compile(export(Two(), randn((4,), (8,)), dynamic_shapes=shapes))
    with pytest.raises(ValueError, match=message):
        fast(*map(torch.ones, sizes))
    assert_agree(fast, Two(), [randn((4,), (8,))])


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (Two().forward, [{0: m}, {0: m}]),
        (Two().forward, [{0: n}, {0: n}]),
        (lambda x, y: x + y, [{0: Dim.AUTO}] * 2),
        (lambda x, y: x.sum() if x.size(0) % 3 == 0 and y.size(0) < 2 * x.size(0) else y, [{0: Dim.AUTO}] * 2),
        (lambda x, y: x.sum() if max(x.size(0), 5) // 2 > y.size(0) ** 0.5 else y, [{0: Dim.AUTO}] * 2),
    ],
)
def test_it_accepts_just_what_pytorch_accepts(function, shapes):
    program = export(Lambda(function), randn((6,), (6,)), dynamic_shapes=(tuple(shapes),))
    fast, reference = stillrun.compile(program), program.module()
    calls = [randn((first,), (second,)) for first in range(11) for second in (0, 1, 2, 6, 9, 13)]
    refused = [isinstance(outcome(reference, call, 0), Raised) for call in calls]
    assert any(refused) and not all(refused)
    assert_agree(fast, reference, calls, may_raise=True)


class Settings(nn.Module):
    def forward(self, batch, power, gain, flip, mode, nothing):
        return (batch["rows"][0] + batch["rows"][1]) ** power * gain


GOOD = {"batch": {"rows": [*randn((3,), (3,))]}, "power": 2, "gain": 0.5, "flip": True, "mode": "{é}", "nothing": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"power": 3}, "'power' is 3, but .* 2"),
        ({"gain": 0.25}, "'gain' is 0.25, but .* 0.5"),
        ({"flip": False}, "'flip' is False, but .* True"),
        ({"mode": "b"}, "'mode' is b, but .*{é}"),
        ({"nothing": torch.ones(1)}, "'nothing' must be NoneType"),
        ({"batch": {"row": []}}, r"'batch' has the keys \[.*row.*\], but .*\['rows'\]"),
        ({"batch": {"rows": [*randn((3,))]}}, r"'batch\['rows'\]' has length 1, but .* 2"),
        ({"batch": {"rows": [*randn((3,), (3, 1))]}}, r"'batch\['rows'\]\[1\]' has 2 dimension\(s\), but .* 1"),
        ({"batch": {"rows": [torch.ones(3).long(), torch.ones(3)]}}, r"\[0\]' is torch.int64, but .* torch.float32"),
    ],
)
def test_constants_nesting_and_dtypes_are_guarded(change, message):
    fast = stillrun.compile(export(Settings(), tuple(GOOD.values())))
    with pytest.raises((ValueError, TypeError), match=message):
        fast(**GOOD | change)
    assert_same(fast(**GOOD), Settings()(**GOOD))


def test_a_steady_call_runs_one_plan_and_so_no_guard():
    fast = stillrun.compile(export(Settings(), tuple(GOOD.values())))
    for _ in range(3):
        fast(**GOOD)
    assert (fast.stats().plan_misses, fast.stats().plan_hits) == (1, 2)


def test_an_argument_that_is_transposed_in_place_is_guarded_as_it_came():
    model = Lambda(lambda x: x.t_() + 1)
    fast = stillrun.compile(export(model, randn((2, 3))))
    assert_agree(fast, model, [randn((2, 3))])
    with pytest.raises(ValueError, match="exactly 2"):
        fast(*randn((3, 2)))


def test_a_dynamic_integer_is_held_to_its_range():
    model = Lambda(lambda x, count: x.repeat(count))
    program = export(model, (torch.ones(2), 4), dynamic_shapes=((None, Dim.DYNAMIC(min=3, max=6)),))
    fast = stillrun.compile(program)
    assert_agree(fast, model, [(torch.ones(2), count) for count in (3, 6)])
    with pytest.raises(ValueError, match=r"is 7, but .* at most 6"):
        fast(torch.ones(2), 7)
