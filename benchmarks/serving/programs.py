"""Builds and starts C++ programs as a user would: against the package that `cmake --install` gives."""

import fcntl
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cmake
import ninja
import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build" / "serving"  # kept between runs, so that little compiles twice
CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")
NINJA = Path(ninja.BIN_DIR, "ninja")

# The programs must find their libraries unaided.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}

DATATYPES = {torch.float32: "FP32", torch.int64: "INT64"}


def run(*command: str | Path) -> str:
    """Gives the command's output, or raises with it."""
    result = subprocess.run(command, env=ENVIRONMENT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode != 0:
        raise RuntimeError(f"{command[0]} ended with status {result.returncode}:\n{result.stdout}")
    return result.stdout


@cache
def install() -> Path:
    """Installs what `make build` built, and gives the prefix."""
    prefix = FOLDER / "prefix"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests run in several processes.
        run(CMAKE, "--install", ROOT / "build" / "cmake", "--prefix", prefix)
    return prefix


def build(source: Path, *options: str, under: Path = FOLDER) -> Path:
    """Builds a CMake project, and gives the folder of its programs."""
    folder = under / source.name
    tools = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={NINJA}", "-C", str(ROOT / "cmake" / "host.cmake")]
    flags = ["-DCMAKE_CXX_FLAGS=-O2 -DNDEBUG -Wall -Wextra", f"-DCMAKE_PREFIX_PATH={install()}"]
    run(CMAKE, "-S", source, "-B", folder, *tools, *flags, *options)
    run(CMAKE, "--build", folder)
    return folder


@cache
def server_program(httplib: Path | None = None) -> Path:
    """With the system's cpp-httplib, or with the one that is installed under that prefix."""
    if httplib:
        return build(ROOT / "examples" / "server", f"-Dhttplib_ROOT={httplib}", under=FOLDER / "other") / "server"
    return build(ROOT / "examples" / "server") / "server"


@dataclass
class Server:
    pid: int
    host: str
    port: int


@contextmanager
def serving(model: Path, *options: str, httplib: Path | None = None) -> Iterator[Server]:
    """Runs the example server on a free port."""
    command = [str(server_program(httplib)), str(model), "--port", "0", *options]
    with subprocess.Popen(command, env=ENVIRONMENT, text=True, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            greeting = process.stdout.readline()
            if not greeting:
                raise RuntimeError(f"the server ended with status {process.wait()}")
            host, port = greeting.split()[-1].split(":")
            yield Server(process.pid, host, int(port))
        finally:
            process.terminate()


def as_input(name: str, tensor: Tensor) -> dict[str, object]:
    """A tensor as the Open Inference Protocol spells it."""
    data = tensor.flatten().tolist()
    return {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": list(tensor.shape), "data": data}
