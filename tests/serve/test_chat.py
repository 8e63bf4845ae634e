"""A chat model behind a real server, through the package `openai`."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import psutil
import pytest

from benchmarks.servers import pack, serving
from hub import SMOLLM, available
from served import QUESTIONS, asking, eager_text, eager_tokens, hanging_up, metric, prompt_of, send, smollm, wait_until
from stillrun._cli.main import main

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"prompt": "1, 2, 3, 4, 5, 6, 7, 8,", "max_tokens": 8000, "temperature": 0}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    path = pack(available(SMOLLM), tmp_path_factory.mktemp("packed") / "chat.stillrun")
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def server(packed):
    with serving(packed, "--max-requests", "9") as started:
        yield started


def chat(server, question, **options):
    return server.client.chat.completions.create(
        **{"model": "any", "messages": asking(question), "max_tokens": 24, "temperature": 0} | options
    )


def streamed(server, question, **options):
    return [chunk.choices[0].delta.content or "" for chunk in chat(server, question, stream=True, **options)]


def test_the_text_is_eagers_alone_and_among_seven_others(server):
    expected = list(map(eager_text, QUESTIONS))
    with ThreadPoolExecutor(8) as pool:
        assert ["".join(pieces) for pieces in pool.map(lambda one: streamed(server, one), QUESTIONS)] == expected
    for question, text in zip(QUESTIONS, expected, strict=True):
        reply, tokens = chat(server, question), eager_tokens(question)
        assert (reply.choices[0].message.role, reply.choices[0].message.content) == ("assistant", text)
        assert reply.choices[0].finish_reason == ("stop" if tokens[-1] == 2 else "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt_of(question)), len(tokens))


def test_a_stream_never_splits_a_character(server):
    options = {"model": "any", "prompt": "🙂🎉🙂🎉🙂🎉🙂🎉🙂", "temperature": 0}
    text = server.client.completions.create(max_tokens=30, **options).choices[0].text
    pieces = [
        chunk.choices[0].text for chunk in server.client.completions.create(max_tokens=30, stream=True, **options)
    ]
    assert "🎉" in text and "".join(pieces) == text and len(pieces) < 20 and "\ufffd" not in "".join(pieces[:-2])


def test_a_completion_goes_on_from_a_text_or_from_tokens(server):
    model, tokenizer = smollm()
    inputs = tokenizer("Once upon a time", return_tensors="pt")
    expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=16)[0, 4:])
    for prompt in ("Once upon a time", ["Once upon a time"], inputs.input_ids[0].tolist()):
        reply = server.client.completions.create(model="any", prompt=prompt, temperature=0)
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected, "length")


def test_stop_strings_may_span_tokens_and_never_show(server):
    whole = eager_text(QUESTIONS[0])
    for stop in (whole[9:17], ["no such text", whole[12:14], whole[5:6] + "never"]):
        expected = whole[: whole.index(stop if isinstance(stop, str) else stop[1])]
        (choice,) = chat(server, QUESTIONS[0], stop=stop).choices
        assert (choice.message.content, choice.finish_reason) == (expected, "stop")
        assert "".join(streamed(server, QUESTIONS[0], stop=stop)) == expected


def test_a_stream_ends_with_its_usage_if_asked(server):
    *chunks, last = chat(server, QUESTIONS[3], stream=True, max_tokens=5, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "length"
    assert last.choices == [] and last.usage.total_tokens == len(prompt_of(QUESTIONS[3])) + 5
    assert send(server, CHAT, {"messages": asking("Hi"), "max_tokens": 1, "stream": True})[1].endswith("[DONE]\n\n")


def test_a_seed_repeats_a_sample(server):
    texts = [chat(server, QUESTIONS[6], temperature=1.5, seed=seed).choices[0].message.content for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def test_the_next_turn_reads_only_its_new_tokens(server):
    first = chat(server, QUESTIONS[0])
    parts = [{"type": "text", "text": "And that of Italy?"}]
    second = chat(server, "", messages=[*asking(QUESTIONS[0]), first.choices[0].message, *asking(parts)])
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_models_health_and_metrics(server):
    assert [model.id for model in server.client.models.list()] == [SMOLLM] == [server.client.models.retrieve(SMOLLM).id]
    assert send(server, "/health")[0] == 200
    before, tokens = metric(server, "stillrun_tokens_total"), chat(server, "Hi").usage.total_tokens
    wait_until(lambda: metric(server, "stillrun_tokens_total") == before + tokens)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, {"tools": [{"type": "function"}]}, 400, "'tools' is not supported"),
        (CHAT, {"n": 2}, 400, "'n' is not supported"),
        (CHAT, {"presence_penalty": 0.5}, 400, "'presence_penalty' is not supported"),
        (CHAT, {"response_format": {"type": "json_object"}}, 400, "'response_format' is not"),
        (CHAT, {"messages": []}, 400, "messages: List should have at least 1 item"),
        (CHAT, {"messages": [{"role": "tool", "content": ""}]}, 400, "messages.0.role"),
        (CHAT, {"messages": asking([{"type": "image_url", "image_url": {"url": "x"}}])}, 400, "'image_url'"),
        (CHAT, {"messages": asking("\ud800")}, 400, "Invalid JSON"),
        (CHAT, {"messages": asking("word " * 9000)}, 400, "but the context is 8192"),
        (CHAT, {"messages": asking("word " * 600_000)}, 400, "characters, but the context is 8192"),
        (CHAT, {"max_tokens": 8190}, 400, "asks for 8190 more"),
        (CHAT, {"max_tokens": 0}, 400, "max_tokens"),
        (CHAT, {"temperature": -1}, 400, "temperature must be"),
        (CHAT, {"temperature": "hot"}, 400, "temperature: Input should be a valid number"),
        (CHAT, {"seed": 1 << 80}, 400, "seed is out of range"),
        (CHAT, b"{", 400, "Invalid JSON"),
        (CHAT, b"[]", 400, "should be an object"),
        (CHAT, b"[" * 100_000, 400, "Invalid JSON"),
        (CHAT, None, 405, "takes POST"),
        (COMPLETE, {"prompt": ""}, 400, "has no tokens"),
        (COMPLETE, {"prompt": [1 << 20]}, 400, "the vocabulary is"),
        (COMPLETE, {"prompt": ["a", "b"]}, 400, "several prompts"),
        (COMPLETE, {"prompt": "a", "logprobs": 0}, 400, "'logprobs' is not supported"),
        ("/v1/embeddings", {"input": "a"}, 404, "This model has /v1/chat/completions"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_an_error_with_its_cause(server, path, body, status, cause):
    is_chat = path == CHAT and isinstance(body, dict)
    got, content = send(server, path, {"messages": asking("Hi")} | body if is_chat else body)
    assert got == status and cause in content["error"]["message"]
    assert content["error"].keys() == {"message", "type", "param", "code"}


def test_fields_that_change_nothing_are_let_through(server):
    idle = {"n": 1, "tools": [], "frequency_penalty": 0.0, "logprobs": False, "user": "a", "stop": None, "store": True}
    assert chat(server, QUESTIONS[0], **idle).choices[0].message.content == eager_text(QUESTIONS[0])
    with pytest.raises(openai.BadRequestError) as error:
        chat(server, "Hi", logit_bias={"5": 1})
    assert error.value.param == "logit_bias"


def test_a_large_body_is_refused_whether_or_not_it_states_its_length(server):
    assert send(server, CHAT, b"", **{"Content-Length": str(5 << 20)})[0] == 413
    assert send(server, CHAT, iter([b" " * (4 << 20), b"{}"]))[0] == 413


def test_a_foreign_host_or_origin_is_refused(server):
    for headers in ({"Host": "example.test"}, {"Host": "127.0.0.1.example.test"}, {"Origin": "https://example.test"}):
        assert send(server, "/v1/models", **headers)[0] == 403
    assert send(server, "/v1/models", Host="localhost:1", Origin="http://[::1]:3000")[0] == 200


def test_a_full_queue_is_refused_and_clients_that_hang_up_free_it(server):
    with ExitStack() as stack:
        for client in range(9):
            stack.enter_context(hanging_up(server, COMPLETE, ENDLESS | {"stream": client % 2 == 0}))
        wait_until(lambda: metric(server, "stillrun_running_requests") == 9)
        assert send(server, COMPLETE, ENDLESS)[0] == 429
    wait_until(lambda: metric(server, "stillrun_running_requests") + metric(server, "stillrun_active_requests") == 0)
    assert chat(server, QUESTIONS[0]).choices[0].message.content == eager_text(QUESTIONS[0])


def test_a_second_server_shares_the_weights_loads_no_checkpoint_and_drains_on_sigterm(server, packed):
    with serving(packed, "--api-key", "secret") as second:
        assert [send(second, path)[0] for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        with pytest.raises(openai.AuthenticationError):
            chat(second, "Hi")
        second.client.api_key = "secret"
        stream = chat(second, QUESTIONS[3], stream=True)
        pieces = [next(stream), next(stream)]
        maps = psutil.Process(second.process.pid).memory_maps()
        assert not [one.path for one in maps if "safetensors" in one.path]
        assert sum(one.shared_clean + one.shared_dirty for one in maps if one.path == str(packed)) > 500e6
        second.process.send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in [*pieces, *stream]) == eager_text(QUESTIONS[3])
        assert second.process.wait(30) == 0


def test_the_chat_command_remembers_the_conversation_without_transformers(packed):
    start = "import sys; sys.modules['transformers'] = None; from stillrun._cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", start, "chat", packed, "--threads", "1", "--max-tokens", "30"]
    lines = f"{QUESTIONS[0]}\r\n\n{'word ' * 9000}\nAnd that of Italy?\n"
    run = subprocess.run(command, input=lines, capture_output=True, text=True)
    assert run.returncode == 0 and "context is 8192" in run.stderr, run.stderr
    assert run.stdout.startswith(eager_text(QUESTIONS[0]) + "\n") and "Rome" in run.stdout


def test_bad_usage_is_refused_before_it_listens(server, packed, capsys):
    for arguments, cause in [
        (["serve", packed, "--host", "0.0.0.0"], "--no-api-key"),
        (["serve", packed, "--api-key", " "], "the API key is empty"),
        (["serve", packed, "--port", server.url.rpartition(":")[2]], "Address already in use"),
        (["chat", packed, "--precision", "int8"], "was packed at float32"),
        (["chat", "absent.stillrun"], "cannot open 'absent.stillrun'"),
        (["pack", packed, "-o", packed.parent], "--output must name a file"),
    ]:
        assert main(list(map(str, arguments))) == 2 and cause in capsys.readouterr().err
