"""`encode`, `predict`, a pipeline and the chat example, on pretrained models."""

import subprocess
import sys
from pathlib import Path

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import stillrun
from hub import MINILM, SMOLLM, available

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
    model = CrossEncoder(available("cross-encoder/ms-marco-MiniLM-L6-v2"))
    assert_same_with_one_graph(model, lambda one: one.predict([("Which?", text) for text in TEXTS]))


def test_a_pipeline():
    pipeline = transformers.pipeline("feature-extraction", available(MINILM))
    assert_same_with_one_graph(pipeline, *[lambda one, text=text: one(text) for text in TEXTS])


def test_the_chat_example_remembers_the_conversation():
    available(SMOLLM)
    command = [sys.executable, Path(__file__).parents[2] / "examples/chat.py", "--max-new-tokens=40"]
    questions = "What is the capital of France?\nAnd that of Italy?\n"
    run = subprocess.run(command, input=questions, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Paris" in run.stdout and "Rome" in run.stdout and run.stdout.count("tokens a second") == 2
