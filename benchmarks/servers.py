"""Starts `stillrun serve` as a user would, on a free port of loopback."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import openai

COMMAND = [sys.executable, "-m", "stillrun"]


@dataclass
class Server:
    process: "subprocess.Popen[str]"
    url: str

    @cached_property
    def client(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none")


def pack(model: str | Path, path: Path, *options: str) -> Path:
    subprocess.run([*COMMAND, "pack", str(model), "-o", str(path), *options], check=True)
    return path


@contextmanager
def serving(model: str | Path, *options: str) -> Iterator[Server]:
    command = [*COMMAND, "serve", str(model), "--port", "0", "--threads", "1", *options]
    with subprocess.Popen(command, text=True, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            if not (greeting := process.stdout.readline()):
                raise RuntimeError(f"the server ended with status {process.wait()}")
            yield Server(process, greeting.split()[-1])
        finally:
            process.kill()
