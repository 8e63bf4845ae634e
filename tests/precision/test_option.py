"""`precision=`, with and without calibration."""

import pytest
import torch
from torch import nn

import stillrun
from narrow import LIMITS, MODELS, Residual, Tied, error, mlp, precisions, weighted


def reduced(name, precision, calibrated, **options):
    make, batch = MODELS[name]
    model = make()
    calibration = [batch(8) for _ in range(8)] if calibrated else None
    return model, batch, stillrun.compile(model, precision=precision, calibration=calibration, **options)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("name", MODELS)
def test_the_weights_are_narrow_and_the_answer_is_close(name, precision, calibrated):
    model, batch, fast = reduced(name, precision, calibrated, debug=True)
    for samples, threads in [(1, 1), (5, 1), (37, 3)]:
        torch.set_num_threads(threads)
        x = batch(samples)
        got, expected = fast(x), model(x)
        assert 0 < error(got, expected) < LIMITS[precision]
        assert (got.dtype, got.stride()) == (expected.dtype, expected.stride())
    report = fast.explain(x)
    assert precision in precisions(report) and set(precisions(report)) <= {precision, "int8"}
    assert not report.fallback_ops and precision in str(report)


@pytest.mark.parametrize(("precision", "share"), [("bfloat16", 0.52), ("int8", 0.3), ("int4", 0.22)])
def test_the_weights_shrink(precision, share):
    model, x = nn.Sequential(nn.Embedding(512, 384), *(nn.Linear(384, 384) for _ in range(9))).eval(), torch.arange(5)
    fast = stillrun.compile(model, precision=precision)
    fast(x)
    assert fast.stats().weight_bytes < share * sum(weight.nbytes for weight in model.parameters())


def test_int4_spares_the_table_and_the_smallest_layers():
    model = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 512), nn.Linear(512, 64), nn.Linear(64, 16)).eval()
    assert precisions(stillrun.compile(model, precision="int4").explain(torch.arange(3))) == [
        "int8",
        "int4",
        "int4",
        "int8",
    ]


def test_layers_that_read_one_tensor_code_it_once():
    for calibrated in (False, True):
        _, batch, fast = reduced("tied", "int8", calibrated)
        kernels = [step.kernel for step in fast.explain(batch(2)).steps]
        assert kernels.count("quantized_gemm") == 7 and kernels.count("quantize") <= 4


def test_calibrated_convolutions_hand_each_other_bytes():
    _, batch, fast = reduced("residual", "int8", calibrated=True)
    steps = fast.explain(batch(2)).steps
    assert [step.kernel for step in steps[:5]] == ["quantize"] + ["quantized_convolution"] * 4
    assert all("uint8" in step.output for step in steps[:4]) and steps[3].inputs[-1].startswith("uint8")


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["mlp", "residual"])
def test_what_is_not_finite_shows_in_its_own_sample_alone(name, value, calibrated):
    _, batch, fast = reduced(name, "int8", calibrated)
    x = batch(4)
    clean = fast(x)
    x[2, 1, 3] = value
    got = fast(x)
    assert not (got[2, 1] if name == "mlp" else got[2]).isfinite().any()
    assert torch.equal(got[[0, 1, 3]], clean[[0, 1, 3]])


def test_nan_that_arises_between_two_layers_shows():
    model = nn.Sequential(nn.Linear(64, 64), Root(), nn.Linear(64, 16)).eval()
    model[0].weight.abs_(), model[0].bias.abs_()
    fast = stillrun.compile(model, precision="int8", calibration=[torch.rand(50, 64)])
    x = torch.rand(3, 64) * torch.tensor([[1], [-1], [1]])
    assert "uint8" in fast.explain(x).steps[1].output
    assert fast(x).isnan().all(1).tolist() == [False, True, False]


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("name", ["mlp", "residual"])
def test_a_sample_does_not_depend_on_its_neighbours(name, calibrated):
    _, batch, fast = reduced(name, "int8", calibrated)
    x = batch(3)
    assert torch.equal(fast(torch.cat([x[:1] * 1000, x[1:]]))[1], fast(x[1:2])[0])


