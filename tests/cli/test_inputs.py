"""The forms of `--input`."""

import numpy
import pytest
import safetensors.torch
import torch

from stillrun._cli.inputs import parse_inputs


def one(text, seed=0):
    (value,), _ = parse_inputs([str(text)], seed)
    return value


@pytest.mark.parametrize("dtype", ["float32:", "torch.float32:", "float:", ""])
@pytest.mark.parametrize("shape", ["1x64", "1,64", "[1, 64]", "(1, 64)", "1X64", "1\N{MULTIPLICATION SIGN}64"])
def test_spellings_give_one_seeded_tensor(dtype, shape):
    x = one(dtype + shape)
    assert (x.dtype, x.shape) == (torch.float32, (1, 64))
    assert torch.equal(x, one("float32:1x64")) and not torch.equal(x, one("float32:1x64", seed=1))


@pytest.mark.parametrize(("text", "shape"), [("half:5", (5,)), ("double:(5,)", (5,)), ("int:[]", ()), ("0x3", (0, 3))])
def test_few_dimensions_and_none(text, shape):
    assert one(text).shape == shape


@pytest.mark.parametrize(
    ("text", "values"), [("int64:500", [0, 1]), ("int8:500:-1..2", [-1, 0, 1, 2]), ("bool:500", [False, True])]
)
def test_a_range_includes_both_ends(text, values):
    assert one(text).unique().tolist() == values


def test_a_range_bounds_real_numbers():
    x = one("float:500:2..2.5")
    assert 2 <= x.min() < 2.1 and 2.4 < x.max() <= 2.5


def test_plain_values_and_keywords():
    args, kwargs = parse_inputs(["3", "-0.5", "True", "none", "k=2", "mask=bool:2x3"], 0)
    assert repr(args) == "(3, -0.5, True, None)"
    assert (kwargs["k"], kwargs["mask"].shape) == (2, (2, 3))


def test_files_give_arguments_or_keywords(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = torch.arange(3.0)
    numpy.save("n=3 r\u00e9el.npy", x.numpy())
    for name, value in {"one.pt": x, "pair.pt": (x, 2), "list.pt": [x, x], "dict.pt": {"a": x}}.items():
        torch.save(value, name)
    call = parse_inputs(["n=3 r\u00e9el.npy", "one.pt", "pair.pt", "list.pt", "dict.pt", "b=pair.pt"], 0)
    torch.testing.assert_close(tuple(call), ((x, x, x, 2, x, x), {"a": x, "b": (x, 2)}))


def test_archives_of_named_arrays_give_keywords(tmp_path):
    named = {"ids": torch.arange(3), "mask": torch.ones(2, 3, dtype=torch.bool)}
    numpy.savez(tmp_path / "plain.npz", **named)
    numpy.savez_compressed(tmp_path / "compressed.npz", **named)
    safetensors.torch.save_file(named, tmp_path / "no suffix")
    for path in list(tmp_path.iterdir()):
        torch.testing.assert_close(tuple(parse_inputs([str(path)], 0)), ((), named))
        path.write_bytes(path.read_bytes()[:-10])
        with pytest.raises(ValueError, match=r"damaged|truncated"):
            one(path)


def test_arrays_that_were_saved_by_position_stay_so(tmp_path):
    numpy.savez(tmp_path / "batch.npz", *(numpy.array(i) for i in range(12)))
    assert [int(x) for x in parse_inputs([str(tmp_path / "batch.npz")], 0).args] == list(range(12))


def test_a_file_of_other_objects_is_not_unpickled(tmp_path):
    torch.save(torch.nn.ReLU(), tmp_path / "module.pt")
    with pytest.raises(ValueError, match=r"holds a torch\..*ReLU"):
        one(tmp_path / "module.pt")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"pickle_protocol": 4}, "protocol 4"), ({"_use_new_zipfile_serialization": False}, "legacy")],
)
def test_a_file_of_torch_save_is_read_or_refused_for_its_cause(options, cause, tmp_path):
    torch.save(torch.ones(2), path := tmp_path / "x.pt", **options)
    try:
        expected = torch.load(path, weights_only=True)
    except Exception:
        with pytest.raises(ValueError, match=cause):
            one(path)
    else:
        assert torch.equal(one(path), expected)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["flaot32:1x64"], "no dtype"),
        (["float32:1x-4"], "no shape"),
        (["float32:99999x99999x99999"], "too large"),
        (["int64:4:9..0"], "no range"),
        (["uint8:4:0..256"], "from 0 to 255"),
        (["absent.npy"], "no such file"),
        (["k=1", "k=2"], "given already"),
    ],
)
def test_a_bad_input_is_quoted_with_its_fault(texts, cause):
    with pytest.raises(ValueError, match=f"'{texts[-1]}': .*{cause}"):
        parse_inputs(texts, 0)
