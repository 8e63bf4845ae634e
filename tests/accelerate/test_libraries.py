"""`encode`, `predict` and a pipeline, on pretrained models."""

import copy
import pickle

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import stillrun
from generators import make
from hub import MINILM, RERANKER, available

TEXTS = ["One.", "A second text, which is longer than the first.", "Und ein dritter: 🙂"]


def assert_same_with_one_graph(obj, *works):
    expected = [torch.tensor(work(obj)) for work in works]
    assert stillrun.accelerate(obj, strict=True) is obj
    torch.testing.assert_close([torch.tensor(work(obj)) for work in works], expected, atol=1e-4, rtol=1e-3)
    (graph,) = stillrun.status(obj).graphs
    assert not graph.explain().fallback_ops


def test_encode():
    model = SentenceTransformer(available(MINILM))
    assert_same_with_one_graph(model, lambda one: one.encode(TEXTS[0]), lambda one: one.encode(TEXTS, batch_size=2))


def test_predict():
    model = CrossEncoder(available(RERANKER))
    assert_same_with_one_graph(model, lambda one: one.predict([("Which?", text) for text in TEXTS]))


def test_a_pipeline():
    pipeline = transformers.pipeline("feature-extraction", available(MINILM))
    assert_same_with_one_graph(pipeline, *[lambda one, text=text: one(text) for text in TEXTS])


def test_encode_skips_the_padding_and_still_gives_token_embeddings():
    model = SentenceTransformer(available(MINILM))
    texts = [" ".join(TEXTS * count) for count in (1, 4, 2)]
    expected = [model.encode(texts, output_value=kind) for kind in ("sentence_embedding", "token_embeddings", None)]
    stillrun.accelerate(model, strict=True).encode(texts)
    (graph,) = stillrun.status(model).graphs
    assert any(step.skips_rows and "gemm" in step.kernel for step in graph.explain().steps)
    for same in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        torch.testing.assert_close(same.encode(texts), expected[0], atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(
            same.encode(texts, output_value="token_embeddings"), expected[1], atol=1e-4, rtol=1e-3
        )
    for got, wanted in zip(model.encode(texts, output_value=None), expected[2], strict=True):
        torch.testing.assert_close(got["token_embeddings"], wanted["token_embeddings"], atol=1e-4, rtol=1e-3)
    assert not {"encode", "forward"} & vars(stillrun.restore(model)).keys()


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_decoder_that_is_pooled_at_its_last_token_skips_the_padding(side, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(available(MINILM), padding_side=side)
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    make("qwen3", vocab_size=len(tokenizer), hidden_size=96, use_sliding_window=False).model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = SentenceTransformer(modules=[modules.Transformer(str(tmp_path)), modules.Pooling(96, "lasttoken")])
    assert_same_with_one_graph(model, lambda one: one.encode([" ".join(TEXTS * count) for count in (1, 4, 2)]))
    products = [step for step in stillrun.status(model).graphs[0].explain().steps if "gemm" in step.kernel]
    assert products and all(step.skips_rows for step in products)
