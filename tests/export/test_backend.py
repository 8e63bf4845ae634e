"""`torch.compile(model, backend="stillrun")`."""

import copy
import gc
import warnings

import pytest
import torch
from torch import nn

from benchmarks.workloads import build, mlp
from eager import assert_agree, assert_same, randn
from stillrun import _backend
from stillrun._weights.draft import Draft

each_mode = pytest.mark.parametrize("freeze", [False, True], ids=["live", "frozen"])


@pytest.fixture(autouse=True)
def engines(monkeypatch):
    """Those that the backend makes."""
    made, build = [], Draft.build
    monkeypatch.setattr(Draft, "build", lambda *args: made.append((model := build(*args))._engine) or model)
    monkeypatch.setattr(_backend, "warned", set())
    torch.compiler.reset()
    return made


def calls_of(engines):
    return sum(engine.stats()["calls"] for engine in engines)


def compiled(model, freeze=False, **settings):
    return torch.compile(model, backend="stillrun", options={"freeze": freeze}, **settings)


@each_mode
@pytest.mark.parametrize("name", ["deep_wide_b20", "dlrm_b32", "encoder_tiny_s16", "keyword_spotter_t49"])
def test_a_workload_matches_eager(name, freeze, engines):
    model, args = build(name)
    assert_agree(compiled(model, freeze), model, [args, args])
    assert calls_of(engines) >= 2


@each_mode
@pytest.mark.parametrize("dynamic", [None, True])
def test_graph_breaks_and_changing_shapes_and_numbers(freeze, dynamic, engines):
    layers = mlp(4, 8, 4)

    def model(x, gain, count):
        y = layers(x).view(x.size(0) * 2, 2)
        torch._dynamo.graph_break()
        return y.add_(gain), x.mul_(count)[: count + 1]

    calls = [(*randn((rows, 4)), rows / 3, rows % 3) for rows in (2, 3, 7, 1, 9, 4)]
    assert_agree(compiled(model, freeze, dynamic=dynamic), model, calls)
    assert calls_of(engines) == 2 * len(calls)


def test_each_float_setting_is_obeyed_when_all_is_dynamic(engines):
    for eps in (1e-5, 0.5, 2.0):
        model = nn.Sequential(nn.LayerNorm(4, eps), nn.LeakyReLU(eps), nn.Dropout(eps / 4)).eval()
        assert_agree(compiled(model, dynamic=True), model, [randn((3, 4))])
    assert calls_of(engines) == 3


def test_by_default_any_update_of_a_weight_shows():
    model = mlp(4, 3)
    fast = compiled(model)
    for _ in range(2):
        assert_agree(fast, model, [randn((2, 4))])
        model[0].weight.detach().numpy()[:] += 1


@pytest.mark.parametrize("precision", [None, "int8"])
def test_frozen_weights_follow_any_write_and_are_packed_once(precision, engines):
    model = nn.Sequential(nn.Linear(64, 32)).eval()
    fast = torch.compile(model, backend="stillrun", dynamic=False, options={"freeze": True, "precision": precision})
    model[0].weight.grad = torch.ones(32, 64)
    for write in (lambda: model[0].weight.data.mul_(2), torch.optim.Adam([model[0].weight], lr=1, fused=True).step):
        write()
        for x in (torch.randn(2, 64), torch.randn(3, 64)):
            with torch.no_grad():
                assert (fast(x) - model(x)).norm() < 0.03 * model(x).norm()
    weights = [x.untyped_storage() for engine in engines for _, x in engine.tensors() if x.dim() == 2]
    assert len(weights) == 4 and len(set(map(id, weights))) == 2


def test_frozen_weights_are_constants_of_each_instance(engines):
    models = [nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)).eval() for _ in range(2)]
    originals = copy.deepcopy(models)
    fast = [compiled(model, freeze=True) for model in models]
    for _ in range(2):
        for index in range(2):
            assert_agree(fast[index], originals[index], [randn((2, 4, 9))])
    assert [engine.stats()["calls"] for engine in engines if engine.stats()["weight_bytes"]] == [2, 2]
    del models, fast
    gc.collect()
    assert all(not frozen.instances for frozen in gc.get_objects() if type(frozen) is _backend.Frozen)


@each_mode
def test_buffers_written_in_one_graph_are_seen_in_another(freeze):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))
            self.register_buffer("last", torch.zeros(3))

        def forward(self, x):
            y = x * self.total + self.last
            torch._dynamo.graph_break()
            self.total += x
            self.last = y
            return y + self.total

    assert_agree(compiled(Model(), freeze), Model(), [randn((3,)) for _ in range(4)])


def test_a_graph_that_needs_gradients_runs_in_eager_with_one_warning(engines):
    model = mlp(4, 3)
    fast = compiled(model, dynamic=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (2, 5):
            fast(torch.ones(rows, 4)).sum().backward()
    assert len([warning for warning in caught if "needs gradients" in str(warning.message)]) == 1
    assert (model[0].bias.grad.tolist(), engines) == ([7, 7, 7], [])


def test_a_no_grad_block_inside_the_model_needs_no_gradients(engines):
    layers = mlp(4, 3)

    def model(x):
        with torch.no_grad():
            y = layers(x)
            torch._dynamo.graph_break()
            return layers(x) + y

    (x,) = randn((2, 4))
    assert_same(compiled(model)(x), model(x))
    assert torch.is_grad_enabled() and calls_of(engines) == 2


def test_frozen_graphs_agree_after_the_weights_are_loaded_again():
    model = mlp(4, 3)
    fast = compiled(model, freeze=True)
    assert_agree(fast, model, [randn((3, 4))])
    model.load_state_dict(mlp(4, 3).state_dict())
    assert_agree(fast, model, [randn((3, 4)), randn((1, 4))])


def test_frozen_batch_norm_follows_its_statistics_through_training():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    eager = copy.deepcopy(model)
    fast = compiled(model, freeze=True)
    for training in (False, True, True, False):
        assert_agree(fast.train(training), eager.train(training), [randn((5, 4))])
    assert_same(model[1].running_mean, eager[1].running_mean)


def test_a_parameter_that_is_passed_in_is_not_frozen():
    fast, weight = compiled(lambda x, y: x + y, freeze=True), nn.Parameter(torch.zeros(1), requires_grad=False)
    fast(torch.ones(1), weight)
    weight.data += 1
    assert fast(torch.ones(1), weight).item() == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, gain: x * round(gain, 2),
        lambda x, gain: torch.vmap(torch.sum)(x) * gain,
        lambda x, gain: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False) * gain,
    ],
    ids=["round", "vmap", "checkpoint"],
)
def test_what_has_no_translation_runs_in_eager(function):
    fast = torch.compile(function, backend="stillrun", mode="reduce-overhead")
    with pytest.warns(UserWarning, match="run in eager"):
        assert_agree(fast, function, [(*randn((2, 3)), gain) for gain in (0.123, 0.456, 0.789)])


def test_a_bad_option_is_named():
    with pytest.raises(Exception, match="no option 'frozen'"):
        torch.compile(lambda x: x + 1, backend="stillrun", options={"frozen": True})(torch.ones(1))


def test_under_autocast_it_gives_eagers_dtype():
    model = mlp(4, 3)
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="autocast"):
        assert_agree(compiled(model), model, [randn((2, 4))])


@each_mode
def test_it_runs_in_inference_mode(freeze, engines):
    model = mlp(4, 3)
    with torch.inference_mode():
        assert_agree(compiled(model, freeze), model, [randn((2, 4))])
    assert calls_of(engines) == 1
