"""Reads what `torch.export.save` wrote."""

import re
import zipfile
import zlib
from typing import IO

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from stillrun._compat.cache_pytrees import register_stored_class
from stillrun._compat.tracing import tracing
from stillrun._support.messages import cause_of, root_of


def read_program(file: IO[bytes], name: str) -> ExportedProgram:
    """Errors call the file `name`."""
    with zipfile.ZipFile(file) as archive:
        check_records(archive, name)
        graphs = [archive.read(path).decode() for path in archive.namelist() if re.search(r"models/.+\.json$", path)]
    file.seek(0)
    try:
        for kind in set(re.findall(r'\\"type\\": \\"(transformers\.[\w.:]+)', "".join(graphs))):
            register_stored_class(kind)
        with tracing():
            # Only torch.export.load knows the layout of torch 2.7, and it hides the cause of an error in any other.
            programs = load_pt2(file).exported_programs if graphs else {"model": torch.export.load(file)}
    except Exception as error:
        raise explain(error, name, "".join(graphs)) from error
    if len(programs) > 1 and "model" not in programs:
        raise ValueError(
            f"stillrun: {name} holds several programs: {', '.join(programs)}. Open it with "
            "torch.export.pt2_archive._package.load_pt2, and compile one of its exported_programs"
        )
    return programs.get("model") or programs.popitem()[1]


def check_records(archive: zipfile.ZipFile, name: str) -> None:
    """PyTorch's reader never looks at a checksum. Its writer leaves 0 when it is told to skip them."""
    try:
        for record in (record for record in archive.infolist() if record.CRC):
            with archive.open(record) as content:
                while content.read(1 << 20):
                    pass
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise RuntimeError(
            f"stillrun: cannot load {name}: it is damaged, so copy or download it again: {error}"
        ) from None


def explain(error: BaseException, name: str, graphs: str) -> Exception:
    for space, operator in re.findall(r'"target": "torch\.ops\.(\w+)\.(\w+)', graphs):
        if not hasattr(getattr(torch.ops, space), operator):
            return RuntimeError(
                f"stillrun: cannot load {name}: it calls the operator {space}::{operator}, which is not registered. "
                "Import or load the library that defines it first"
            )
    return RuntimeError(
        f"stillrun: {name} is an exported program that torch {torch.__version__} cannot read, so import any class "
        f"that it uses, or export it again: {cause_of(root_of(error))}"
    )
