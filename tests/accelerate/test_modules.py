"""`accelerate` on plain modules: what runs where, and what follows a change."""

import copy
import gc
import inspect
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import stillrun
from accelerated import Calls, graph_calls, recordings
from narrow import error, mlp, precisions


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.factor = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), 2.0
        self.eval()

    def forward(self, x, *, flip=False, extra=None):
        y = self.layers(x) * self.factor
        return {"y": -y if flip else y, "extra": None if extra is None else extra["shift"] + 1}


def pair(**options):
    model = Scaled()
    return stillrun.accelerate(copy.deepcopy(model), **options), model


def assert_runs_fast(fast, model, *args, **kwargs):
    fast(*args, **kwargs)
    before = graph_calls(fast)
    torch.testing.assert_close(fast(*args, **kwargs), model(*args, **kwargs))
    assert graph_calls(fast) > before


def test_it_captures_once_for_each_kind_of_call():
    fast, model = pair(strict=True)
    assert type(fast) is Scaled and inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert str(stillrun.status(fast)) == "Nothing has been called yet."
    for rows in (3, 1, 70):
        assert_runs_fast(fast, model, torch.randn(rows, 8))
        assert_runs_fast(fast, model, torch.randn(rows, 8), flip=True)
        assert_runs_fast(fast, model, torch.randn(rows, 8), extra={"shift": torch.randn(rows)})
    status = stillrun.status(fast)
    assert len(status.graphs) == 3 and not status.eager and "Scaled(float32[_, _], flip=True) runs on" in str(status)
    assert status.graphs[0].explain().steps[0].ops == ["aten::linear", "aten::relu"]


@pytest.mark.parametrize("precision", [None, "int4"])
def test_its_graphs_share_their_weights(precision):
    fast = stillrun.accelerate(mlp(), precision=precision)
    fast(torch.randn(3, 300)), fast(torch.randn(2, 3, 300))
    first, second = (
        {x.untyped_storage()._cdata for _, x in one.model._engine.tensors() if x.dim() > 1}
        for one in stillrun.status(fast).graphs
    )
    assert first == second and len(first) == 3


def test_it_takes_the_options_of_compile():
    model, x = mlp(), torch.randn(50, 300)
    options = {"precision": "int8", "calibration": [x], "keep_float": "4"}
    fast = stillrun.accelerate(copy.deepcopy(model), **options)
    assert torch.equal(fast(x[None])[0], stillrun.compile(model, x, **options)(x))
    assert [precisions(graph.explain()) for graph in stillrun.status(fast).graphs] == [["int8", "int8", "float32"]] * 2
    for bad, message in [
        ({"precision": "int3"}, "must be one of"),
        (options | {"calibration": [x.t()]}, "calibration"),
        (options | {"keep_float": "x"}, "matches no"),
    ]:
        with pytest.raises(ValueError, match=message):
            stillrun.accelerate(model, **bad)
        assert "forward" not in vars(model)


def hooked():
    model = Scaled()
    model.layers[1].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "mode", "more", "reason"),
    [
        (lambda: Calls(lambda _, x: torch.from_numpy(x.numpy() * 2)), torch.no_grad, (), "a tensor's numpy"),
        (lambda: Calls(lambda _, x, names: x * len(names)), torch.no_grad, ({"a"},), "a set"),
        (lambda: Scaled().train(), torch.no_grad, (), "training mode"),
        (hooked, torch.no_grad, (), "'layers.1' has a hook"),
        (Scaled, torch.enable_grad, (), r"torch\.no_grad\(\)"),
        (Scaled, lambda: torch.autocast("cpu"), (), "autocast"),
    ],
)
def test_what_cannot_be_captured_runs_in_eager_with_one_warning(make, mode, more, reason):
    model, x = make(), torch.randn(2, 8)
    fast, strict = (stillrun.accelerate(copy.deepcopy(model), strict=one) for one in (False, True))
    with mode(), pytest.warns(UserWarning, match=reason) as caught:
        for _ in range(3):
            torch.testing.assert_close(fast(x, *copy.deepcopy(more)), model(x, *copy.deepcopy(more)))
    assert [one.filename for one in caught] == [__file__] and [one.calls for one in stillrun.status(fast).eager] == [3]
    torch.testing.assert_close(fast.state_dict(), model.state_dict())
    with mode(), pytest.raises(RuntimeError, match=reason):
        strict(x, *more)


def test_it_trains_in_eager_and_then_runs_fast_again():
    fast, model = pair()
    x = torch.randn(5, 8)
    assert_runs_fast(fast, model, x)
    with torch.enable_grad(), pytest.warns(UserWarning, match="training mode"):
        for one in (fast, model):
            one.train()(x)["y"].sum().backward()
            torch.optim.Adam(one.parameters(), lr=0.1, fused=True).step()
    assert_runs_fast(fast.eval(), model.eval(), x)


def test_a_bad_call_raises_eagers_error_and_spoils_nothing():
    fast, model = pair()
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
                fast(torch.randn(3, 7))
            assert_runs_fast(fast, model, torch.randn(3, 8))


def test_a_number_that_keeps_changing_stops_being_captured_until_it_comes_to_rest():
    (fast, model), x = pair(), torch.randn(2, 8)
    with pytest.warns(UserWarning, match="keeps changing"), recordings() as made:
        for number in range(300):
            torch.testing.assert_close(fast(x, flip=number), model(x, flip=number))
    assert len(made) < 30
    for _ in range(300):
        fast(x, flip=-1)
    assert_runs_fast(fast, model, x, flip=-1)


