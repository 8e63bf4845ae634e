"""One copy of the weights: while compiling, across copies and graphs, and between processes."""

import copy

import pytest
import torch
from torch import nn

import stillrun
from eager import assert_agree, randn
from processes import run_script

STACK = """
    import copy, gc, re, sys
    from pathlib import Path

    def weights_in(field):
        gc.collect()
        return int(re.search(rf"{field}:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / (96 << 10)

    class Stack(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(6)))
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls.add_(1)
            return self.layers(x + 1 if x.shape[0] == 1 else x)

    model, x = Stack(2048).eval(), torch.randn(1, 2048)
"""


def test_compiling_makes_one_copy_which_copies_and_reports_share():
    source = """
    stillrun.compile(Stack(4).eval(), torch.randn(1, 4))  # for the imports
    Path("/proc/self/clear_refs").write_text("5")
    before = weights_in("VmRSS")
    fast = stillrun.compile(model, x)
    fast(x), fast.profile(x)
    others = [copy.deepcopy(fast), stillrun.compile(model, x)]
    assert 1 <= weights_in("VmHWM") - before < 1.2, weights_in("VmHWM") - before
    """
    run_script(STACK + source)


def test_the_frozen_graphs_of_a_module_share_their_weights():
    source = """
    compiled = torch.compile(model, backend="stillrun", dynamic=False, options={"freeze": True})
    with torch.no_grad():
        compiled(x)
        before = weights_in("VmRSS")
        for rows in (2, 3):
            torch.testing.assert_close(compiled(x := torch.randn(rows, 2048)), model(x))
    assert weights_in("VmRSS") - before < 0.2
    """
    run_script(STACK + source)


def test_a_mapped_model_takes_no_private_memory(tmp_path):
    source = """
    stillrun.compile(model, x).save(sys.argv[1], packed=True)
    expected = model(x)
    before = weights_in("RssAnon")
    loaded = stillrun.load(sys.argv[1])
    torch.testing.assert_close(loaded(x), expected)
    assert weights_in("RssAnon") - before < 0.1
    """
    run_script(STACK + source, tmp_path / "model")


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_weight_that_was_edited_unseen_is_not_shared(name):
    model = nn.Linear(9, 20)
    before, first = copy.deepcopy(model), stillrun.compile(model)
    getattr(model, name).detach().numpy().flat[-1] += 1
    assert_agree(stillrun.compile(model), model, [randn((2, 9))])
    assert_agree(first, before, [randn((2, 9))])


def test_a_shared_weight_outlives_its_first_model_and_its_source():
    model = nn.Linear(9, 20)
    eager, first, second = copy.deepcopy(model), stillrun.compile(model), stillrun.compile(model, linear="blas")
    model.weight.untyped_storage().resize_(0)
    del first, model
    assert_agree(second, eager, [randn((2, 9))])


def test_the_self_check_leaves_a_parameter_that_the_module_writes_unseen():
    class Model(nn.Linear):
        def forward(self, x):
            if not torch.compiler.is_exporting():
                self.bias.detach().numpy()[:] = 0
            return x @ self.weight.T

    model = Model(3, 2)
    bias = model.bias.clone()
    stillrun.compile(model, randn((2, 3)))
    assert torch.equal(model.bias, bias)


def test_trim_frees_the_forms_that_depend_on_sizes():
    fast = stillrun.compile(nn.Conv2d(48, 48, 3, bias=False))
    packed = fast.stats().weight_bytes
    fast(*randn((1, 48, 40, 40)))
    assert fast.stats().weight_bytes > packed == 48 * 48 * 9 * 4
    fast.trim()
    assert fast.stats().weight_bytes == packed
