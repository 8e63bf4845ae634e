"""Format 2: what `save(packed=True)` writes, and how `load` takes it."""

import copy
import io
import os
import pickle
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

import stillrun
from eager import Lambda, assert_agree, assert_same, kernels, randn
from processes import run_script
from stillrun import _C
from stillrun._compat import torchscript as jit


class Mixed(nn.Module):
    """It has packed weights, a tied table, a view, integers, an empty tensor and state."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 21)
        self.convolution = nn.Conv1d(21, 21, 3, padding=1)
        self.head = nn.Linear(21, 50)
        self.head.weight = self.table.weight
        self.register_buffer("order", torch.randint(50, (100,))[3::2])
        self.register_buffer("nothing", torch.zeros(0, 49))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens: Tensor):
        self.calls.add_(1)
        y = self.head(self.convolution(self.table(tokens).transpose(1, 2)).transpose(1, 2))
        return y.index_select(2, self.order) * self.calls + self.nothing.sum()


def tokens(*shape):
    return (torch.randint(50, shape),)


COMPILERS = {"export": lambda model: stillrun.compile(model, tokens(2, 7)), "script": stillrun.compile}


@pytest.fixture(scope="module", params=COMPILERS)
def pair(request):
    model = Mixed().eval()
    return model, COMPILERS[request.param](model)


@pytest.fixture
def path(pair, tmp_path):
    pair[1].save(tmp_path / "model.stillrun", packed=True)
    return tmp_path / "model.stillrun"


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def rewritten(path, edit=lambda name, content: content, **options):
    """The file as another zip tool would write it, with right checksums."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("new"), "w", **options) as new:
        for name in old.namelist():
            if (content := edit(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, content)
    return path.with_name("new")


READERS = {
    "mapped": stillrun.load,
    "verified": lambda path: stillrun.load(path, verify=True),
    "copied": lambda path: stillrun.load(path, mmap=False),
    "file object": lambda path: stillrun.load(io.BytesIO(path.read_bytes())),
    "blas": lambda path: stillrun.load(path, linear="blas"),
    "moved": lambda path: stillrun.load(rewritten(path)),
    "compressed": lambda path: stillrun.load(rewritten(path, compression=zipfile.ZIP_DEFLATED)),
    "pickled": lambda path: pickle.loads(pickle.dumps(stillrun.load(path))),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_model_that_was_never_called_opens(pair, path, reader):
    loaded = READERS[reader](path)
    assert is_mapped(path) == (reader in ("mapped", "verified", "blas"))
    assert_agree(loaded, copy.deepcopy(pair[0]), [tokens(2, 7), tokens(1, 3), tokens(2, 7)])


def test_a_loaded_model_saves_over_its_own_file_with_its_state_and_options(pair, path):
    eager, first = copy.deepcopy(pair[0]), stillrun.load(path, max_plans=0)
    assert_agree(first, eager, [tokens(2, 7)])
    first.save(path, packed=True)
    second = stillrun.load(path)
    assert_agree(first, copy.deepcopy(eager), [tokens(2, 7)])
    assert_agree(second, eager, [tokens(2, 7)])
    assert second.stats().plans == 0


def test_a_tied_weight_is_stored_once_and_needs_no_packing(path):
    with zipfile.ZipFile(path) as archive:
        sizes = sorted(entry.file_size for entry in archive.infolist() if "/weights/" in entry.filename)
    assert sizes[-3:] == [800, 64 * 21 * 4, 32 * 21 * 3 * 4]  # Panels are padded to 16 columns.
    loaded = stillrun.load(path)
    assert "packed_gemm" in kernels(loaded.explain(*tokens(2, 7)))
    assert 0 <= loaded.stats().weight_bytes - sum(sizes) <= 16  # Loading folds a few numbers.


def test_a_file_object_gets_the_same_model(pair):
    pair[1].save(file := io.BytesIO(), packed=True)
    file.seek(0)
    assert_agree(stillrun.load(file), copy.deepcopy(pair[0]), [tokens(3, 2)])


def test_guards_and_lines_of_source_are_kept(tmp_path):
    shapes = [{0: torch.export.Dim("rows", max=4)}]
    program = torch.export.export(nn.Sequential(nn.Linear(3, 2)), randn((2, 3)), dynamic_shapes=shapes)
    fast = stillrun.compile(program)
    fast.save(tmp_path / "model", packed=True)
    loaded = stillrun.load(tmp_path / "model")
    assert loaded.explain(*randn((2, 3))).steps[0].source == fast.explain(*randn((2, 3))).steps[0].source != ""
    with pytest.raises(ValueError, match=r"size 5 in dimension 0, .* at most 4"):
        loaded(*randn((5, 3)))


def test_awkward_constants_read_back(tmp_path):
    text = 'a "b" \\ \n é %1 }'
    model = Lambda(lambda x: {text: (x * -0.0, x.clamp(max=float("inf")) + 5e-324, x + float("nan"), x * 2j)})
    stillrun.compile(torch.export.export(model, randn((3,)))).save(tmp_path / "model")
    assert_agree(stillrun.load(tmp_path / "model"), model, [randn((3,))])


class Pickled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.randn(5, 4)

    @torch.jit.export
    def __getstate__(self):
        return self.weight * 2, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[Tensor, bool]):
        self.weight, self.training = state[0] / 2, state[1]

    def forward(self, x):
        return x @ self.weight


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("links", torch.eye(3).to_sparse())
        self.layer = nn.Linear(5, 4)

    def forward(self, x):
        return torch.mm(self.links, self.layer(x))


@pytest.mark.parametrize("make", [Pickled, Sparse, lambda: jit.freeze(jit.script(nn.Linear(5, 4).eval()))])
def test_scripts_with_unusual_weights_open(make, tmp_path):
    model = make().eval()
    stillrun.compile(model).save(tmp_path / "model", packed=True)
    assert_agree(stillrun.load(tmp_path / "model"), model, [randn((3, 5))])


def flip_a_byte(path, record):
    with zipfile.ZipFile(path) as archive:
        (content,) = (archive.read(name) for name in archive.namelist() if name.endswith(record))
    data = bytearray(path.read_bytes())
    data[data.index(content) + len(content) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("record", ["manifest", "programs/0"])
def test_the_programs_checksum_is_always_checked(path, record):
    flip_a_byte(path, record)
    with pytest.raises(RuntimeError, match=f"damaged.*checksum of its record {record}"):
        stillrun.load(path)


def test_the_weights_checksums_are_checked_unless_that_is_declined(path, capsys):
    from stillrun._cli.main import main

    arguments = ["check", str(path), "--input", "int64:2x7:0..49"]
    assert main(arguments) == 0
    with zipfile.ZipFile(path) as archive:
        largest = max(archive.infolist(), key=lambda entry: entry.file_size * ("/weights/" in entry.filename))
    flip_a_byte(path, largest.filename)
    assert stillrun.load(path, verify=False)(*tokens(2, 7)).shape == (2, 7, 49)
    with pytest.raises(RuntimeError, match="checksum of its record weights/"):
        stillrun.load(path)
    assert main(arguments) != 0
    assert "checksum of its record weights/" in capsys.readouterr().err


@pytest.mark.parametrize("share", [0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(path, share):
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(ValueError, match="truncated"):
        stillrun.load(path)


@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        (r'"float32"', '"int3"', "format 'int3'.*Upgrade"),
        (r'"float32" \(0', '"float32" (1', "panels lie outside"),
        (r"weight 4200", "weight 4204", "leave a part"),
        (r"weight 800", "weight 808", "wrong size"),
        (r'"Long" (\d+) 3', r'"Long" \1 4', "tensor lies outside"),
        (r'"Long" \d+', '"Long" 99', "no such weight"),
        (r"\(49\)", "(-1)", "out of range"),
        (r'"Long"', '"QInt8"', "expected a dtype"),
        (r'"main"', '"other"', "no main program"),
    ],
)
def test_no_number_in_the_manifest_is_trusted(path, pattern, replacement, cause):
    def edit(name, content):
        return re.sub(pattern, replacement, content.decode(), count=1) if name == "manifest" else content

    with pytest.raises(RuntimeError, match=cause):
        stillrun.load(rewritten(path, edit))


def test_a_missing_record_is_named(path):
    with pytest.raises(RuntimeError, match="record programs/0 is missing"):
        stillrun.load(rewritten(path, lambda name, content: None if name == "programs/0" else content))


def test_a_missing_operator_is_named(tmp_path):
    stillrun.compile(torch.export.export(nn.Tanh(), randn((3,)))).save(tmp_path / "model", packed=True)
    path = rewritten(tmp_path / "model", lambda _, content: content.replace(b"aten::tanh", b"absent::tanh"))
    with pytest.raises(RuntimeError, match=r"new': it calls the operator absent::tanh, which is not registered"):
        stillrun.load(path)


@dataclass
class Scores:
    high: Tensor
    absent: Tensor | None
    rest: list[Tensor]


torch.export.register_dataclass(Scores)


def test_plain_results_have_the_fields_of_a_dataclass(tmp_path):
    model, x = Lambda(lambda s: Scores(s.high + 1, None, [s.rest[0] * 2])), torch.ones(2)
    stillrun.compile(model, (Scores(x, None, [x]),)).save(tmp_path / "model")
    loaded = stillrun.load(tmp_path / "model", plain_results=True)
    for fast in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        result = fast(fast(Scores(x, None, [x])))
        assert isinstance(result, dict) and result.absent is None and not hasattr(result, "other")
        assert_same((result.high, result["rest"], result[1]), (x + 2, [x * 4], [x * 4]))
    with pytest.raises(ValueError, match=r"expected the fields \['high', 'rest'\]"):
        loaded({"high": x})


def test_plain_results_need_no_library(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)).eval()
    (ids,) = tokens(2, 5)
    shapes = {"input_ids": {}}
    stillrun.compile(model, {"input_ids": ids}, dynamic_shapes=shapes).save(tmp_path / "model", packed=True)
    with torch.no_grad():
        expected = model(ids)
    torch.save((ids, expected.logits, expected[1].layers[0].keys), tmp_path / "expected")
    source = """
        import sys
        ids, logits, keys = torch.load(f"{sys.argv[1]}/expected")
        result = stillrun.load(f"{sys.argv[1]}/model", plain_results=True)(input_ids=ids)
        torch.testing.assert_close((result.logits, result[1].key_cache[0]), (logits, keys))
        assert not {"transformers", "stillrun._bench.harness", "torch._dynamo"} & sys.modules.keys()
    """
    run_script(source, tmp_path)


@pytest.mark.parametrize("size", [0, 1, 255, 256, 257, 512, 1000, 70_001])
def test_our_checksum_is_zips(size):
    data = torch.randint(256, [size], dtype=torch.uint8)
    assert _C.checksum(data) == zlib.crc32(data.numpy())
