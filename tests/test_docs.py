"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import stillrun
from benchmarks.servers import serving
from benchmarks.serving.programs import ENVIRONMENT, FOLDER, ROOT, build
from benchmarks.workloads import mlp
from hub import MINILM, SMOLLM, available

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page: str, language: str) -> list[str]:
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


def run_python(folder: Path, *arguments: str) -> None:
    run = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_python_api_page_runs(tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks("docs/python.md", "python")))
    run_python(tmp_path, "page.py")


@pytest.fixture
def minilm():
    available(MINILM)


@pytest.mark.parametrize("page", ["docs/accelerate.md", "docs/generator.md", "docs/precision.md"])
def test_the_pages_on_pretrained_models_run(page, tmp_path, minilm):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    run_python(tmp_path, "page.py")


def test_the_readme_runs(tmp_path, minilm):
    available(SMOLLM)
    (tmp_path / "page.py").write_text("\n".join(blocks("README.md", "python")))
    run_python(tmp_path, "page.py")
    run_commands("README.md", tmp_path)


def test_the_command_line_page_runs(tmp_path):
    stillrun.compile(mlp(64, 20, 3)).save(tmp_path / "model.stillrun")
    run_commands("docs/cli.md", tmp_path)


def run_commands(page, tmp_path):
    commands = [shlex.split(line, comments=True) for line in "".join(blocks(page, "sh")).splitlines()]
    ours = [command for command in commands if command[:1] == ["stillrun"]]
    assert ours
    for command in ours:
        if command[1] == "serve":
            with chdir(tmp_path), serving(*command[2:]) as server:
                assert len(server.client.models.list().data) == 1
        else:
            run_python(tmp_path, "-m", *command)


def test_the_cpp_api_page_builds_and_runs_an_export_with_its_guards(tmp_path):
    source = FOLDER / "sources" / "page"
    source.mkdir(parents=True, exist_ok=True)
    (source / "main.cpp").write_text(blocks("docs/cpp.md", "cpp")[0])
    start = "cmake_minimum_required(VERSION 3.25)\nproject(app CXX)\nadd_executable(app main.cpp)\n"
    (source / "CMakeLists.txt").write_text(start + blocks("docs/cpp.md", "cmake")[0])
    app = build(source) / "app"

    def run_exported(model, rows):
        stillrun.compile(torch.export.export(model, (torch.ones(rows, 64),))).save(tmp_path / "model.stillrun")
        return subprocess.run([app], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)

    model = mlp(64, 20, 3)
    printed = run_exported(model, 1).stdout
    assert float(printed.split()[0]) == pytest.approx(model(torch.ones(1, 64)).sum().item(), rel=1e-3)
    assert "packed_gemm" in printed
    assert "has size 1 in dimension 0, but the model was exported for exactly 3" in run_exported(model, 3).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
