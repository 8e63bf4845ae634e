"""Runs examples/ray_batch.py on seeded rows, and compares its scores with eager's. `make ray` runs this."""

import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import stillrun
from benchmarks.workloads import build
from eager import assert_same
from stillrun._compat import torchscript as jit

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "ray_batch.py"


def main() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray probes the network when it starts. Run `make ray`, which gives it loopback alone.")
    model, (row,) = build("mlp_b1")
    rows = torch.randn(100_003, row.size(1))  # The last batch is a short one.
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("model.pt", "rows.npy", "scores.npy")]
        stillrun.compile(jit.script(model)).save(paths[0])
        np.save(paths[1], rows.numpy())
        subprocess.run([sys.executable, EXAMPLE, *paths, "--actors=2"], check=True)
        got, want = torch.from_numpy(np.load(paths[2])), model(rows)
    assert_same(got, want)
    print(f"The scores differ from eager's by {(got - want).abs().max():.1e} at most.")


if __name__ == "__main__":
    main()
