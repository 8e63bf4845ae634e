"""Builds the Python package with CMake, which holds the only definition of the build."""

import os
import site
import sys
import tomllib
from importlib.machinery import PathFinder
from pathlib import Path
from runpy import run_path
from subprocess import check_call
from tempfile import TemporaryDirectory

import cmake
import ninja
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD = ROOT / "build"
CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")
NINJA = Path(ninja.BIN_DIR, "ninja")

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
OLDEST_TORCH, *_, NEWEST_TORCH = PROJECT["tool"]["stillrun"]["torch-releases"]


def installed_torch() -> list[str]:
    """Its folder, if there is one. pip's isolated build takes it off `sys.path`, but still runs the user's Python."""
    spec = PathFinder.find_spec("torch", [*sys.path, *site.getsitepackages()])
    return [str(Path(spec.origin).parent)] if spec and spec.origin else []


# The package holds a build for each of these. `make wheels` names several, the oldest first.
TORCHES = [folder for folder in os.environ.get("STILLRUN_TORCH_DIRS", "").split(os.pathsep) if folder]
TORCHES = TORCHES or installed_torch()

# A requirement has no "or", so it names each patch release to leave out. No release of torch has had more than two.
MOST_PATCHES = 6


class BuildWithCMake(build_ext):
    def run(self) -> None:
        if not TORCHES:
            raise SystemExit("stillrun is built against torch, which is not installed")
        if self.inplace and CMAKE.resolve().is_relative_to((ROOT / ".venv").resolve()):
            self.build_in(BUILD / "cmake", *TORCHES)  # `make test` builds here too, so nothing compiles twice.
            return
        # Any other build has its own torch and tools, which pip may delete afterwards, so it must leave no trace.
        # At the same depth as build/cmake, it has the same relative paths, and so the same entries in ccache.
        BUILD.mkdir(exist_ok=True)
        for torch in TORCHES:
            with TemporaryDirectory(dir=BUILD) as folder:
                self.build_in(Path(folder), torch)

    def build_in(self, folder: Path, torch: str) -> None:
        prefix = ROOT / "torch_ext" if self.inplace else Path(self.build_lib).resolve()
        tools = [
            f"-DCMAKE_MAKE_PROGRAM={NINJA}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DSTILLRUN_TORCH_DIR={torch}",
        ]
        check_call([CMAKE, "-S", ROOT, "-B", folder, "-G", "Ninja", "-C", ROOT / "cmake" / "host.cmake", *tools])
        check_call([CMAKE, "--build", folder, "--target", "stillrun_python"])
        check_call([CMAKE, "--install", folder, "--component", "python", "--prefix", prefix])


def numbers_of(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")[:2]))


def requirement_for(releases: list[str]) -> str:
    """LibTorch has no stable C++ ABI, so the package needs one of the releases that it was built against."""
    (major, first), (_, last) = numbers_of(releases[0]), numbers_of(releases[-1])
    if (major, first) < numbers_of(OLDEST_TORCH):
        raise SystemExit(f"stillrun needs torch {OLDEST_TORCH} or later, but torch {releases[0]} is installed")
    between = (f"{major}.{minor}.{patch}" for minor in range(first, last) for patch in range(MOST_PATCHES))
    return ",".join([f"torch>={releases[0]}", f"<={releases[-1]}", *(f"!={x}" for x in between if x not in releases)])


releases = [run_path(f"{torch}/version.py")["__version__"].partition("+")[0] for torch in TORCHES]
requirement = requirement_for(releases or [NEWEST_TORCH])
setup(
    setup_requires=[] if releases else [requirement],
    install_requires=[requirement],
    ext_modules=[Extension("stillrun._C", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
