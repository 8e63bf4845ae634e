"""`compile` leaves the module and the process as they were, also with other threads at work."""

import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import stillrun
from benchmarks.workloads import mlp
from eager import Lambda, assert_agree, randn


def process_state():
    filters = [list(handler.filters) for handler in logging.getLogger("torch").handlers]
    return logging.root.manager.disable, filters, list(warnings.filters), sys.stderr, torch.compiler.is_compiling()


@pytest.fixture(autouse=True)
def imported():
    """PyTorch adds filters of warnings as it imports its exporter."""
    stillrun.compile(mlp(2, 2), randn((2, 2)))


def test_a_hook_with_a_closure_writes_to_the_copy():
    outside = []

    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.seen = mlp(8, 8, 2), {}

            def keep(module, arguments, result):
                self.seen["hidden"] = result
                outside.append(result)

            self.body[1].register_forward_hook(keep)

        def forward(self, x):
            return self.body(x), self.seen["hidden"]

    model = Features()
    fast = stillrun.compile(model, randn((2, 8)))
    assert model.seen == {} and outside == []
    assert_agree(fast, model, [randn((3, 8))])


def test_a_module_that_writes_its_parameters_keeps_them():
    model = nn.Embedding(5, 3, max_norm=0.1)
    before = model.weight.clone()
    stillrun.compile(model, torch.tensor([1, 2]))
    assert torch.equal(model.weight, before)


def test_threads_compile_at_once():
    before, models = process_state(), [mlp(16, 16, 16) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        compiled = list(pool.map(lambda model: stillrun.compile(model, torch.ones(2, 16)), models))
    assert process_state() == before
    for fast, model in zip(compiled, models, strict=True):
        assert_agree(fast, model, [randn((3, 16))])


def test_an_interrupted_capture_leaves_the_process_as_it_was():
    def interrupted(x):
        raise KeyboardInterrupt

    before = process_state()
    with pytest.raises(KeyboardInterrupt):
        stillrun.compile(Lambda(interrupted), torch.ones(2))
    assert process_state() == before


def in_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_another_thread_is_heard_and_a_failed_export_is_not(capsys, caplog):
    def speak():
        print("printed", file=sys.stderr)
        logging.getLogger("other").warning("logged")
        warnings.warn("warned", stacklevel=1)

    def detect(x):
        in_another_thread(speak)
        logging.getLogger("other").warning("from the export")
        kept = x[x > 0]
        return kept[:2] if kept.numel() > 2 else kept

    with pytest.warns(UserWarning, match="warned"), pytest.raises(RuntimeError, match="data-dependent"):
        stillrun.compile(Lambda(detect), torch.randn(3, 4))
    assert set(capsys.readouterr().err.splitlines()) == {"printed"}
    assert set(caplog.messages) == {"logged"}


DRAWN = []


def draw_elsewhere():
    in_another_thread(lambda: DRAWN.append(torch.rand(1).item()))


@torch.library.custom_op("isolation::meanwhile", mutates_args=())
def meanwhile(x: torch.Tensor) -> torch.Tensor:
    draw_elsewhere()
    return x.clone()


meanwhile.register_fake(torch.empty_like)


@pytest.mark.parametrize("noise", [0, 1])
def test_the_random_numbers_of_other_threads_go_on_as_if_alone(noise):
    model, x = Lambda(lambda x: meanwhile(x) + (torch.rand(3) if noise else 0)), torch.ones(3)
    DRAWN.clear()
    torch.manual_seed(3)
    fast = stillrun.compile(model, x)
    fast.explain(x)
    stillrun.check(fast, model, x)
    draw_elsewhere()
    generator = torch.Generator().manual_seed(3)
    assert len(DRAWN) > 5
    assert [torch.rand(1, generator=generator).item() for _ in DRAWN] == DRAWN


def test_training_mode_is_still_told():
    with pytest.warns(UserWarning, match="training mode"):
        stillrun.compile(nn.Dropout(0.5), torch.ones(2))
