"""Rows that cannot reach a result are left out, and no answer changes."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn

import stillrun
from narrow import error

WIDTH, TEXTS, LENGTH = 96, 5, 45
SIZES = {"vocab_size": 99, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 200, "pad_token_id": 0, "initializer_range": 0.1}
FAMILIES = {
    "bert": {},
    "mpnet": {},
    "xlm-roberta": {},
    "modernbert": {"local_attention": 8},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 24, "use_cache": False},
}


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def by_mean(x, mask):
    spread = mask.unsqueeze(-1).expand(x.size()).float()
    return (x * spread).sum(1) / spread.sum(1).clamp(min=1e-9)


def by_last(x, mask):
    is_token, from_end = mask.flip(1).max(1)
    places = mask.size(1) - 1 - torch.where(is_token == 0, mask.size(1) - 1, from_end)
    return x[torch.arange(len(x)), places]


POOLINGS = {
    "mean": by_mean,
    "max": lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e9).amax(1),
    "where": lambda x, mask: torch.where(mask[..., None] > 0, x, 0.0),
    "first": lambda x, _: x[:, 0],
    "last": by_last,
    "two ways": lambda x, mask: by_mean(x, mask) + x[:, -2:].sum(1),
}


class Pooled(nn.Module):
    def __init__(self, encoder, pool):
        super().__init__()
        self.encoder, self.pool = encoder, pool
        self.eval()

    def forward(self, tokens, mask):
        return self.pool(self.encoder(tokens, mask)[0], mask)


def encoder_of(family, **options):
    return transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family]), **options
    )


def batches(texts=TEXTS, length=LENGTH):
    """Padded on the right, on the left, with holes, with a text of no tokens, with no tokens at all, and not at all."""
    right = torch.arange(length) < torch.randint(1, length, (texts, 1))
    holes = torch.rand(texts, length) < 0.4
    for mask in (right, right.flip(1), holes, right & (torch.arange(texts) > 0)[:, None], right & False, right | True):
        yield torch.randint(1, 99, mask.shape) * mask, mask.long()


def steps_of(model):
    return stillrun.status(model).graphs[0].explain().steps


def products(steps):
    return [step.skips_rows for step in steps if "gemm" in step.kernel]


def assert_eagers(model, inputs, tolerance=1e-4):
    eager = stillrun.restore(copy.deepcopy(model))
    for tokens, mask in inputs:
        torch.testing.assert_close(model(tokens, mask), eager(tokens, mask), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_each_pooling_under_any_mask(pooling, debug):
    model = stillrun.accelerate(Pooled(encoder_of("bert"), POOLINGS[pooling]), strict=True, debug=debug)
    assert_eagers(model, batches())
    assert all(products(steps_of(model)))


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_families_skip_their_padding(family, attention):
    encoder = encoder_of(family, attn_implementation=attention)
    model = stillrun.accelerate(Pooled(encoder, by_last if family == "qwen3" else by_mean), strict=True, debug=True)
    assert_eagers(model, [*batches(), *batches(1, 131)])
    steps = steps_of(model)
    assert all(products(steps)) and all(step.skips_rows for step in steps if "attention" in step.kernel)


class Plain(nn.Module):
    """PyTorch's own layers, which put the places before the texts."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(99, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 200, batch_first=True)

    def forward(self, tokens, mask):
        return (self.layer(self.table(tokens), src_key_padding_mask=mask == 0),)


def test_layers_that_put_the_places_first():
    model = Pooled(Plain(), by_mean)
    inputs = list(batches())[:3]
    fast = stillrun.compile(model, inputs[0], debug=True)
    for given in inputs:
        torch.testing.assert_close(fast(*given), model(*given), atol=1e-4, rtol=1e-4)
    assert all(products(fast.explain(*inputs[0]).steps))


@pytest.mark.parametrize(
    "pool", [lambda x, _: x, lambda x, _: x.mean(1), lambda x, mask: (x.cumsum(1) * mask[..., None]).sum(1)]
)
def test_a_caller_who_can_see_the_padding_gets_eagers(pool):
    model = stillrun.accelerate(Pooled(encoder_of("bert"), pool), strict=True)
    assert_eagers(model, batches(), tolerance=1e-3)
    assert not any(step.skips_rows for step in steps_of(model))


def test_padding_that_a_weak_mask_lets_through_is_computed():
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.linear = nn.Embedding(99, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

        def forward(self, tokens, mask):
            q, k, v = self.linear(self.table(tokens)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, (mask[:, None, None] - 1) * 2.0)
            return (mixed.transpose(1, 2).flatten(2),)

    model = stillrun.accelerate(Pooled(Leaky(), by_mean), strict=True)
    assert_eagers(model, batches())
    assert all(products(steps_of(model)))


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "calibrated", "int4"])
def test_any_precision_from_a_file_after_nan_all_over_the_arena(precision, threads):
    """The oracle is the same model with all its rows, pooled in eager."""
    encoder, inputs = encoder_of("bert"), list(batches(4, 70))

    class Poisoned(Pooled):
        def forward(self, tokens, mask, gain):
            embedded = self.encoder.embeddings.word_embeddings(tokens) * gain
            return self.pool(self.encoder(inputs_embeds=embedded, attention_mask=mask)[0], mask)

    def saved(pool):
        options = (
            {"precision": "int8", "calibration": [(*inputs[-1], one)]}
            if precision == "calibrated"
            else {"precision": precision}
        )
        stillrun.compile(Poisoned(encoder, pool), (*inputs[0], one), **options).save(file := io.BytesIO())
        return stillrun.load(io.BytesIO(file.getvalue()))

    one, before = torch.ones(()), torch.get_num_threads()
    fast, whole = saved(by_mean), saved(lambda x, _: x)
    torch.set_num_threads(threads)
    try:
        for tokens, mask in inputs[:4]:
            assert fast(*inputs[-1], one * torch.nan).isnan().all()
            assert error(fast(tokens, mask, one), by_mean(whole(tokens, mask, one), mask)) < (
                1e-5 if precision == "float32" else 0.02
            )
    finally:
        torch.set_num_threads(before)
    assert all(products(fast.explain(*inputs[0], one).steps))


def test_a_classifier_has_a_list_of_its_own_for_its_last_layer():
    config = transformers.BertConfig(**SIZES)
    model = transformers.BertForSequenceClassification(config).eval()
    tokens, mask = next(batches())
    report = stillrun.compile(model, (tokens, mask)).explain(tokens, mask)
    lists = [step for step in report.steps if step.kernel == "live_rows"]
    assert [len(step.inputs) for step in lists] == [1, 0]  # All that the first token attends to; and that token alone.
    assert "live" in str(report)
