"""A prompt is read in chunks where that changes nothing, and whole elsewhere."""

import pytest
import torch
import transformers
from torch import nn

import stillrun
from accelerated import pair_of
from generators import make, prompt
from stillrun._accelerate.chunks import bounds_of


def assert_same(pair, tokens, **options):
    """On every position, and on a step after the prompt."""
    results = []
    for model in pair:
        cache = transformers.DynamicCache(config=model.config)
        first = model(tokens, cache=cache, output_hidden_states=True, **options)
        results.append(
            (first.logits, first.hidden_states, model(torch.ones(len(tokens), 1).long(), cache=cache).logits)
        )
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3)


def is_chunked(model):
    return any("a chunk" in graph.call for graph in stillrun.status(model).graphs)


def test_chunks_cover_any_length_with_few_sizes_and_little_overlap():
    for tokens in range(16, 1200):
        bounds = bounds_of(tokens)
        starts, stops = zip(*bounds, strict=True)
        assert starts[0] == 0 and stops[-1] == tokens and all(map(int.__le__, starts[1:], stops)) and min(starts) >= 0
        assert {stop - start for start, stop in bounds} <= {16, 32, 64, 128, 256}
        assert sum(stop - start for start, stop in bounds) <= tokens + 32


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "qwen3"])
def test_a_new_length_needs_no_new_plan(name):
    pair = pair_of(make(name))

    def plans():
        return sum(graph.model.stats().plan_misses for graph in stillrun.status(pair[0]).graphs)

    for length in (128 + 64 + 16, 32, 256):
        assert_same(pair, prompt(2, length))
    before = plans()
    for length in (17, 100, 201, 255):
        assert_same(pair, prompt(2, length))
    assert is_chunked(pair[0]) and plans() == before


def test_memory_grows_with_the_length_alone():
    fast = stillrun.accelerate(make("llama", max_position_embeddings=8192), strict=True)

    def arena_bytes(length):
        fast.generate(prompt(1, length), max_new_tokens=1)
        return sum(graph.model.stats().arena_bytes for graph in stillrun.status(fast).graphs)

    assert 10 * arena_bytes(512) > arena_bytes(4096)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6},
        {"rope_type": "dynamic", "factor": 2.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_positions_that_depend_on_the_whole_prompt(rope):
    rope = rope | {"rope_theta": 100.0, "original_max_position_embeddings": 300}
    pair = pair_of(make("llama", rope_parameters=rope, max_position_embeddings=300))
    for length in (40, 700, 299, 20):
        assert_same(pair, prompt(1, length))
    assert not is_chunked(pair[0])


def test_tokens_that_attend_forwards():
    pair = pair_of(make("llama", is_causal=False))
    assert_same(pair, prompt(1, 300))
    assert not is_chunked(pair[0])


class Scales(nn.Module):
    def __init__(self, inner, factor_of):
        super().__init__()
        self.inner, self.factor_of, self.training = inner, factor_of, False

    def forward(self, x):
        return self.inner(x) * self.factor_of(x)


@pytest.mark.parametrize(
    "factor_of",
    [
        lambda x: 2 if x.shape[1] > 280 else 1,
        lambda x: torch.full((), x.shape[1]).clamp_min(280) / 280,
        lambda x: 1 + (torch.ones_like(x).cumsum(1) > 280),
        lambda x: 1 + (torch.ones_like(x).sum(1, keepdim=True) > 280),
    ],
    ids=["a branch", "a number", "a scan", "a sum"],
)
def test_what_only_a_long_prompt_shows(factor_of):
    model = make("llama")
    model.model.layers[0].mlp = Scales(model.model.layers[0].mlp, factor_of)
    pair = pair_of(model)
    for length in (40, 300):
        assert_same(pair, prompt(1, length))
    assert not is_chunked(pair[0])
