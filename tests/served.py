"""What the tests of the server share."""

import http.client
import json
import socket
import time
from contextlib import closing, contextmanager
from functools import cache

import torch
import transformers

from hub import SMOLLM, available

QUESTIONS = [
    "What is the capital of France?",
    "Write three emojis that show a party.",
    "Repeat this: 日本語のテキスト 🙂🎉",
    "Count from one to twenty.",
    "Name a colour.",
    "Summarise this. " + "The quick brown fox jumps over the lazy dog. " * 30,
    "Why is the sky blue?",
    "Übersetze ins Französische: Grüße",
]


@cache
def smollm():
    model = transformers.AutoModelForCausalLM.from_pretrained(available(SMOLLM), dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(SMOLLM)


def asking(question):
    return [{"role": "user", "content": question}]


def prompt_of(question):
    return smollm()[1].apply_chat_template(asking(question), add_generation_prompt=True, return_dict=True)["input_ids"]


@cache
def eager_tokens(question, count=24):
    prompt = torch.tensor([prompt_of(question)])
    written = smollm()[0].generate(prompt, attention_mask=prompt * 0 + 1, max_new_tokens=count, do_sample=False)
    return written[0, prompt.shape[1] :].tolist()


def eager_text(question, count=24):
    return smollm()[1].decode(eager_tokens(question)[:count], skip_special_tokens=True)


def connect(server):
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)


def send(server, path, body=None, **headers):
    """Gives the status and the content. With no body it is a GET."""
    with closing(connect(server)) as connection:
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.getheader("content-type") else text


@contextmanager
def hanging_up(server, path, body):
    """Sends a request, and closes the connection when the block ends."""
    with closing(connect(server)) as connection:
        connection.request("POST", path, json.dumps(body))
        yield connection
        connection.sock and connection.sock.shutdown(socket.SHUT_RDWR)


def metric(server, name):
    lines = send(server, "/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{")))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
