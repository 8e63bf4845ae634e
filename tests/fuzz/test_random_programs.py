import pytest
import torch

import stillrun
from captures import COMPARED
from fuzz.generator import generate
from fuzz.judge import interpret, judge

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS = {"script": 400, "accelerate": 200, "export": 40}


@pytest.mark.parametrize(("capture", "seed"), [(name, seed) for name, count in SEEDS.items() for seed in range(count)])
def test_random_program_matches_eager(capture, seed, record_property):
    program = generate(seed)
    print(program)
    record_property(f"random programs through {capture}", dict.fromkeys(judge(program, capture), 1))


@pytest.mark.parametrize("capture", SEEDS)
def test_most_programs_are_compared_and_not_refused(capture):
    assert sum(COMPARED in judge(generate(seed), capture) for seed in range(1000, 1010)) >= 6


def test_a_seed_always_gives_the_same_program():
    first, second = generate(7), generate(7)
    assert str(first) == str(second) != str(generate(8))
    assert torch.equal(first.calls[0][0], second.calls[0][0])


def test_a_small_error_is_not_excused_as_rounding(monkeypatch):
    program = generate(0)
    program.source = "def forward(self, x, y, z, n: int, gain: float, flag: bool):\n    return x.tanh() + 1\n"
    monkeypatch.setattr(stillrun, "compile", lambda *_, **__: lambda *args: interpret(program)(*args) * 1.01)
    with pytest.raises(AssertionError, match="values differ"):
        judge(program, "script")
