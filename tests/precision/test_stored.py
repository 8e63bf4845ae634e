"""Precision is a property of the weights, wherever they go."""

import copy
import io
import json
import pickle

import pytest
import torch
from torch import nn

import stillrun
from narrow import MODELS, STORED, STORED_LIMITS, Residual, error, mlp, precisions
from stillrun._cli.main import main
from stillrun._compat import torchscript as jit


def through_a_parent(fast):
    jit.save(jit.script(nn.Sequential(fast)), file := io.BytesIO())
    return jit.load(io.BytesIO(file.getvalue())), file.tell()


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("exported", [False, True])
def test_each_way_to_store_it_keeps_the_answer_and_the_size(precision, exported, tmp_path):
    model, x = mlp(), torch.randn(50, 300)
    fast = stillrun.compile(model, x if exported else None, precision=precision, calibration=[x], keep_float="4")
    fast.save(path := tmp_path / "model.pt")
    parent, parent_bytes = through_a_parent(fast)
    loads = [stillrun.load(path, **options) for options in ({}, {"precision": "float32"}, {"precision": precision})]
    for other in [*loads, parent, pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)]:
        assert torch.equal(other(x), fast(x))
    assert all(one.stats().precision == precision and precisions(one.explain(x))[-1] == "float32" for one in loads)
    assert max(path.stat().st_size, len(pickle.dumps(fast)), parent_bytes) < fast.stats().weight_bytes + 20_000


def test_load_rounds_a_float32_file_once(tmp_path):
    model, x = Residual(), torch.randn(2, 3, 9, 9)
    stillrun.compile(model, x).save(path := tmp_path / "model")
    for options in ({}, {"calibration": [x], "keep_float": "head"}):
        fast = stillrun.load(path, precision="int8", **options)
        assert torch.equal(fast(x), stillrun.compile(model, x, precision="int8", **options)(x))
    fast.save(path)
    with pytest.raises(ValueError, match=r"rounded to int8 already\. For int4, start from the original model"):
        stillrun.load(path, precision="int4")
    with pytest.raises(ValueError, match="rounded already"):
        stillrun.load(path, precision="int8", calibration=[x])


def test_a_frozen_script_is_rounded_again_as_it_loads():
    x = torch.randn(5, 300)
    fast = stillrun.compile(jit.freeze(jit.script(mlp())), precision="int8")
    loaded = pickle.loads(pickle.dumps(fast))
    assert precisions(loaded.explain(x)) == ["int8"] * 3 and torch.equal(loaded(x), fast(x))


@pytest.mark.parametrize("name", STORED_LIMITS)
def test_files_of_format_2_still_open(name):
    x, expected = torch.load(STORED / "answers.pt")
    fast = stillrun.load(STORED / f"v2_{name}.stillrun", verify=True)
    x = x.half() if name == "float16" else x
    assert name in precisions(fast.explain(x))
    assert error(fast(x), expected) < STORED_LIMITS[name]


def test_the_commands_take_it_and_print_the_error(tmp_path, capfd):
    stillrun.compile(mlp()).save(path := tmp_path / "model.pt")
    torch.save(MODELS["mlp"][1](9), samples := tmp_path / "samples.pt")

    def run(command, *arguments, file=path):
        assert main([command, str(file), "--input=4x300", *arguments]) == 0
        return capfd.readouterr().out

    int8 = ["--precision=int8", f"--calibration={samples}", "--keep-float=0"]
    assert 1e-3 < json.loads(run("check", *int8, "--json"))["error"] < 0.05
    assert "error" in run("bench", *int8, "--seconds=0.01", "--peers").splitlines()[0]
    assert run("explain", *int8).count("quantized_gemm (int8)") == 2
    stillrun.load(path, precision="int4").save(rounded := tmp_path / "model.stillrun")
    assert run("check", file=rounded).startswith("OK")


@pytest.mark.parametrize("plain_results", [False, True])
def test_load_reports_the_error_of_an_export_on_its_examples(plain_results, tmp_path):
    model, x = mlp(), torch.randn(4, 300)
    torch.export.save(torch.export.export(model, (x,)), path := tmp_path / "model.pt2")
    fast = stillrun.load(path, precision="int8", plain_results=plain_results)
    assert fast.stats().error == pytest.approx(error(fast(x), model(x)), rel=1e-3)
