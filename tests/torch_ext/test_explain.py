"""`explain` and `profile` describe a plan and have no effect."""

import pickle
from itertools import pairwise

import pytest
import torch
from torch import nn

import stillrun
from benchmarks.workloads import build, mlp
from eager import assert_same, kernels, plan_of, randn
from stillrun._compat import torchscript as jit


def test_the_table_shows_each_step_with_its_operators():
    report = plan_of(nn.Sequential(mlp(8, 16, 4), nn.Softmax(1)), [(3, 8)], [(1, 8)])
    lines = str(report).splitlines()
    assert len(lines) > len(report.steps) > 1
    for step in report.steps:
        assert any(step.kernel in line and step.ops[0].removeprefix("aten::") in line for line in lines)


def test_live_bytes_are_the_aligned_intermediates_and_bound_the_arena():
    report = plan_of(mlp(8, 100, 4), [(3, 8)], [(1, 8)])
    assert 3 * 100 * 4 <= report.live_bytes <= report.arena_bytes
    assert report.live_bytes % 64 == 0


def test_explain_changes_no_argument_state_or_seed():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))
            self.calls = 0

        def forward(self, x, log: list[int]):
            self.total += x.mul_(2) + torch.rand(3)
            self.calls += 1
            log.append(x.nonzero().size(0))
            return self.total * self.calls

    model = Model().eval()
    fast = stillrun.compile(jit.script(model))
    x, log, seed = torch.ones(3), [], torch.get_rng_state()
    fast.explain(x, log)
    assert (x.tolist(), log) == ([1, 1, 1], [])
    assert torch.equal(torch.get_rng_state(), seed)
    got = fast(x, [0])
    torch.set_rng_state(seed)
    assert_same(got, model(torch.ones(3), [0]))


class Lines(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 4)

    def forward(self, x):
        y = self.linear(x)
        return torch.block_diag(y, y)


def reloaded(fast):
    return pickle.loads(pickle.dumps(fast))


@pytest.mark.parametrize("store", [lambda fast: fast, reloaded], ids=["fresh", "stored"])
@pytest.mark.parametrize(
    "capture",
    [lambda model, x: jit.script(model), jit.trace, torch.export.export],
    ids=["script", "trace", "export"],
)
def test_each_step_has_its_shapes_and_its_line_in_the_users_code(capture, store):
    args = randn((3, 8))
    product, fallback = store(stillrun.compile(capture(Lines().eval(), args))).explain(*args).steps
    line = Lines.forward.__code__.co_firstlineno
    assert (product.source, fallback.source) == (f"{__file__}:{line + 1}", f"{__file__}:{line + 2}")
    assert product.inputs == ["float32[3, 8]", "float32[8, 4]", "float32[4]"]
    assert (fallback.inputs, fallback.reason) == (["float32[3, 4]"] * 2, "stillrun has no rule for this operator")


def test_blocks_that_are_live_together_lie_apart_within_the_arena():
    model, args = build("encoder_tiny_s16")
    report = stillrun.compile(model).explain(*args)
    assert max(block.offset + block.bytes for block in report.blocks) == pytest.approx(report.arena_bytes, abs=63)
    for step in range(len(report.steps)):
        live = sorted((b.offset, b.offset + b.bytes) for b in report.blocks if b.first_step <= step <= b.last_step)
        assert all(first[1] <= second[0] for first, second in pairwise(live))


def test_profile_finds_the_heavy_step_and_changes_nothing():
    fast = stillrun.compile(nn.Sequential(mlp(4, 1024, 1024, 1), nn.BatchNorm1d(1, track_running_stats=False)).eval())
    x = torch.ones(32, 4)
    report = fast.profile(x)
    assert [step.kernel for step in report.steps] == kernels(fast.explain(x))
    assert all(step.microseconds > 0 for step in report.steps) and report.steps[-1].kernel == "fallback"
    assert report.steps[1].share > 0.5
    assert sum(step.share for step in report.steps) == pytest.approx(1)
    assert "share" in str(report) and "share" not in str(fast.explain(x))
    assert fast.stats().calls == 0


def test_steps_show_in_the_profiler_of_pytorch():
    fast = stillrun.compile(mlp(8, 16, 4))
    with torch.profiler.profile() as profiler:
        fast(torch.ones(3, 8))
    names = [event.name for event in profiler.events() if event.name.startswith("stillrun::")]
    assert names == ["stillrun::packed_gemm(linear, relu)", "stillrun::packed_gemm(linear)"]


def test_profile_takes_a_model_whose_state_runs_out():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("slots", torch.zeros(2, 3))
            self.used = 0

        def forward(self, x):
            self.slots[self.used] = x
            self.used += 1
            return self.slots.sum(0)

    assert stillrun.compile(Cache()).profile(torch.ones(3)).steps[-1].microseconds > 0


def test_a_compiled_child_shows_as_a_fallback():
    parent = stillrun.compile(nn.Sequential(stillrun.compile(mlp(8, 4))))
    assert kernels(parent.explain(torch.ones(8))) == ["fallback"]
