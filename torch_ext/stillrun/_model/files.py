"""Tells model files apart by their content, and opens them. Nothing is unpickled to find out what a file is."""

import io
import os
import pickletools
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import torch

from stillrun import _C
from stillrun._compat.torchscript import SAVERS, load_script
from stillrun._model import Model

SAVE_IT = f"save it with {SAVERS}"
BUILD_IT = f"Build the model, give it these weights with load_state_dict, and {SAVE_IT}"
DAMAGED = "a truncated or corrupt archive. Copy or download it again"
FOREIGN = f"neither a TorchScript archive nor an exported program. Open the model in PyTorch, and {SAVE_IT}"

SAFETENSORS = rb'.{4}\0{4}\{\s*"'

# How files start. Safetensors comes first, since it starts with a length, which may look like anything.
SIGNATURES = {
    rb"\Z": "empty. Save or download it again",
    SAFETENSORS: f"a safetensors file: a state_dict, with weights but no code. {BUILD_IT}",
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


@dataclass(frozen=True)
class ModelFile:
    content: Path | bytes
    name: str  # for errors

    @staticmethod
    def of(source: Any) -> "ModelFile":
        """From a path, or from the rest of a file object."""
        if isinstance(source, str | os.PathLike):
            return ModelFile(Path(source), f"'{source}'")
        if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
            given = source if isinstance(source, io.TextIOBase) else type(source).__name__
            raise TypeError(f"stillrun: load takes a path or a file that is open in binary mode, but got {given}")
        content = bytes(source.read())
        if not content and getattr(source, "seekable", bool)() and source.tell():
            raise ValueError("stillrun: the file object is at its end. Call its seek(0) first")
        return ModelFile(content, "the file object")

    def open(self) -> IO[bytes]:
        try:
            return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb")
        except IsADirectoryError:
            raise IsADirectoryError(
                f"stillrun: {self.name} is a directory. Name the .pt or .pt2 file of the model"
            ) from None
        except OSError as error:
            raise type(error)(f"stillrun: cannot open {self.name}: {error.strerror}") from None

    def is_export(self) -> bool:
        """True for an exported program, false for formats 1 and 2. Any other file is refused, with what to do."""
        with self.open() as file:
            kind = kind_of(file)
        if kind not in ("export", "torchscript", "packed"):
            raise ValueError(f"stillrun: {self.name} is {kind}")
        return kind == "export"

    def read_engine(self, settings: dict[str, str], mmap: bool, verify: bool) -> _C.Engine:
        if isinstance(self.content, bytes):
            return _C.Engine.from_bytes(self.content, self.name, settings, verify)
        return _C.Engine.from_file(str(self.content), settings, mmap, verify)

    def read_original(self, model: Model) -> torch.jit.ScriptModule:
        """What the model that was loaded from it is checked against: the script, or the same program on ATen alone."""
        with self.open() as file:
            is_packed = kind_of(file) == "packed"
            file.seek(0)
            return Model(model._engine.reference(), model._layout) if is_packed else load_script(file)

    def read_export(self) -> torch.export.ExportedProgram:
        from stillrun._model.exported_archive import read_program  # here, since it takes seconds to import

        with self.open() as file:
            return read_program(file, self.name)


def kind_of(file: IO[bytes]) -> str:
    head = file.read(64)
    file.seek(0)
    for signature, kind in SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    if head.startswith(b"PK"):
        try:
            return kind_of_archive(zipfile.ZipFile(file))
        except (zipfile.BadZipFile, OSError, UnicodeDecodeError, NotImplementedError):
            return DAMAGED
    return kind_of_pickle(file) if head.startswith(b"\x80") else FOREIGN


def kind_of_archive(archive: zipfile.ZipFile) -> str:
    if archive.infolist() and archive.infolist()[0].header_offset:
        return DAMAGED  # This is an archive inside one that has lost its end.
    # PyTorch puts every record in one folder, which has the name that the file was first saved under.
    records = {name.partition("/")[2] or name: name for name in archive.namelist()}
    if (
        any(re.fullmatch(r"models/.+\.json", record) for record in records)
        or "serialized_exported_program.json" in records
    ):
        return "export"
    if any(record.startswith("data/aotinductor/") for record in records):
        return "an AOTInductor package, which has machine code but no graph. Save its program with torch.export.save"
    if "constants.pkl" in records:
        return "torchscript"
    if "extra/stillrun.version" in records:
        return "packed"
    return kind_of_pickle(archive.open(records["data.pkl"])) if "data.pkl" in records else FOREIGN


def kind_of_pickle(file: IO[bytes]) -> str:
    opcodes = (opcode for _ in range(LEADING_PICKLES) for opcode in pickletools.genops(file))
    words = set()
    with suppress(ValueError, MemoryError, OverflowError):  # The pickles have ended, or the file has.
        for _, argument, _ in islice(opcodes, MOST_OPCODES):
            if isinstance(argument, str):
                words.add(argument.partition(" ")[0])  # A global reads "module name".
    return next((kind for word, kind in PICKLED.items() if word in words), FOREIGN)
