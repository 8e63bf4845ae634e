"""Runs clang-tidy on the files that have changed since they last passed: tidy.py CLANG_TIDY BUILD_FOLDER FILE...

Parsing LibTorch's headers takes seconds a file, so a pass is remembered under a hash of all that it depended on.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "stillrun", "clang-tidy")
INCLUDE = re.compile(r'^\s*#\s*include\s+"(.+?)"', re.MULTILINE)
# The compile commands are GCC's: clang has neither its omp.h nor all of its warnings.
OPTIONS = ["--quiet", "--extra-arg=-fno-openmp", "--extra-arg=-Wno-unknown-warning-option"]


def with_includes(source: Path) -> list[Path]:
    """The file, and every header of this project that it reaches."""
    files = [source]
    for file in files:
        for name in INCLUDE.findall(file.read_text()):
            places = {(folder / name).resolve() for folder in (file.parent, ROOT, ROOT / "runtime" / "include")}
            files += [path for path in places - set(files) if path.exists()]
    return files


def main(clang_tidy: str, build: str, *names: str) -> int:
    database = json.loads(Path(build, "compile_commands.json").read_text())
    tools = [subprocess.check_output([clang_tidy, "--version"], text=True), OPTIONS, version("torch")]
    PASSED.mkdir(parents=True, exist_ok=True)

    def check(name: str) -> bool:
        source = ROOT / name
        commands = [entry["command"].replace(str(ROOT), "") for entry in database if Path(entry["file"]) == source]
        settings = [path for folder in source.parents if (path := folder / ".clang-tidy").exists()]
        texts = [path.read_text() for path in settings + with_includes(source)]
        stamp = PASSED / hashlib.sha256(repr([tools, commands, texts]).encode()).hexdigest()
        if stamp.exists():
            return True
        result = subprocess.run([clang_tidy, *OPTIONS, "-p", build, name], capture_output=True, text=True)
        if result.returncode != 0:
            print(f"clang-tidy: {name} FAILED\n{result.stdout}{result.stderr}", flush=True)
            return False
        print(f"clang-tidy: {name}", flush=True)
        stamp.touch()
        return True

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(check, names)).count(False)
    print(f"clang-tidy: {len(names) - failures} of {len(names)} files pass")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
