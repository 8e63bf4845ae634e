"""The installed package, as a C++ project meets it."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import stillrun
from benchmarks.serving.programs import CMAKE, ENVIRONMENT, ROOT, build, install, run
from stillrun._compat import torchscript as jit

TORCH = Path(torch.__file__).parent
RELEASE = torch.__version__.partition("+")[0]


def library() -> Path:
    (path,) = install().glob("lib*/libstillrun.so")
    return path


def build_consumer(folder: Path, *options: str, version: str = "") -> Path:
    """A program that names no symbol of either library, which is when a linker would drop them."""
    source = folder / "consumer"
    source.mkdir()
    (source / "main.cpp").write_text(
        "#include <stillrun/options.h>\n#include <c10/macros/Export.h>\n"
        "static_assert(__cplusplus >= 202002L);\nint main() { return stillrun::Options().debug; }\n"
    )
    (source / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(consumer CXX)\n"
        f"find_package(stillrun {version} REQUIRED)\nfind_package(stillrun REQUIRED)\n"
        "add_executable(main main.cpp)\ntarget_link_libraries(main PRIVATE stillrun::stillrun)\n"
    )
    return build(source, *options, under=folder / "build") / "main"


def refusal(folder: Path, *options: str, version: str = "") -> str:
    with pytest.raises(RuntimeError, match="Configuring incomplete") as error:
        build_consumer(folder, *options, version=version)
    return " ".join(str(error.value).split())


def test_install_gives_the_library_and_headers_that_need_no_others(tmp_path):
    run(CMAKE, "--install", ROOT / "build" / "cmake", "--prefix", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"include", library().parent.name}
    headers = {path.name for path in (tmp_path / "include" / "stillrun").iterdir()}
    assert "model.h" in headers
    for header in headers:
        included = re.findall(r'#include "(.+)"', (tmp_path / "include" / "stillrun" / header).read_text())
        assert {name.removeprefix("stillrun/") for name in included} <= headers


def test_the_library_has_a_version_and_keeps_its_insides_to_itself():
    assert "soname: [libstillrun.so.0.1]" in run("readelf", "--dynamic", library())
    symbols = run("nm", "--dynamic", "--defined-only", "--demangle", "--format=just-symbols", library()).splitlines()
    assert any(symbol.startswith("stillrun::Model::load(") for symbol in symbols)
    symbols = [symbol for symbol in symbols if not re.fullmatch(r"typeinfo .*stillrun::\w*GuardError", symbol)]
    assert [symbol for symbol in symbols if not symbol.startswith("stillrun::") or "kernels::" in symbol] == []
    assert len(symbols) < 100


def test_the_python_component_holds_no_path_of_this_machine(tmp_path):
    run(CMAKE, "--install", ROOT / "build" / "cmake", "--component", "python", "--prefix", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["stillrun"]
    dynamic = run("readelf", "--dynamic", *tmp_path.glob("stillrun/_builds/*/*.so*"))
    assert re.findall(r"PATH\).*\[(.*)\]", dynamic) == ["$ORIGIN"]


def test_a_consumer_can_choose_another_copy_of_libtorch(tmp_path):
    libtorch = tmp_path / "libtorch"
    libtorch.mkdir()
    for name in ("include", "lib"):
        (libtorch / name).symlink_to(TORCH / name)
    program = build_consumer(tmp_path, f"-DSTILLRUN_TORCH_DIR={libtorch}", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed")
    run(program)
    libraries = run("ldd", program)
    assert f"{libtorch}/lib/libtorch_cpu.so" in libraries
    assert str(library()) in libraries


def test_another_release_of_torch_is_refused(tmp_path):
    header = tmp_path / "include" / "torch" / "headeronly" / "version.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR 9\n#define TORCH_VERSION_PATCH 1\n")
    (tmp_path / "lib").symlink_to(TORCH / "lib")
    message = refusal(tmp_path, f"-DSTILLRUN_TORCH_DIR={tmp_path}")
    assert f"needs LibTorch {RELEASE}" in message
    assert "holds LibTorch 2.9.1" in message


def test_a_folder_without_libtorch_is_refused(tmp_path):
    assert "holds no LibTorch" in refusal(tmp_path, f"-DSTILLRUN_TORCH_DIR={tmp_path}")


def test_another_version_of_stillrun_is_refused(tmp_path):
    assert 'requested version "99"' in refusal(tmp_path, version="99")


class Parent(nn.Module):
    def __init__(self, child: nn.Module) -> None:
        super().__init__()
        self.child = child

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.child(x + 1) * 2


def test_a_libtorch_program_runs_an_archive_once_it_loads_the_library(tmp_path):
    child = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)).eval()
    archive, x = tmp_path / "parent.pt", torch.randn(1, 6)
    jit.script(Parent(stillrun.compile(jit.script(child)))).save(archive)
    loader = build(Path(__file__).parent / "loader") / "loader"

    def load(*libraries: Path) -> subprocess.CompletedProcess[str]:
        row = " ".join(map(str, x[0].tolist()))
        return subprocess.run([loader, archive, *libraries], input=row, env=ENVIRONMENT, text=True, capture_output=True)

    alone = load()
    assert alone.returncode == 1
    assert "torch.classes.stillrun.Model" in alone.stderr

    loaded = load(library())
    assert loaded.returncode == 0, loaded.stderr
    torch.testing.assert_close(torch.tensor([[float(word) for word in loaded.stdout.split()]]), Parent(child)(x))


def test_the_example_generates_from_a_stored_file():
    stored, program = ROOT / "tests/generate/stored", build(ROOT / "examples/generate") / "generate"
    prompts, expected = zip(*json.loads((stored / "answers.json").read_text()), strict=True)

    def generate(lines):
        command = [program, stored / "v1.stillrun", "10"]
        return subprocess.run(command, input="\n".join(lines), env=ENVIRONMENT, text=True, capture_output=True)

    printed = generate(" ".join(map(str, tokens)) for tokens in prompts).stdout
    assert [list(map(int, line.split())) for line in printed.splitlines()] == list(expected)
    assert "has the token 1000" in generate(["1 2", "1000"]).stderr
