"""For `make no-torchscript`: that build reads no header of TorchScript, and runs pretrained MiniLM from format 2."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import stillrun
from benchmarks.serving.programs import CMAKE, NINJA, ROOT, build, run

FOLDER = ROOT / "build" / "no-torchscript"
NAME = "sentence-transformers/all-MiniLM-L6-v2"

headers = set(run(NINJA, "-C", FOLDER, "-t", "deps").split())
assert any(header.endswith("ATen/core/ivalue.h") for header in headers)
assert not (found := sorted(header for header in headers if "torch/csrc/jit" in header)), found
# The names go without their parameters: those of ATen's own `ClassType::create` include a type that it only declares.
symbols = run("nm", "--dynamic", "--undefined-only", "--demangle", FOLDER / "libstillrun.so").splitlines()
assert not (found := [symbol for symbol in symbols if "torch::jit::" in symbol.partition("(")[0]]), found

run(CMAKE, "--install", FOLDER, "--prefix", FOLDER / "prefix")
embed = build(Path(__file__).parent, f"-DCMAKE_PREFIX_PATH={FOLDER / 'prefix'}", under=FOLDER) / "embed"
assert str(FOLDER / "prefix") in (libraries := run("ldd", embed)), libraries

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)
fast = stillrun.compile(model, tokenizer("An example.", return_tensors="pt").input_ids)
fast.save(FOLDER / "minilm.stillrun", packed=True)
fast.save(FOLDER / "minilm.pt")

ids = tokenizer("Another sentence, which has another length.").input_ids
got = torch.tensor([float(word) for word in run(embed, FOLDER / "minilm.stillrun", *map(str, ids)).split()])
expected = model(torch.tensor([ids])).last_hidden_state.detach().flatten()
torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)
with pytest.raises(RuntimeError, match="this build of stillrun has no TorchScript"):
    run(embed, FOLDER / "minilm.pt", *map(str, ids))
print(f"Without TorchScript, MiniLM is within {(got - expected).abs().max():.1e} of eager.")
