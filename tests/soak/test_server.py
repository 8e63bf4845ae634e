"""Mixed requests at three servers, a tenth abandoned and a tenth malformed. STILLRUN_SOAK=full sends 2,000."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.servers import serving
from hub import MINILM, RERANKER, SMOLLM, available
from served import QUESTIONS, asking, eager_text, hanging_up, metric, prompt_of, send, wait_until

IS_FULL = os.environ.get("STILLRUN_SOAK") == "full"


def mangled(rng, body):
    text, name = json.dumps(body), rng.choice(list(body))
    return rng.choice([text[: rng.randrange(len(text))], json.dumps(body | {name: {"a": []}}), text.encode("utf-16")])


@pytest.mark.skipif(not IS_FULL, reason="`make soak` runs it")
def test_no_answer_is_wrong_and_memory_is_flat():
    texts = [question * count for question in QUESTIONS for count in (1, 3)]
    embeddings = dict(zip(texts, SentenceTransformer(available(MINILM)).encode(texts).tolist(), strict=True))
    scores = dict(zip(texts, CrossEncoder(available(RERANKER)).predict([("Which?", x) for x in texts]), strict=True))
    answers = {(question, count): eager_text(question, count) for question in QUESTIONS for count in range(1, 9)}
    prompts = {question: prompt_of(question) for question in QUESTIONS}

    def request(seed):
        rng = random.Random(seed)
        question, count, some = rng.choice(QUESTIONS), rng.randint(1, 8), rng.sample(texts, rng.randint(1, 4))
        common, answer = {"max_tokens": count, "temperature": 0}, answers[question, count]

        def is_stream_right(events):
            chunks = [json.loads(event.removeprefix("data: ")) for event in events.split("\n\n")[:-2]]
            return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == answer

        server, path, body, is_right = rng.choice(
            [
                (
                    chat,
                    "/v1/chat/completions",
                    common | {"messages": asking(question), "stream": True},
                    is_stream_right,
                ),
                (
                    chat,
                    "/v1/completions",
                    common | {"prompt": prompts[question]},
                    lambda got: got["choices"][0]["text"] == answer,
                ),
                (
                    embedder,
                    "/v1/embeddings",
                    {"input": some},
                    lambda got: (
                        [x["embedding"] for x in got["data"]] == [pytest.approx(embeddings[x], abs=2e-5) for x in some]
                    ),
                ),
                (
                    reranker,
                    "/rerank",
                    {"query": "Which?", "texts": some, "raw_scores": True},
                    lambda got: (
                        {some[x["index"]]: x["score"] for x in got}
                        == pytest.approx({x: scores[x] for x in some}, abs=1e-3)
                    ),
                ),
            ]
        )
        if seed % 10 == 0:
            with hanging_up(server, path, body | ({"max_tokens": 200} if server is chat else {})):
                time.sleep(rng.random() / 5)
        elif seed % 10 == 1:
            status, content = send(server, path, mangled(rng, body))
            assert status == 400 and content["error"]["message"]
        else:
            status, content = send(server, path, body)
            assert status == 200 and is_right(content), (body, content)

    def memory():
        """In MB, once the servers are idle."""
        wait_until(lambda: sum(metric(server, "stillrun_active_requests") for server in servers) == 0)
        return [round(psutil.Process(server.process.pid).memory_info().rss / 1e6) for server in servers]

    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        limits = {SMOLLM: ["--cache-mb", "128"], MINILM: [], RERANKER: []}
        chat, embedder, reranker = servers = [stack.enter_context(serving(name, *x)) for name, x in limits.items()]
        sizes = []
        for start in range(0, 2000, 250):
            list(pool.map(request, range(start, start + 250)))
            sizes.append(memory())
    print("\nThe servers' memory in MB, after each 250 requests:", *sizes, sep="\n")
    for own in zip(*sizes, strict=True):
        assert max(own[4:]) < 1.05 * max(own[:4])
