"""Resident memory stays bounded under load. Each load has a fresh process, with no freed memory to grow into."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]
FULL = os.environ.get("STILLRUN_SOAK") == "full"
BATCHES, LENGTHS = (30, 100) if FULL else (15, 40)
CALLS = 1_000_000 if FULL else 20_000


def run(*arguments):
    command = [sys.executable, "-W", "ignore", "-m", "soak.scenarios", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (TESTS, TESTS.parent)))}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture(scope="module")
def shapes():
    return run("shapes", BATCHES, LENGTHS)


def test_memory_does_not_grow_with_new_shapes(shapes):
    count, before, after = BATCHES * LENGTHS, shapes["at_a_third"], shapes["at_the_end"]
    print(f"\n{before:.1f} MB resident after {count // 3} shapes, and {after:.1f} MB after {count}")
    assert shapes["plans_made"] >= count
    assert after - before < 8


def test_trim_gives_back_the_memory_of_a_huge_request(shapes):
    before, raised, after = shapes["at_the_end"], shapes["after_huge"], shapes["after_trim"]
    print(f"\n{before:.1f} MB resident, {raised:.1f} MB after a huge request, and {after:.1f} MB after trim()")
    assert raised > 1.25 * before, "the request is too small to test anything"
    assert after < 1.1 * before


def test_threads_with_bad_requests_get_right_answers_in_flat_memory():
    traffic = run("traffic", CALLS)
    right, refused, before, most = (traffic[name] for name in ("right", "refused", "after_first_round", "most"))
    print(f"\nPython: {CALLS} calls in {traffic['seconds']:.1f} s, {right} right and {refused} refused")
    print(f"{before:.1f} MB resident after the first tenth, and {most:.1f} MB at most")
    assert (right, refused) == (CALLS * 9 // 10, CALLS // 10)
    assert most - before < 2
