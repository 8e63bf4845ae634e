"""Tells model files apart by their content, and opens them. Nothing is unpickled to find out what a file is."""

import os
import pickletools
import re
import zipfile
from contextlib import suppress
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import IO

import torch

from stillrun._layout import register_hugging_face_cache
from stillrun._messages import cause_of
from stillrun._originals import load_script

SAVE_IT = "save it with torch.export.save or torch.jit.save"
BUILD_IT = f"Build the model, give it these weights with load_state_dict, and {SAVE_IT}"
DAMAGED = "a truncated or corrupt archive. Copy or download it again"
FOREIGN = f"neither a TorchScript archive nor an exported program. Open the model in PyTorch, and {SAVE_IT}"

# How files start. Safetensors comes first, since it starts with a length, which may look like anything.
SIGNATURES = {
    rb"\Z": "empty. Save or download it again",
    rb'.{4}\0{4}\{\s*"': f"a safetensors file: a state_dict, with weights but no code. {BUILD_IT}",
    rb"version https://git-lfs": "a Git LFS pointer, not the model. Run `git lfs pull` to fetch that",
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]": f"an ONNX file. Take its PyTorch model, and {SAVE_IT}",
}

# What the names and strings in a pickle give away. A module holds tensors too, so it comes before them.
PICKLED = {
    "stillrun._model": "a pickled stillrun model. If you trust it, unpickle it and call its `save`",
    "_modules": f"a pickled module, which needs its Python classes. If you trust it, torch.load it and {SAVE_IT}",
    "torch._utils": f"a state_dict or a checkpoint, with weights but no code. {BUILD_IT}",
}

# The legacy format of torch.save has a magic number, a version and a description of the system before the object.
LEADING_PICKLES = 4
MOST_OPCODES = 1_000_000  # about a second


def is_export(path: str | os.PathLike[str]) -> bool:
    """True for an exported program and false for TorchScript. Any other file is refused, with what to do about it."""
    try:
        with Path(path).open("rb") as file:
            kind = kind_of(file)
    except IsADirectoryError:
        raise IsADirectoryError(f"stillrun: '{path}' is a directory. Name the .pt or .pt2 file of the model") from None
    except OSError as error:
        raise type(error)(f"stillrun: cannot open '{path}': {error.strerror}") from None
    if kind not in ("export", "torchscript"):
        raise ValueError(f"stillrun: '{path}' is {kind}")
    return kind == "export"


def read_export(path: str | os.PathLike[str]) -> torch.export.ExportedProgram:
    try:
        register_classes(path)
        with Path(path).open("rb") as file:  # Given a path, torch insists on the suffix.
            return torch.export.load(file)
    except Exception as error:
        raise RuntimeError(
            f"stillrun: '{path}' is an exported program that torch {torch.__version__} cannot read, so import any "
            f"class or operator that it uses, or export it again: {cause_of(error.__cause__ or error)}"
        ) from error


def register_classes(path: str | os.PathLike[str]) -> None:
    """An export names the classes that it takes and returns. Hugging Face's register when they are imported."""
    with zipfile.ZipFile(path) as archive:
        text = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("models/model.json"))
    for module in set(re.findall(r'\\"type\\": \\"(transformers\.[\w.]+)\.\w+', text.decode())):
        import_module(module)
        register_hugging_face_cache()


def read_script(path: str | os.PathLike[str]) -> torch.jit.ScriptModule:
    with Path(path).open("rb") as file:
        return load_script(file)


def kind_of(file: IO[bytes]) -> str:
    head = file.read(64)
    file.seek(0)
    for signature, kind in SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    if head.startswith(b"PK"):
        try:
            return kind_of_archive(zipfile.ZipFile(file))
        except (zipfile.BadZipFile, OSError):
            return DAMAGED
    return kind_of_pickle(file) if head.startswith(b"\x80") else FOREIGN


def kind_of_archive(archive: zipfile.ZipFile) -> str:
    # PyTorch puts every record in one folder, which has the name that the file was first saved under.
    records = {name.partition("/")[2] or name: name for name in archive.namelist()}
    if "models/model.json" in records or "serialized_exported_program.json" in records:
        return "export"
    if any(record.startswith("data/aotinductor/") for record in records):
        return "an AOTInductor package, which has machine code but no graph. Save its program with torch.export.save"
    if "constants.pkl" in records:
        return "torchscript"
    return kind_of_pickle(archive.open(records["data.pkl"])) if "data.pkl" in records else FOREIGN


def kind_of_pickle(file: IO[bytes]) -> str:
    opcodes = (opcode for _ in range(LEADING_PICKLES) for opcode in pickletools.genops(file))
    words = set()
    with suppress(ValueError, MemoryError, OverflowError):  # The pickles have ended, or the file has.
        for _, argument, _ in islice(opcodes, MOST_OPCODES):
            if isinstance(argument, str):
                words.add(argument.partition(" ")[0])  # A global reads "module name".
    return next((kind for word, kind in PICKLED.items() if word in words), FOREIGN)
