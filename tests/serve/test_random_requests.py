"""Any body gets an answer or a 400 that names the cause, and the server goes on. `STILLRUN_FUZZ` sets how many."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.servers import serving
from hub import MINILM, RERANKER, SMOLLM, available
from served import asking, metric, send, wait_until

TEXTS = st.text(st.characters(), max_size=20) | st.sampled_from(["", "\0", "\ud800", "<|im_end|>", "{{ 1 }}", "[SEP]"])
EDGES = st.sampled_from([-1, 0, 1, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 1e-46, 1e-320, 1e39, 49152])
PLAUSIBLE = st.sampled_from(["role", "content", "type", "text", "name", "include_usage", "user", "system", "base64"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 9) | st.floats() | EDGES | TEXTS | PLAUSIBLE,
    lambda parts: st.lists(parts, max_size=3) | st.dictionaries(PLAUSIBLE | TEXTS, parts, max_size=3),
    max_leaves=5,
)
MESSAGES = st.lists(st.fixed_dictionaries({"role": PLAUSIBLE, "content": TEXTS | VALUES}), max_size=3)
SAMPLING = dict.fromkeys(["temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop", "stream"])

# For each route: the model, and a good body with every field that it takes.
ROUTES = {
    "/v1/chat/completions": (SMOLLM, SAMPLING | {"messages": asking("Hi"), "stream_options": None, "n": None}),
    "/v1/completions": (SMOLLM, SAMPLING | {"prompt": "Once", "echo": None}),
    "/v1/embeddings": (MINILM, {"input": ["One."], "encoding_format": None, "dimensions": None}),
    "/rerank": (RERANKER, {"query": "Who?", "texts": ["One."], "truncate": None, "raw_scores": None}),
}


@st.composite
def bodies(draw, good):
    """A good body with some fields replaced, and at times with some bytes replaced too."""
    changes = draw(st.dictionaries(st.sampled_from(list(good)), VALUES | MESSAGES, min_size=1, max_size=2))
    limit = {"max_tokens": 2} if "seed" in good else {}
    text = json.dumps(good | changes | limit).encode()
    if draw(st.integers(0, 5)) == 5:
        place = draw(st.integers(0, len(text) - len(json.dumps(limit))))
        text = text[:place] + draw(st.binary(max_size=3)) + text[place + 1 :]
    return text


@pytest.mark.parametrize("name", [SMOLLM, MINILM, RERANKER])
def test_no_body_makes_the_server_fail(name):
    routes = {path: good for path, (model, good) in ROUTES.items() if model == name}
    statuses = set()

    @given(st.one_of(st.tuples(st.just(path), bodies(good)) for path, good in routes.items()))
    @settings(
        max_examples=int(os.environ.get("STILLRUN_FUZZ", 150)),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    def ask(request):
        status, answer = send(server, *request)
        statuses.add(status)
        if status != 200:
            assert status == 400 and answer["error"]["message"], answer
        elif isinstance(answer, str):
            assert answer.endswith("data: [DONE]\n\n"), answer

    with serving(available(name), "--precision", "int8") as server:
        ask()
        wait_until(lambda: metric(server, "stillrun_active_requests") == 0)
    assert statuses == {200, 400}
