"""The benchmark models give eager's answer, on planned paths."""

import pytest
import torch

from benchmarks.further import FURTHER
from benchmarks.workloads import LARGE, SMALL, build
from eager import check


def another(args):
    """Arguments of the same signature with other values."""
    return tuple(torch.randn_like(arg) if arg.is_floating_point() else arg.flip(-1) for arg in args)


@pytest.mark.parametrize("options", [{}, {"linear": "blas"}, {"debug": True}], ids=["auto", "blas", "debug"])
@pytest.mark.parametrize("name", [*SMALL, *FURTHER])
def test_small_model_matches_eager_on_repeated_calls(name, options):
    model, args = build(name)
    check(model, [args, another(args), args], **options)


@pytest.mark.parametrize("name", LARGE)
def test_large_model_matches_eager_on_repeated_calls(name):
    model, args = build(name)
    fast = check(model, [args, another(args)])
    assert fast.explain(*args).fallback_ops == []


@pytest.mark.parametrize("name", [*SMALL, *FURTHER])
def test_small_model_needs_no_fallback_and_repeats_its_bits(name):
    model, args = build(name)
    fast = check(model, [args])
    report = fast.explain(*args)
    assert report.fallback_ops == []
    assert report.live_bytes <= report.arena_bytes
    assert torch.equal(fast(*args), fast(*args))
