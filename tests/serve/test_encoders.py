"""An embedder and a reranker behind real servers give what sentence-transformers does."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import stillrun
from benchmarks.servers import pack, serving
from hub import MINILM, RERANKER, available
from served import metric, send
from stillrun._cli.main import main

TEXTS = ["One.", "", "  Paris is the capital of France. [SEP] ", "Grüße 🙂", "A long text, that goes on. " * 200]


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(available(MINILM))


@pytest.fixture(scope="module")
def embedder():
    with serving(available(MINILM)) as server:
        yield server


def embed(server, texts, **options):
    reply = server.client.embeddings.create(model="any", input=texts, **options)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return torch.tensor([item.embedding for item in reply.data]), reply.usage.total_tokens


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 384}], ids=["base64", "floats"])
def test_embeddings_and_usage(embedder, minilm, options):
    for texts in (TEXTS, TEXTS * 15, TEXTS[:1]):
        embeddings, tokens = embed(embedder, texts if len(texts) > 1 else texts[0], **options)
        torch.testing.assert_close(embeddings, minilm.encode(texts, convert_to_tensor=True), atol=2e-5, rtol=1e-3)
        assert tokens == minilm.preprocess(texts)["attention_mask"].sum()


def test_concurrent_requests_share_a_batch(embedder, minilm):
    texts, before = [f"Text number {i}. " * 30 for i in range(48)], metric(embedder, "stillrun_batches")
    with ThreadPoolExecutor(16) as pool:
        embeddings = torch.cat([found for found, _ in pool.map(lambda text: embed(embedder, text), texts)])
    torch.testing.assert_close(embeddings, minilm.encode(texts, convert_to_tensor=True), atol=2e-5, rtol=1e-3)
    assert metric(embedder, "stillrun_batches") - before < len(texts) / 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "input: Field required"),
        ({"input": []}, "at least 1 item"),
        ({"input": ["a"] * 2049}, "at most 2048 items"),
        ({"input": [[1, 2]]}, "token ids are not supported"),
        ({"input": "a", "dimensions": 5}, "'dimensions' can only be 384"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_a_bad_request_gets_an_error_with_its_cause(embedder, body, cause):
    status, content = send(embedder, "/v1/embeddings", body)
    assert status == 400 and cause in content["error"]["message"]


def test_ranks_from_a_packed_file(tmp_path):
    model, path = CrossEncoder(available(RERANKER)), pack(RERANKER, tmp_path / "reranker.stillrun")
    texts = [*TEXTS, "Berlin is large. " * 700, " " * 50_000 + "x." * 50_000]
    with serving(path) as server:
        for body in ({"query": "a" + " " * 50_000 + "b"}, {"query": "a", "truncate": False}):
            assert send(server, "/rerank", body | {"texts": texts})[0] == 400
        for query in ("What is the capital of France?", "Which city is large? " * 400):
            expected = model.rank(query, texts, activation_fn=torch.nn.Identity())
            _, ranks = send(
                server, "/rerank", {"query": query, "texts": texts, "raw_scores": True, "return_text": True}
            )
            assert [(x["index"], x["text"]) for x in ranks] == [
                (x["corpus_id"], texts[x["corpus_id"]]) for x in expected
            ]
            logits = torch.tensor([float(x["score"]) for x in expected])
            assert [x["score"] for x in ranks] == pytest.approx(logits.tolist(), abs=2e-4)
            _, ranks = send(server, "/rerank", {"query": query, "texts": texts})
            assert [x.pop("score") for x in ranks] == pytest.approx(logits.sigmoid().tolist(), abs=1e-4)
            assert ranks[0].keys() == {"index"}
    assert [argument.name for argument in stillrun.load(path)._engine.schema().arguments][:2] == [
        "input_ids",
        "attention_mask",
    ]


def test_a_folder_keeps_its_prompt_and_its_length_and_its_own_code_never_runs(minilm, tmp_path, capsys):
    model = SentenceTransformer(MINILM, prompts={"query": "Find: "}, default_prompt_name="query")
    model.max_seq_length, model[1].include_prompt = 21, False
    model.save(str(folder := tmp_path / "my model"))
    with serving(folder, "--precision", "int8") as server:
        cosines = torch.cosine_similarity(embed(server, TEXTS)[0], model.encode(TEXTS, convert_to_tensor=True))
        assert cosines.min() > 0.99 and [one.id for one in server.client.models.list()] == ["my model"]
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules[:2], modules[2] | {"type": "own.Module"}]))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert main(["pack", str(folder), "-o", str(tmp_path / "out")]) == 2
    assert "own.Module" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_a_stored_file_still_serves(tmp_path):
    stored = Path(__file__).parent / "stored"
    with serving(shutil.copy(stored / "v1_embedder.stillrun", tmp_path)) as server:
        expected = json.loads((stored / "answers.json").read_text())
        torch.testing.assert_close(
            embed(server, list(expected))[0], torch.tensor([*expected.values()]), atol=1e-5, rtol=1e-4
        )
