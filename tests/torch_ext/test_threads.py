"""One model serves many threads, and a call lets other Python threads run."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import stillrun
from benchmarks.workloads import build, mlp
from eager import assert_same, check
from stillrun._compat import torchscript as jit

THREADS = 6


def test_threads_that_plan_and_run_at_once_get_their_own_answers():
    model = nn.Sequential(mlp(16, 40, 40, 8), nn.LayerNorm(8)).eval().requires_grad_(False)
    fast = stillrun.compile(jit.script(model))
    inputs = [torch.randn(1 + index % 23, 16) for index in range(600)]
    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(fast, inputs))
    assert_same(results, [model(x) for x in inputs])


def test_threads_share_a_planned_loop():
    model, (xs,) = build("lstm_t32")
    fast = stillrun.compile(jit.script(model))
    inputs = [torch.randn_like(xs) for _ in range(48)]
    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(fast, inputs))
    assert_same(results, [model(x) for x in inputs])


def test_overlapping_writes_to_state_take_some_serial_order():
    class Tickets(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(20_000))
            self.calls = 0

        def forward(self, step):
            self.count.add_(step)
            self.calls += 1
            return self.count.min(), self.count.max(), self.calls

    fast = stillrun.compile(jit.script(Tickets().eval()))
    with ThreadPoolExecutor(THREADS) as pool:
        tickets = [(int(low), int(high), calls) for low, high, calls in pool.map(fast, [torch.ones(1)] * 300)]
    assert sorted(tickets) == [(n, n, n) for n in range(1, 301)]


def test_a_call_releases_the_gil():
    fast = stillrun.compile(jit.script(mlp(512, 512, 512).eval()))
    x = torch.randn(256, 512)
    fast(x)
    start, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(start.wait()))
    interval = sys.getswitchinterval()
    # With no preemption, the other thread runs only if this one gives up the GIL. Results are kept, since freeing a
    # tensor gives it up too.
    sys.setswitchinterval(1000)
    try:
        other.start()
        start.set()
        results = []
        while not ran and len(results) < 200:
            results.append(fast(x))
        ran_during_calls = bool(ran)
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert ran_during_calls


def test_the_thread_count_may_change_between_calls():
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.GELU(), nn.Flatten(2), nn.Linear(900, 300), nn.Softmax(-1))
    x = torch.randn(4, 8, 32, 32)
    fast = check(model, [(x,)])
    for threads in (2, 3, 1):
        torch.set_num_threads(threads)
        assert_same(fast(x), model(x))
