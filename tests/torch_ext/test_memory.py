"""What a model keeps between calls is counted, capped, and given back."""

import copy
import threading

import pytest
import torch
from torch import Tensor, nn

import stillrun
from benchmarks.workloads import mlp
from eager import assert_agree, assert_same, check, randn
from stillrun._compat import torchscript as jit


def test_stats_count_calls_hits_and_misses():
    stats = check(mlp(8, 16, 3), [randn((rows, 8)) for rows in (2, 2, 5, 2)]).stats()
    assert (stats.calls, stats.plan_hits, stats.plan_misses, stats.plans) == (4, 2, 2, 2)
    assert stats.plan_bytes > 0 and stats.arena_bytes >= 5 * 16 * 4


@pytest.mark.parametrize(
    ("layers", "shape"),
    [(lambda: mlp(128, 256, 64), (128,)), (lambda: nn.Conv2d(32, 64, 5), (32, 9, 9))],
    ids=["linear", "convolution"],
)
def test_there_is_one_copy_of_each_weight_for_all_threads_and_shapes(layers, shape):
    model = layers()
    source = sum(weight.nbytes for weight in model.parameters())
    fast = check(model, [randn((1, *shape))])
    threads = [threading.Thread(target=fast, args=randn((rows, *shape))) for rows in range(2, 10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    copy.deepcopy(fast)
    assert (fast.stats().calls, fast.stats().weight_bytes) == (9, source)


def test_short_lived_threads_share_one_frame():
    (x,) = randn((50, 8))
    fast = check(mlp(8, 64, 3), [(x,)])
    before = fast.stats().arena_bytes
    for _ in range(200):
        thread = threading.Thread(target=fast, args=(x,))
        thread.start()
        thread.join()
    assert (fast.stats().calls, fast.stats().arena_bytes) == (201, before)


CHANGING = [(torch.ones(rows, 8),) for rows in [*range(1, 30), 1]]


@pytest.mark.parametrize("most", [0, 1, 4])
def test_the_number_of_plans_is_capped(most):
    assert check(mlp(8, 16, 3), CHANGING, max_plans=most).stats().plans == most


def test_the_bytes_of_plans_are_capped():
    assert 0 < check(mlp(8, 16, 3), CHANGING, max_plan_bytes=20_000).stats().plan_bytes <= 20_000


def test_an_arena_above_the_cap_is_not_kept():
    model = mlp(8, 256, 3)
    fast = check(model, [randn((4, 8))], max_idle_arena_bytes=100_000)
    assert fast.stats().arena_bytes > 0
    assert_agree(fast, model, [randn((1000, 8))])
    assert fast.stats().arena_bytes == 0
    assert_agree(fast, model, [randn((4, 8))])


def test_trim_frees_plans_and_arenas():
    model = mlp(8, 16, 3)
    fast = check(model, CHANGING)
    fast.trim()
    stats = fast.stats()
    assert (stats.calls, stats.plans, stats.plan_bytes, stats.arena_bytes) == (len(CHANGING), 0, 0, 0)
    assert_agree(fast, model, CHANGING)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"max_plans": -1}, ValueError), ({"max_plan_bytes": "1 GB"}, ValueError), ({"max_plan": 1}, TypeError)],
)
def test_a_bad_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        stillrun.compile(jit.script(mlp(8, 3)), **options)


def test_known_shapes_run_while_another_is_planned():
    def model(x: Tensor):
        table = torch.ones(x.size(0), x.size(0))
        for _ in range(3):
            table = table @ table / x.size(0)  # It follows from the shape, so planning computes it.
        return x + table[0]

    small, large = torch.ones(2), torch.ones(900)
    fast = check(model, [(small,)])
    planner = threading.Thread(target=fast, args=(large,))
    planner.start()
    overlapped = 0
    while planner.is_alive():
        fast(small)
        overlapped += fast.stats().plan_misses == 1
    # A call that waited for the planner would end after its miss was counted.
    assert overlapped > 100
    assert_same(fast(large), model(large))
