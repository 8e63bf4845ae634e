"""`stillrun.compile` on a plain module."""

import copy
import pickle
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
import transformers as hf
from torch import nn

import stillrun
from benchmarks.workloads import build, mlp
from eager import Lambda, assert_agree, assert_same, randn
from stillrun._trees import leaves


@pytest.mark.parametrize("batch", [1, 3])
def test_dimensions_stay_dynamic(batch):
    model, _ = build("encoder_tiny_s16")
    fast = stillrun.compile(model, torch.randint(1000, (batch, 5)))
    assert_agree(fast, model, [(torch.randint(1000, shape),) for shape in ((1, 1), (4, 9), (1, 30), (2, 1))])


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.size(0) == 1 else x * 2,
        lambda x: x + 1 if x.size(0) > 1 else x * 2,
        lambda x: x * x.squeeze().dim(),
        lambda x: x * x.squeeze(0).size(0),
    ],
)
def test_it_is_right_on_each_side_of_size_one(function, rows):
    fast = stillrun.compile(Lambda(function), randn((rows, 4)))
    assert_agree(fast, function, [randn((other, 4)) for other in (1, 2, 3)])


def test_a_dimension_that_the_model_broadcasts_stays_at_one():
    model = Lambda(lambda x, y: (x + y) * (x + y).size(2))
    fast = stillrun.compile(model, randn((2, 3, 1), (2, 3, 4)))
    assert_agree(fast, model, [randn((5, 6, 1), (5, 6, 7)), randn((1, 2, 1), (1, 2, 3))])


def test_size_one_on_another_axis_is_refused():
    fast = stillrun.compile(Lambda(lambda x: x * x.squeeze(2).dim()), randn((2, 2, 3)))
    with pytest.raises(ValueError, match=r"size 1 in dimension 2"):
        fast(*randn((2, 2, 1)))


def test_the_graphs_for_size_one_and_above_share_weights_and_state():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(64, 64, bias=False)
            self.register_buffer("total", torch.zeros(64))

        def forward(self, x):
            self.total += self.linear(x)[0] if x.size(0) == 1 else self.linear(x).sum(0)
            return self.total * 1

    model = Model()
    fast = stillrun.compile(model, randn((1, 64)))
    assert_agree(fast, model, [randn((rows, 64)) for rows in (1, 4, 1, 2)])
    assert fast.stats().weight_bytes < 2 * model.linear.weight.nbytes


def test_given_dynamic_shapes_are_obeyed():
    model = mlp(4, 3)
    fast = stillrun.compile(model, randn((2, 4)), dynamic_shapes=[{0: torch.export.Dim("rows", max=5)}])
    assert_agree(fast, model, [randn((1, 4)), randn((5, 4))])
    with pytest.raises(ValueError, match="at most 5"):
        fast(*randn((6, 4)))


def test_the_module_the_examples_and_the_seed_are_unchanged():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x.mul_(2) + torch.rand(3)
            return self.total * 1

    model, x, seed = Model(), torch.ones(3), torch.get_rng_state()
    fast = stillrun.compile(model, x)
    assert (x.tolist(), model.total.tolist(), model.training) == ([1, 1, 1], [0, 0, 0], True)
    assert torch.equal(torch.get_rng_state(), seed)
    assert_agree(fast, model, [randn((3,)), randn((3,))])


def test_contiguous_works_on_other_strides_than_the_examples():
    model = Lambda(lambda x: (x.contiguous().view(-1).add_(1), x * 1))
    assert_agree(stillrun.compile(model, randn((3, 4))), model, [randn((3, 4)), (torch.randn(4, 3).t(),)])


def test_squeezing_a_size_from_data_is_refused_at_one():
    model = Lambda(lambda x: (x > 0).nonzero().squeeze().dim() * x)
    fast = stillrun.compile(model, torch.ones(3))
    with pytest.raises(ValueError, match="squeeze"):
        fast(torch.tensor([1.0, 0, 0]))


def test_a_result_that_cannot_be_stored_is_named():
    with pytest.raises(RuntimeError, match="cannot take or return a collections:defaultdict"):
        stillrun.compile(Lambda(lambda x: defaultdict(list, y=x + 1)), torch.ones(3))


def test_one_tensor_given_twice_is_two_inputs():
    x = torch.ones(3)
    assert_agree(stillrun.compile(Lambda(torch.sub), (x, x)), torch.sub, [randn((3,), (3,))])


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_module_with_weight_norm_compiles():
    model = nn.utils.weight_norm(nn.Linear(4, 3))
    assert_agree(stillrun.compile(model, randn((2, 4))), model, [randn((5, 4))])


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Counting(), "differs from the module.*buffers"),
        (Lambda(lambda x: x if x.sum() > 0 else -x), "data-dependent.*torch.cond"),
    ],
)
def test_a_failed_capture_says_why_and_what_to_try(model, cause):
    with pytest.raises(RuntimeError, match=rf"(?s)cannot capture.*{cause}.*torch\.compile"):
        stillrun.compile(model, torch.ones(3))


def test_a_bad_option_is_no_failed_capture():
    with pytest.raises(TypeError, match="no option 'max_plan'"):
        stillrun.compile(nn.ReLU(), torch.ones(2), max_plan=3)


def test_examples_that_do_not_fit_are_named():
    with pytest.raises(TypeError, match=r"Linear\.forward.*'input'"):
        stillrun.compile(nn.Linear(2, 2), {"x": torch.ones(2)})


def test_with_no_examples_a_module_is_scripted():
    model = mlp(4, 3)
    assert_agree(stillrun.compile(model), model, [randn((2, 4)), randn((3, 2, 4))])
    with pytest.raises(RuntimeError, match=r"(?s)cannot script Lambda.*example inputs"):
        stillrun.compile(Lambda(torch.neg))


def tokens(batch, length):
    mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
    return hf.BatchEncoding({"attention_mask": mask, "input_ids": torch.randint(50, (batch, length))})


@pytest.mark.parametrize(
    "make",
    [
        lambda: hf.BertModel(hf.BertConfig(vocab_size=50, hidden_size=24, num_hidden_layers=1, intermediate_size=40)),
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=24, n_layer=1, n_head=4)),
    ],
    ids=["bert", "gpt2"],
)
def test_a_hugging_face_model_needs_no_wrapper(make):
    model = make().eval().requires_grad_(False)
    fast = stillrun.compile(model, tokens(1, 6))
    for candidate in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        for batch in (tokens(3, 9), tokens(1, 2)):
            got, want = candidate(**batch), model(**batch)
            assert type(got) is type(want)
            assert_same(*(leaves(result) for result in (got, want)))


def test_a_hugging_face_export_opens_in_a_new_process(tmp_path):
    model = hf.BertModel(hf.BertConfig(vocab_size=50, hidden_size=12, num_hidden_layers=1, intermediate_size=8)).eval()
    torch.export.save(torch.export.export(model, (), dict(tokens(2, 3))), tmp_path / "bert.pt2")
    subprocess.run([sys.executable, "-m", "stillrun", "check", tmp_path / "bert.pt2"], check=True)


def test_an_encoder_decoder_takes_the_first_step_of_a_decode():
    config = hf.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = hf.T5ForConditionalGeneration(config).eval().requires_grad_(False)
    fast = stillrun.compile(
        model, {"input_ids": torch.randint(50, (2, 5)), "decoder_input_ids": torch.randint(50, (2, 4))}
    )
    batch = {"input_ids": torch.randint(50, (3, 7)), "decoder_input_ids": torch.zeros(3, 1, dtype=torch.long)}
    assert_same(*(leaves(callee(**batch)) for callee in (fast, model)))
