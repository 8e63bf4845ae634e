"""A save is whole or raises, and a load that fails names the real cause."""

import io
import os
import pickle
import signal
import zipfile

import pytest
import torch
from torch import nn
from torch.export.pt2_archive._package import package_pt2
from torch.testing._internal.two_tensor import TwoTensor

import stillrun
from eager import assert_agree, define, randn
from processes import run_script
from stillrun._compat import torchscript as jit

WRITERS = {
    "stillrun": lambda model, file: stillrun.compile(model).save(file),
    "script": lambda model, file: jit.save(jit.script(model), file),
    "export": lambda model, file: torch.export.save(torch.export.export(model, randn((2, 64))), file),
}


def written(writer, model):
    file = io.BytesIO()
    WRITERS[writer](model, file)
    return file.getvalue()


def with_a_flipped_bit(data, model):
    """In a weight, whatever their order."""
    place = data.index(model.weight.detach().numpy()[20, 20].tobytes())
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.fixture
def model():
    return nn.Linear(64, 64).eval()


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_object_is_read_from_where_it_stands(writer, model):
    file = io.BytesIO(b"header" + written(writer, model))
    file.read(6)
    assert_agree(stillrun.load(file, max_plans=2), model, [randn((2, 64))])
    with pytest.raises(ValueError, match=r"at its end.*seek"):
        stillrun.load(file)


def test_a_file_that_takes_a_little_at_a_time_gets_it_all(model):
    class Slow(io.RawIOBase):
        data = b""

        def write(self, more):
            self.data += bytes(more[:1000])
            return len(more[:1000])

    stillrun.compile(model).save(file := Slow())
    assert_agree(stillrun.load(io.BytesIO(file.data)), model, [randn((2, 64))])


def test_a_full_disk_and_a_text_file_raise(model):
    fast = stillrun.compile(model)
    with pytest.raises(OSError, match="No space"), os.fdopen(os.open("/dev/full", os.O_WRONLY), "wb") as full:
        fast.save(full)
    for action in (fast.save, stillrun.load):
        with pytest.raises(TypeError, match="binary mode"):
            action(io.StringIO())


@pytest.mark.parametrize("writer", WRITERS)
def test_a_wrong_checksum_is_refused(writer, model, tmp_path):
    (tmp_path / "model").write_bytes(with_a_flipped_bit(written(writer, model), model))
    with pytest.raises(RuntimeError, match=r"damaged.*(checksum|CRC)"):
        stillrun.load(tmp_path / "model")


def test_a_wrong_checksum_is_refused_in_a_pickle_and_in_a_parent(model):
    fast, parent = stillrun.compile(model), io.BytesIO()
    jit.save(jit.script(nn.Sequential(fast)), parent)
    with pytest.raises(RuntimeError, match="checksum"):
        pickle.loads(with_a_flipped_bit(pickle.dumps(fast), model))
    with pytest.raises(RuntimeError, match="checksum"):
        jit.load(io.BytesIO(with_a_flipped_bit(parent.getvalue(), model)))


@pytest.mark.parametrize("writer", WRITERS)
def test_an_archive_that_was_zipped_again_opens(writer, model):
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(written(writer, model))) as old,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        new.comment = b"a comment"
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_agree(stillrun.load(io.BytesIO(file.getvalue())), model, [randn((2, 64))])


def test_short_of_memory_a_save_is_whole_or_raises():
    run_script("""
        import io, pickle
        from stillrun._compat import torchscript as jit
        fast = stillrun.compile(nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(4)]).eval())
        parent = jit.script(nn.Sequential(fast))
        for save in (lambda: pickle.dumps(fast), parent.save_to_buffer):
            whole, failures = len(save()), 0
            for mebibytes in (6, 14, 22, 30, 44):
                try:
                    with spare_memory(mebibytes):
                        size = len(save())
                    assert abs(size - whole) < 1000
                except (RuntimeError, MemoryError):
                    failures += 1
            assert failures
    """)


def test_short_of_memory_a_load_says_so(tmp_path):
    source = """
        import gc, sys
        model = nn.Linear(4096, 2048).eval()
        stillrun.compile(model).save(sys.argv[1])
        torch.export.save(torch.export.export(model, (torch.ones(1, 4096),)), sys.argv[2])
        for path in sys.argv[1:]:
            stillrun.load(path)
            gc.collect()
            with pytest.raises(torch.OutOfMemoryError, match="not enough memory"), spare_memory(16):
                stillrun.load(path)
    """
    run_script(source, tmp_path / "model.pt", tmp_path / "model.pt2")


def test_a_save_that_is_killed_leaves_nothing(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no files without a name")
    source = """
        import resource, signal, sys
        fast = stillrun.compile(nn.Linear(512, 512).eval())
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        fast.save(sys.argv[1])
    """
    run_script(source, tmp_path / "model.pt", status=-signal.SIGXFSZ)
    assert list(tmp_path.iterdir()) == []


def test_a_missing_operator_is_named():
    library = torch.library.Library("absent", "FRAGMENT")
    library.define("wobble(Tensor x) -> Tensor")
    library.impl("wobble", torch.neg, "CompositeExplicitAutograd")
    script, program = io.BytesIO(), io.BytesIO()
    stillrun.compile(define("def forward(x):\n    return torch.ops.absent.wobble(x)")[0]).save(script)
    module = type("Wobble", (nn.Module,), {"forward": lambda _, x: torch.ops.absent.wobble(x)})()
    torch.export.save(torch.export.export(module, randn((3,))), program)
    library._destroy()
    for file in (script, program):
        with pytest.raises(RuntimeError, match="calls the operator absent::wobble, which is not registered"):
            stillrun.load(io.BytesIO(file.getvalue()))


def test_a_package_of_named_programs(tmp_path):
    program = torch.export.export(nn.Tanh(), randn((3,)))
    package_pt2(str(tmp_path / "one.pt2"), exported_programs={"encoder": program})
    package_pt2(str(tmp_path / "two.pt2"), exported_programs={"encoder": program, "decoder": program})
    assert_agree(stillrun.load(tmp_path / "one.pt2"), torch.tanh, [randn((3,))])
    with pytest.raises(ValueError, match=r"several programs: (encoder, decoder|decoder, encoder)"):
        stillrun.load(tmp_path / "two.pt2")


def test_a_script_whose_weight_is_a_tensor_subclass_refuses_to_be_saved(model):
    script = jit.script(model)
    script.bias = TwoTensor(torch.ones(64), torch.ones(64))
    with pytest.raises(RuntimeError, match=r"cannot save.*tensor subclass"):
        pickle.dumps(stillrun.compile(script))


class Described(nn.Module):
    def __init__(self):
        super().__init__()
        self.sample_rate, self.labels, self.calls, self.weight = 16000, ["no", "yes"], 0, torch.ones(1)

    def forward(self, x):
        self.calls += 1
        return x * self.weight


def test_a_scripts_plain_attributes_can_be_read():
    fast = stillrun.load(io.BytesIO(written("script", Described())))
    fast(torch.ones(1))
    fast.labels.clear()
    assert (fast.sample_rate, fast.labels, fast.calls) == (16000, ["no", "yes"], 1)
    assert not hasattr(fast, "weight") and not hasattr(fast, "absent")
