"""An installed stillrun is whole, uses the torch of its environment, and gives eager's answer."""

import sys
from copy import deepcopy
from pathlib import Path

import torch
from torch import nn

import stillrun

package = Path(stillrun.__file__).resolve().parent
assert package.is_relative_to(Path(sys.prefix).resolve()), f"stillrun comes from {package}"
for name in ("py.typed", "_C.pyi"):
    assert (package / name).is_file(), f"{name} is missing"
libraries = {line.split(maxsplit=5)[5] for line in Path("/proc/self/maps").read_text().splitlines() if ".so" in line}
for library in map(Path, libraries):
    if library.name.startswith(("libstillrun", "libtorch", "libc10")):
        assert library.is_relative_to(package.parent), f"{library} is outside the environment"

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 10)).eval().requires_grad_(False)
stillrun.compile(model).save("model.pt")
exported = stillrun.compile(model, torch.randn(2, 64))
for fast in (stillrun.load("model.pt"), exported, stillrun.accelerate(deepcopy(model), strict=True)):
    for rows in (1, 33):
        x = torch.randn(rows, 64)
        torch.testing.assert_close(fast(x), model(x), rtol=1e-3, atol=1e-4)
