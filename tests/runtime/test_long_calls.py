"""Loops over long containers need few plans, and a signal stops a long call."""

import os
import signal
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import Tensor, nn

import stillrun
from eager import assert_agree, assert_same, randn
from stillrun._compat import torchscript as jit


def by_key(features: dict[str, Tensor]):
    return {name: features[name] * 2 for name in features.keys()}  # noqa: SIM118


def renamed(features: dict[str, Tensor]):
    return {name + "_sine": x.sin() for name, x in features.items()}


def by_index(features: dict[str, Tensor]):
    items = list(features.values())
    total = items[0].sum()
    for i in range(len(items)):
        total = total + items[i].flip(0).sum() * len(items)
    return total


def growing(features: dict[str, Tensor]):
    results = [torch.zeros([])]
    for x in features.values():
        results.append(results[-1] * 0.5 + x.sum())
    return results


@pytest.mark.parametrize("function", [by_key, renamed, by_index, growing])
@pytest.mark.parametrize("count", [900, 10_000])
@pytest.mark.parametrize("shapes", [1, 500])
def test_a_loop_over_a_long_container_makes_few_plans(function, count, shapes):
    features = {f"feature{i}": torch.randn(1 + i % shapes) for i in range(count)}
    fast = stillrun.compile(jit.script(function))
    assert_same(fast(features), function(features), floor=1.0)
    misses = [fast.stats().plan_misses]
    for _ in range(3):
        fast(features)
        misses.append(fast.stats().plan_misses - sum(misses))
    assert max(misses) < 150
    assert misses[-1] == 0 or shapes > 1


def test_a_short_container_is_planned_whole_after_a_long_one():
    fast = stillrun.compile(jit.script(by_key))
    fast({str(i): torch.ones(2) for i in range(3000)})
    assert not fast.explain({"a": torch.ones(2), "b": torch.ones(3)}).fallback_ops


@contextmanager
def signalled(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGUSR1, before)


class Spinning(nn.Module):
    """It counts its trips in its argument, which shows how far a call got."""

    def __init__(self, reads_data):
        super().__init__()
        self.reads_data, self.calls, self.weight = reads_data, 0, torch.eye(256)

    def forward(self, x, done, trips: int):
        self.calls += 1
        for _ in range(trips):
            x = x @ self.weight
            done += 1
            if self.reads_data and bool(x[0, 0].isnan()):
                break
        return x


TRIPS = 200_000  # some tens of seconds


@pytest.mark.parametrize("reads_data", [False, True], ids=["within a plan", "between plans"])
@pytest.mark.parametrize("method", ["forward", "profile"])
def test_an_interrupt_stops_a_call_between_steps(reads_data, method):
    fast, x, done = stillrun.compile(Spinning(reads_data)), torch.randn(64, 256), torch.zeros(1)
    with pytest.raises(KeyboardInterrupt), signalled(signal.default_int_handler):
        getattr(fast, method)(x, done, TRIPS)
    assert done < TRIPS
    assert_agree(fast, Spinning(reads_data), [(x, done, 5), (*randn((64, 256), (1,)), 5)])


def test_a_handler_can_save_the_model_but_not_call_it(tmp_path):
    fast, args = stillrun.compile(Spinning(False)), (torch.randn(64, 256), torch.zeros(1), TRIPS)

    def handler(*_):
        fast.save(tmp_path / "model.pt")
        fast(*args)

    with pytest.raises(RuntimeError, match="inside one of its own calls"), signalled(handler):
        fast(*args)
    assert stillrun.load(tmp_path / "model.pt").calls == 1
