"""Programs on which a shortcut of the planner, taken carelessly, gives another answer than eager."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stillrun
from eager import check, kernels, randn
from stillrun._compat import torchscript as jit


def test_tensors_put_in_a_state_dict_stay_apart():
    class Model(nn.Module):
        cache: dict[str, Tensor]

        def __init__(self):
            super().__init__()
            self.cache = {}
            self.register_buffer("start", torch.zeros(2))

        def forward(self, key: str, x):
            if key not in self.cache:
                self.cache[key] = self.start.clone()
            self.cache[key].add_(x)
            return self.cache[key] * 1

    check(Model(), [(key, torch.ones(2)) for key in "aba"])


def test_a_weight_put_in_a_state_list_is_state():
    class Model(nn.Module):
        history: list[Tensor]

        def __init__(self):
            super().__init__()
            self.history = []
            self.register_buffer("weight", torch.ones(2))

        def forward(self, x):
            self.history.append(self.weight)
            self.history[-1].add_(x)
            return self.weight * 2

    check(Model(), [randn((2,))] * 3)


def test_a_remainder_by_zero_raises_only_when_it_is_reached():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.period = 0

        def forward(self, x, n: int, periodic: bool):
            if periodic:
                x = x + 7 % self.period
            return x + 7 % n

    fast = check(Model(), [(*randn((2,)), *rest) for rest in ((3, False), (0, False), (3, True))], may_raise=True)
    with pytest.raises(ZeroDivisionError):
        fast(torch.ones(2), 0, False)


def test_a_condition_that_only_a_raise_precedes_compiles():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mode = "none"

        def forward(self, x, decode: bool):
            if decode:
                if self.mode == "a":
                    flip = True
                elif self.mode == "b":
                    flip = False
                else:
                    raise ValueError("no decoder")
                if flip:
                    x = -x
            return x + 1

    fast = check(Model(), [(*randn((2,)), False)])
    with pytest.raises(ValueError, match="no decoder"):
        fast(torch.ones(2), True)


def test_a_long_loop_can_return_each_step():
    def model(xs):
        steps = []
        h = xs[0]
        for t in range(xs.size(0)):
            h = h * 0.5 + xs[t]
            steps.append(h)
        return steps

    xs = torch.randn(24_000, 2)
    torch.testing.assert_close(torch.stack(stillrun.compile(jit.script(model))(xs)), torch.stack(model(xs)))


def test_a_loop_with_an_exit_on_data_needs_no_plan_for_each_length_of_its_list():
    def model(x, trips: int):
        steps = [x]
        for _ in range(trips):
            x = x * 0.9 + 0.1
            if bool(x.sum() < 0):
                break
            steps.append(x)
        return steps[-1] * len(steps)

    fast = check(model, [(torch.ones(3), 300)])
    assert len(fast.explain(torch.ones(3), 300).steps) == len(fast.explain(torch.ones(3), 30).steps)


def test_a_loop_sees_a_write_to_the_tensor_that_it_starts_from():
    def model(x):
        start = x * 2
        h = start
        for _ in range(6):
            start.add_(1)
            h = h * 0.5 + x
        return h

    assert "loop" in kernels(check(model, [randn((5,))] * 2).explain(*randn((5,))))


def test_autocast_inside_a_script_applies():
    def model(x, w):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return torch.mm(x, w)

    check(model, [randn((3, 4), (4, 5))] * 2)


def test_tensors_as_keys_are_told_apart_by_identity():
    def model(x, y):
        numbers: dict[Tensor, int] = {}
        numbers[x] = 1
        numbers[y] = 2
        return len(numbers), x in numbers

    x, y = randn((1,), (1,))
    check(model, [(x, y), (x, x)])


def test_arguments_that_overlap_through_numpy_are_read_before_they_are_written():
    def model(a, b):
        a.copy_(b * 2)

    memory = np.arange(4000, dtype=np.float32)
    want = memory[:-1] * 2
    stillrun.compile(jit.script(model))(torch.from_numpy(memory[1:]), torch.from_numpy(memory[:-1]))
    assert np.array_equal(memory[1:], want)


def test_an_edit_of_a_list_argument_survives_an_error():
    def model(xs: list[Tensor]):
        xs.append(xs[0] * 2)
        assert len(xs) > 5

    xs = [torch.ones(1)]
    with pytest.raises(AssertionError):
        stillrun.compile(jit.script(model))(xs)
    assert [x.item() for x in xs] == [1, 2]


def test_gelu_reaches_zero_where_eagers_does():
    def model(x):
        return F.gelu(x, approximate="tanh") == 0

    check(model, [(torch.tensor([-9.0, -6.0, -4.0, 1.0]),)])


def stacked(x):
    return torch.stack([x.tanh(), x], 0), torch.stack([x.tanh(), x], 2), torch.stack([x.tanh(), x], -1)


def joined(x):
    return torch.cat([x, F.hardtanh(x)], 1), torch.cat([x, x * 2.0], 1)


def attended(x):
    return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("model", "sizes", "strides"),
    [
        (stacked, (2, 7, 3), (21, 1, 7)),
        (stacked, (2, 5, 3, 4), (60, 1, 20, 5)),
        (joined, (5, 1, 1, 3), (3, 1, 3, 1)),
        (attended, (5, 4, 8), (8, 40, 1)),
        (nn.Conv1d(1, 4, 3), (2, 1, 8), (8, 1, 1)),
    ],
)
def test_results_take_eagers_layout_even_where_an_axis_of_size_one_decides_it(model, sizes, strides):
    check(model, [(torch.randn(sizes).flatten().as_strided(sizes, strides),)])
