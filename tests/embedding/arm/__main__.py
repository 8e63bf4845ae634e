"""For `make arm`: files that x86 wrote give their answers on each emulated CPU that the arguments name."""

import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import stillrun
from benchmarks.serving.programs import CMAKE, ROOT, build, run
from hub import MINILM
from narrow import LIMITS, MODELS, STORED, STORED_LIMITS, error

FOLDER = ROOT / "build" / "arm"
FILES = FOLDER / "files"
ROUNDING = 1e-5


def write_files():
    """Gives the name of each file, with its precision, input, answer in eager, and limit of error."""
    torch.manual_seed(0)
    subjects = {name: (make(), sample(3), LIMITS) for name, (make, sample) in MODELS.items()}
    ids = AutoTokenizer.from_pretrained(MINILM)("This file was written on another processor.", return_tensors="pt")
    subjects["MiniLM"] = AutoModel.from_pretrained(MINILM), ids.input_ids, {"bfloat16": 0.03, "int8": 0.15, "int4": 0.5}
    for name, (model, x, limits) in subjects.items():
        for precision, limit in {"float32": ROUNDING, **limits}.items():
            stillrun.compile(model, x, precision=precision).save(FILES / f"{name} {precision}", packed=True)
            yield f"{name} {precision}", precision, x, model(x), limit

    x, expected = torch.load(STORED / "answers.pt")
    for precision, limit in STORED_LIMITS.items():
        shutil.copy(STORED / f"v2_{precision}.stillrun", FILES / f"stored {precision}")
        yield f"stored {precision}", precision, x.half() if precision == "float16" else x, expected, limit


run(CMAKE, "--install", FOLDER, "--prefix", FOLDER / "prefix")
options = [f"-DCMAKE_PREFIX_PATH={FOLDER / 'prefix'}", f"--toolchain={ROOT / 'cmake' / 'aarch64.cmake'}"]
program = build(Path(__file__).parent, *options, under=FOLDER) / "run_files"

FILES.mkdir(exist_ok=True)
with torch.no_grad():
    cases = list(write_files())
for name, _, x, *_ in cases:
    torch.save(x, FILES / f"{name}.in")

for cpu in sys.argv[1:]:
    run("qemu-aarch64", "-cpu", cpu, "-L", FOLDER / "root", program, *(FILES / name for name, *_ in cases))
    for name, precision, _, expected, limit in cases:
        found = error(torch.load(FILES / f"{name}.out"), expected)
        print(f"{cpu:12} {name:28} error {found:.2g}, limit {limit}")
        assert found < limit
        assert ("quantized_" in (FILES / f"{name}.steps").read_text()) or not precision.startswith("int")
        (FILES / f"{name}.out").unlink()
