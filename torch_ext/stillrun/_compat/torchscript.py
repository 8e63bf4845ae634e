"""The functions of TorchScript, on each supported torch. 2.16 keeps them, but no longer names them in `torch.jit`."""

from typing import IO

import torch
from torch.jit._async import fork, wait
from torch.jit._freeze import freeze, optimize_for_inference
from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

from stillrun._compat.quiet import quiet_torchscript

__all__ = ["SAVERS", "fork", "freeze", "load", "optimize_for_inference", "save", "script", "trace", "wait"]

# For advice, which names only what the reader's torch offers.
SAVERS = "torch.export.save or torch.jit.save" if hasattr(torch.jit, "save") else "torch.export.save"


def load_script(file: IO[bytes]) -> torch.jit.ScriptModule:
    """Opens an archive on the CPU, with no warning that TorchScript is deprecated."""
    with quiet_torchscript():
        script: torch.jit.ScriptModule = load(file, map_location="cpu")
    return script