def test_refresh_forgets_the_graphs():
    (fast, model), x = pair(strict=True), torch.randn(2, 8)
    fast(x)
    assert not stillrun.status(stillrun.refresh(fast)).graphs
    assert_runs_fast(fast, model, x)


def test_a_pickle_of_the_last_release_opens():
    fast, x = pickle.loads(Path(__file__).with_name("accelerated.pickle").read_bytes()), torch.randn(5, 32)
    answer = fast(x)
    assert {graph.model.stats().precision for graph in stillrun.status(fast).graphs} == {"int8"}
    assert 0 < error(answer, stillrun.restore(fast)(x)) < 0.05


def test_copies_are_accelerated_too_and_restore_undoes_it():
    (fast, model), x = pair(strict=True), torch.randn(2, 8)
    fast(x)
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        other.layers[2].bias.add_(1)
        assert_runs_fast(other, lambda x: model(x) | {"y": model(x)["y"] + 2}, x)
    assert_runs_fast(stillrun.accelerate(fast), model, x)
    torch.testing.assert_close(stillrun.compile(fast, x)(x), model(x))
    assert vars(stillrun.restore(fast)).keys() == vars(model).keys()
    with pytest.raises(ValueError, match="this Scaled has not been accelerated"):
        stillrun.status(fast)


def test_a_module_that_is_dropped_is_freed():
    fast, _ = pair()
    fast(torch.randn(2, 8))
    references = weakref.ref(fast), weakref.ref(fast.layers[0].weight)
    del fast
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_threads_may_call_at_once():
    fast, model = pair(strict=True)
    inputs = [(torch.randn(1 + i % 5, 8), i % 2 == 0) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda one: fast(one[0], flip=one[1])), inputs))
    torch.testing.assert_close(results, [model(x, flip=flip) for x, flip in inputs])
    assert len(stillrun.status(fast).graphs) == 2


def test_without_eager_the_weights_are_freed_and_later_calls_still_capture():
    model, x = mlp(), torch.randn(3, 300)
    fast = stillrun.accelerate(copy.deepcopy(model), precision="int8", keep_eager=False)
    old = weakref.ref(fast[0].weight)
    with torch.enable_grad():
        first, second = fast(x), fast(x[None])
    assert old() is None and not first.requires_grad and torch.equal(first, second[0]) and error(first, model(x)) < 0.05
    assert [(p.shape, p.dtype, p.device) for p in fast.parameters()] == [
        (p.shape, p.dtype, p.device) for p in model.parameters()
    ]
    needs = [
        fast.state_dict,
        lambda: fast[0](x),
        lambda: stillrun.restore(fast),
        lambda: pickle.dumps(fast),
        lambda: copy.deepcopy(fast),
        fast.double,
        lambda: fast.train()(x),
    ]
    for action in needs:
        with pytest.raises(RuntimeError, match="keep_eager=False"):
            action()
    assert torch.equal(fast.eval().to("cpu")(x), first)


def test_it_refuses_what_is_no_module():
    with pytest.raises(TypeError, match="but got int"):
        stillrun.accelerate(3)
    with pytest.raises(TypeError, match="use compile"):
        stillrun.accelerate(stillrun.compile(mlp()))


def test_weights_that_another_accelerated_model_has_freed_are_refused():
    first, x = Scaled(), torch.randn(3, 8)
    second = stillrun.accelerate(nn.Sequential(first.layers).eval())
    stillrun.accelerate(first, keep_eager=False)(x)
    for use in (lambda: second(x), lambda: stillrun.accelerate(nn.Sequential(first))):
        with pytest.raises(RuntimeError, match="shares a part with another accelerated model"):
            use()


def test_a_model_made_in_inference_mode_runs_fast():
    with torch.inference_mode():
        assert_runs_fast(*pair(strict=True), torch.randn(3, 8))


class Shows(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.others, self.training = nn.Parameter(torch.ones(4)), [torch.ones(4)], False

    def forward(self, x):
        return x * self.weight * self.others[0], self.weight, self.weight[1:]


def test_a_weight_among_the_results_is_the_modules_own():
    model, x = stillrun.accelerate(Shows(), strict=True), torch.randn(4)
    _, whole, part = model(x)
    part.zero_()
    assert whole is model.weight and torch.equal(model(x)[0], x * torch.tensor([1, 0, 0, 0]))


def test_it_follows_a_tensor_in_a_list_and_a_parameter_that_moves_within_its_storage():
    model, x, rows = stillrun.accelerate(Shows(), strict=True), torch.randn(4), torch.randn(2, 4)
    for row in rows:
        nn.utils.vector_to_parameters(row, model.parameters())
        torch.testing.assert_close(model(x)[0], x * row)
    model.others[0].mul_(3)
    torch.testing.assert_close(model(x)[0], x * rows[1] * 3)


def test_hooks_on_all_modules_and_forward_gradients_see_eager():
    (fast, model), x, seen = pair(), torch.randn(3, 8), []
    hook = nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module)))
    with hook, pytest.warns(UserWarning, match="has a hook"):
        fast(x)
    assert nn.ReLU in seen
    with forward_ad.dual_level():
        tangents = [forward_ad.unpack_dual(one(forward_ad.make_dual(x, x))["y"]).tangent for one in (fast, model)]
    torch.testing.assert_close(*tangents)
    assert_runs_fast(fast, model, x)
