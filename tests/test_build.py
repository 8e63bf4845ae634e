"""The sources build as other people configure them."""

import platform
from pathlib import Path

import pytest

from benchmarks.serving.programs import CMAKE, ROOT, run


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize(("isa", "lanes"), [("Baseline", 4), ("Avx2", 8)])
def test_narrow_kernels_compile_where_march_native_turns_on_avx512(isa, lanes):
    flags = ["-std=c++20", "-fsyntax-only", "-march=x86-64-v4", f"-DSTILLRUN_ISA={isa}", f"-DSTILLRUN_LANES={lanes}"]
    assert run("g++", *flags, f"-I{ROOT}", *ROOT.glob("ops/kernels/*/simd/*.cpp")) == ""


def test_without_a_system_googletest_a_release_with_another_hash_is_refused(tmp_path):
    recipe = (ROOT / "cmake" / "googletest.cmake").read_text()
    (url,) = (word for word in recipe.split() if word.startswith("https://github.com/google/googletest/releases/"))
    Path(tmp_path, "other.tar.gz").write_bytes(b"not Google's")
    start = "cmake_minimum_required(VERSION 3.25)\nproject(app NONE)\n"
    Path(tmp_path, "CMakeLists.txt").write_text(start + recipe.replace(url, str(tmp_path / "other.tar.gz")))
    with pytest.raises(RuntimeError, match=r"does\s+not\s+match\s+expected"):
        run(CMAKE, "-S", tmp_path, "-B", tmp_path / "build", "-DFETCHCONTENT_TRY_FIND_PACKAGE_MODE=NEVER")
