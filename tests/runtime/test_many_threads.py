"""Work that is split for 8 or 16 threads gives eager's answer, and the same bits each time, on any number of cores."""

import copy

import pytest
import torch
import transformers

import stillrun
from benchmarks.workloads import build
from generators import make, prompt

pytestmark = pytest.mark.parametrize("threads", [8, 16])
PRECISIONS = ["float32", "bfloat16", "int8", "int4"]
WIDE = {"hidden_size": 512, "intermediate_size": 1100, "num_attention_heads": 8, "initializer_range": 0.04}


def padded_classifier():
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=2, num_labels=40, **WIDE)
    mask = torch.arange(150) < torch.tensor([[150], [3], [71]])
    return transformers.BertForSequenceClassification(config).eval(), (prompt(3, 150), mask.long())


MODELS = {
    "classifier": padded_classifier,
    "resnet": lambda: build("resnet18_b1"),
    "mobilenet": lambda: build("mobilenet_v2_b1"),
}


def first(result):
    return result if isinstance(result, torch.Tensor) else result.logits


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model(name, precision, threads):
    model, args = MODELS[name]()
    fast = stillrun.accelerate(copy.deepcopy(model), strict=True, precision=precision)
    alone, expected = first(fast(*args)), first(model(*args))
    (graph,) = stillrun.status(fast).graphs
    arena_alone = graph.explain().arena_bytes
    torch.set_num_threads(threads)
    got = first(fast(*args))
    assert graph.explain().arena_bytes > arena_alone  # Each task has scratch of its own.
    assert all(torch.equal(first(fast(*args)), got) for _ in range(3))
    if precision == "float32":
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4 * expected.abs().max())
    else:
        assert (got - expected).norm() <= 1.5 * (alone - expected).norm()


@torch.no_grad()
def test_generation(threads):
    model, prompts = make("llama", **WIDE), [prompt(1, 700), prompt(1, 9)]
    expected = [model.generate(x, max_new_tokens=8)[0, -8:].tolist() for x in prompts]
    torch.set_num_threads(threads)
    fast, generator = stillrun.accelerate(copy.deepcopy(model), strict=True), stillrun.Generator(model)
    assert [fast.generate(x, max_new_tokens=8)[0, -8:].tolist() for x in prompts] == expected
    assert list(map(list, [generator.generate(x, max_new_tokens=8) for x in prompts])) == expected
