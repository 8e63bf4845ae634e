import pytest
import torch

import stillrun
from fuzz.generator import generate
from fuzz.judge import interpret, judge


@pytest.mark.parametrize("seed", range(400))
def test_random_program_matches_eager(seed, record_property):
    program = generate(seed)
    print(program)
    record_property("random programs", dict.fromkeys(["ran", *judge(program)], 1))


def test_a_seed_always_gives_the_same_program():
    first, second = generate(7), generate(7)
    assert str(first) == str(second) != str(generate(8))
    assert torch.equal(first.calls[0][0], second.calls[0][0])


def test_a_small_error_is_not_excused_as_rounding(monkeypatch):
    program = generate(0)
    program.source = "def forward(self, x, y, z, n: int, gain: float, flag: bool):\n    return x.tanh() + 1\n"
    monkeypatch.setattr(stillrun, "compile", lambda *_, **__: lambda *args: interpret(program)(*args) * 1.01)
    with pytest.raises(AssertionError, match="values differ"):
        judge(program)
