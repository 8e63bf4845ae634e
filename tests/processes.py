"""For tests that need a process of their own: to limit its memory, to signal it, or to start with nothing imported."""

import os
import resource
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

PRELUDE = """
import pytest, torch, stillrun
from torch import nn
from processes import spare_memory
torch.set_num_threads(1)
"""


def run_script(source, *arguments, status=0, path=None):
    """Runs it after the usual imports, and gives what it wrote to stderr. Modules in `path` come first."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source), *map(str, arguments)]
    folders = os.pathsep.join(map(str, filter(None, [path, Path(__file__).parent])))
    # With a fixed threshold malloc maps each large block, so the limit on address space is one on memory in use.
    environment = os.environ | {"PYTHONPATH": folders, "MALLOC_MMAP_THRESHOLD_": "131072"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stderr
    return result.stderr


@contextmanager
def spare_memory(mebibytes):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
