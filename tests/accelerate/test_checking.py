"""`check`, `bench` and `status` know what an accelerated module is."""

import copy

import pytest
import torch
from torch import nn

import stillrun


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).eval()


@pytest.mark.parametrize("is_nested", [False, True])
def test_check_holds_it_to_its_precision_and_runs_the_original_in_eager(model, is_nested):
    whole, x = nn.Sequential(model).eval() if is_nested else model, torch.randn(5, 64)
    plain = copy.deepcopy(whole)
    stillrun.accelerate(model, precision="int8", strict=True)

    difference = stillrun.check(whole, plain, [x])
    assert 1e-4 < difference.error < difference.tolerance == 0.15
    assert stillrun.check(whole, whole, [x]) == difference
    assert stillrun.check(stillrun.compile(plain, x), whole, [x]).error < 1e-5
    with torch.no_grad():
        whole(x)
    assert "runs on stillrun at int8, with an error of 0.0" in str(stillrun.status(whole))


def test_bench_times_it_beside_eager(model):
    stillrun.accelerate(model, precision="int8", strict=True)
    ours = stillrun.bench(model, torch.randn(5, 64), fast=model, peers=[], seconds=0.05)["stillrun"]
    assert ours.status == "ok"
    assert 1e-4 < ours.error < 0.15


def test_it_is_no_original_without_its_own_weights(model):
    stillrun.accelerate(model, keep_eager=False)
    with pytest.raises(RuntimeError, match="keep_eager"):
        stillrun.check(model, model, [torch.randn(5, 64)])
