"""`explain` describes a plan and has no effect."""

import torch
from torch import nn

import stillrun
from benchmarks.workloads import mlp
from eager import assert_same, plan_of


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
    fast = stillrun.compile(torch.jit.script(model))
    x, log, seed = torch.ones(3), [], torch.get_rng_state()
    fast.explain(x, log)
    assert (x.tolist(), log) == ([1, 1, 1], [])
    assert torch.equal(torch.get_rng_state(), seed)
    got = fast(x, [0])
    torch.set_rng_state(seed)
    assert_same(got, model(torch.ones(3), [0]))
