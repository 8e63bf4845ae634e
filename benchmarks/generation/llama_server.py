"""llama.cpp's own server, compiled for this CPU from the source archive of its Python bindings."""

import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from benchmarks import artifacts
from benchmarks.servers import Server
from benchmarks.serving.programs import CMAKE, NINJA, run

LEFT_OUT = (
    "BUILD_SHARED_LIBS",
    "LLAMA_BUILD_TESTS",
    "LLAMA_BUILD_EXAMPLES",
    "LLAMA_BUILD_APP",
    "LLAMA_USE_PREBUILT_UI",
    "LLAMA_OPENSSL",
)


def compile_server(path: Path) -> None:
    print("Compiling llama.cpp's server, which takes minutes", flush=True)
    folder, package = path.parent, f"llama-cpp-python=={version('llama-cpp-python')}"
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", folder, package)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
    flags = [
        f"-DCMAKE_CXX_FLAGS=-include{Path(__file__).with_name('tile_config.h')}",
        *(f"-D{x}=OFF" for x in LEFT_OUT),
    ]
    tools = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={NINJA}", "-DCMAKE_BUILD_TYPE=Release"]
    run(CMAKE, "-S", next(folder.glob("*/vendor/llama.cpp")), "-B", folder / "build", *tools, *flags)
    run(CMAKE, "--build", folder / "build", "--target", "llama-server")
    (folder / "build/bin/llama-server").rename(path)


@contextmanager
def llama_serving(model: Path, *options: str) -> Iterator[Server]:
    program = artifacts.cached(f"llama-server.{version('llama-cpp-python')}", compile_server)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [str(program), "--model", str(model), "--host", "127.0.0.1", "--port", str(port), "--offline", *options]
    with subprocess.Popen([*command, "--log-disable"], text=True) as process:
        try:
            while not is_healthy(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise RuntimeError(f"llama.cpp's server ended with status {process.returncode}")
                time.sleep(0.1)
            yield Server(process, url)
        finally:
            process.kill()


def is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False