@pytest.mark.parametrize("precision", LIMITS)
def test_rows_and_columns_of_zeros_give_the_bias(precision):
    model, x = nn.Linear(96, 40).eval(), torch.randn(5, 96)
    model.weight[7], x[3] = 0, 0
    got = stillrun.compile(model, precision=precision)(x)
    assert torch.equal(got[3], model.bias) and (got[:, 7] == model.bias[7]).all()


def test_a_sum_too_long_for_32_bits_is_cut():
    model, x = nn.Linear(140_000, 3, bias=False).eval(), torch.ones(2, 140_000)
    model.weight.fill_(1)
    for calibration in (None, [x]):
        fast = stillrun.compile(model, precision="int8", calibration=calibration)
        assert weighted(fast.explain(x)) == [("quantized_gemm", "int8")] and error(fast(x), model(x)) < 1e-4


def test_calibration_smooths_outliers():
    model, sizes = nn.Linear(128, 64, bias=False).eval(), torch.ones(128)
    sizes[::32] = 300
    model.weight /= sizes
    samples, x = [torch.randn(200, 128) * sizes], torch.randn(50, 128) * sizes
    plain, calibrated = (stillrun.compile(model, precision="int8", calibration=each) for each in (None, samples))
    assert precisions(calibrated.explain(x)) == ["int8"]
    assert error(calibrated(x), model(x)) < 0.05 < 0.3 < error(plain(x), model(x))


def test_calibration_keeps_the_mean_of_each_output():
    model, x = nn.Linear(256, 64).eval(), torch.randn(2000, 256) + 1
    plain, calibrated = (stillrun.compile(model, precision="int4", calibration=each) for each in (None, [x]))
    assert error(calibrated(x).mean(0), model(x).mean(0)) < error(plain(x).mean(0), model(x).mean(0)) / 10


class Difference(nn.Module):
    """Its small layer finds a faint signal beside a loud one that moves from column to column."""

    def __init__(self):
        super().__init__()
        self.fragile, self.large = nn.Linear(32, 32, bias=False), nn.Linear(32, 512, bias=False)
        self.fragile.weight.data = torch.eye(32) + 1e-3
        self.eval()

    def forward(self, x, y):
        return self.fragile(x).tanh().sum(1, keepdim=True) * self.large(y)


def test_calibration_leaves_the_layer_that_costs_most_in_float32():
    def inputs():
        return torch.randn(300, 32) / 10 + 40 * torch.eye(32)[torch.randint(32, (300,))], torch.randn(300, 32)

    model, x = Difference(), inputs()
    fast = stillrun.compile(model, precision="int8", calibration=[inputs()])
    assert precisions(fast.explain(*x)) == ["float32", "int8"] and error(fast(*x), model(*x)) < 0.03


@pytest.mark.parametrize("examples", [None, torch.randn(2, 3, 9, 9)], ids=["script", "export"])
def test_keep_float_takes_patterns_of_module_names(examples):
    def kept(patterns):
        fast = stillrun.compile(Residual(), examples, precision="int8", keep_float=patterns)
        return [precision == "float32" for precision in precisions(fast.explain(torch.randn(2, 3, 9, 9)))]

    assert kept("block") == [False, True, True, False]
    assert kept(["st*", "*.2"]) == [True, False, True, False]
    with pytest.raises(ValueError, match=r"'blocks' matches no module. Those with weights are \[.*stem.0"):
        kept("blocks")


def test_compile_reports_its_error_and_warns_if_that_is_large():
    model, x = mlp(), torch.randn(4, 300)
    fast = stillrun.compile(model, x, precision="int8")
    assert fast.stats().precision == "int8" and fast.stats().error == pytest.approx(error(fast(x), model(x)), rel=1e-3)
    assert stillrun.check(fast, model, [x]).error == pytest.approx(fast.stats().error, rel=1e-3)
    assert stillrun.bench(model, x, fast=fast, peers=[], seconds=0.01)["stillrun"].error == pytest.approx(
        fast.stats().error, rel=1e-3
    )

    x[:, ::64], model[0].weight[:, ::64] = 1e4, 0
    with pytest.warns(UserWarning, match=r"precision='int8' .* have an error of .* Try calibration=") as caught:
        fast = stillrun.compile(model, x, precision="int8")
    assert caught[0].filename == __file__
    with pytest.raises(AssertionError, match=r"where 0\.15 is allowed"):
        stillrun.check(fast, model, [x])


