"""Makes `stillrun._C` the extension that was built against the installed torch, since LibTorch has no stable ABI."""

from pathlib import Path

import torch

import stillrun

BUILDS = Path(__file__).parent.with_name("_builds")  # A folder for each release of torch.


def build_for(version: str, builds: Path = BUILDS) -> Path:
    folder = builds / version.partition("+")[0]
    if not folder.is_dir():
        releases = sorted(path.name for path in builds.glob("*"))
        if not releases:
            raise ImportError("stillrun's extension has not been built. In a clone, run `make build`.")
        raise ImportError(
            f"stillrun was built against torch {', '.join(releases)}, but torch {version} is installed. "
            f"Install torch=={releases[-1]}, or install stillrun again from its source."
        )
    return folder


stillrun.__path__.insert(0, str(build_for(torch.__version__)))