def test_check_sees_wrong_integers():
    fast, x = stillrun.compile(Best(), precision="int8"), torch.randn(100, 300)
    with pytest.raises(AssertionError):
        stillrun.check(fast, Best(), [x])


class Best(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x).argmax(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, "precision must be one of 'float32', 'bfloat16', 'int8', 'int4', not 'fp8'"),
        ({"precision": "int8", "calibration": []}, "calibration needs at least one set of inputs"),
        ({"precision": "int8", "calibration": [torch.ones(2, 300), torch.ones(2, 7)]}, "input 1 does not fit"),
        ({"precision": "int8", "calibration": [torch.full((2, 300), torch.nan)]}, "gives NaN or infinity"),
        ({"calibration": [torch.ones(2, 300)]}, "need a precision"),
        ({"precision": "int8", "linear": "blas"}, "cannot go with a precision"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        stillrun.compile(mlp(), **options)


def test_the_option_is_spelled_as_users_would():
    model, x = mlp(), torch.randn(9, 300)
    assert stillrun.compile(model, precision=torch.bfloat16).stats().precision == "bfloat16"
    assert torch.equal(stillrun.compile(model, precision=None)(x), stillrun.compile(model)(x))
    listed, *others = (stillrun.compile(model, precision="int8", calibration=one) for one in ([x], x, iter([(x,)])))
    assert all(torch.equal(other(x), listed(x)) for other in others)


def test_the_original_and_its_other_models_are_untouched():
    model, x = Tied(), torch.randint(203, (2, 5))
    expected, exact = model(x), stillrun.compile(model)
    stillrun.compile(model, precision="int4", calibration=[x])
    assert torch.equal(model(x), expected) and error(exact(x), expected) < 1e-5
    assert error(stillrun.compile(model)(x), expected) < 1e-5


def test_the_backend_takes_it():
    model, x = mlp(), torch.randn(4, 300)
    torch._dynamo.reset()
    got = torch.compile(model, backend="stillrun", options={"precision": "int8"})(x)
    assert torch.equal(got, stillrun.compile(model, precision="int8")(x))


def test_keep_float_knows_each_name_of_a_shared_layer():
    layer, x = nn.Linear(64, 64), torch.randn(3, 64)
    for name in "02":
        fast = stillrun.compile(nn.Sequential(layer, nn.Linear(64, 64), layer), x, precision="int8", keep_float=name)
        assert precisions(fast.explain(x)) == ["float32", "int8", "float32"]


class Hides(nn.Linear):
    def __init__(self, finish):
        super().__init__(64, 64)
        self.finish = finish

    def forward(self, x):
        return x * 1000, self.finish(super().forward(x))


@pytest.mark.parametrize("finish", [lambda y: (y * 100).sin(), torch.argsort], ids=["floats", "integers"])
def test_a_large_result_does_not_hide_the_error_of_another(finish):
    with pytest.warns(UserWarning, match="have an error of"):
        assert stillrun.compile(Hides(finish), torch.randn(9, 64), precision="int4").stats().error > 0.5


def test_it_warns_if_nothing_could_be_rounded():
    with pytest.warns(UserWarning, match="no weight"):
        stillrun.compile(nn.Linear(64, 64).double(), precision="int8")


def test_calibration_ignores_the_default_dtype():
    model, x = mlp(), torch.randn(9, 300)
    expected = stillrun.compile(model, precision="int8", calibration=[x])(x)
    torch.set_default_dtype(torch.float64)
    try:
        fast = stillrun.compile(model, precision="int8", calibration=[x])
    finally:
        torch.set_default_dtype(torch.float32)
    assert error(fast(x), expected) < 0.03
