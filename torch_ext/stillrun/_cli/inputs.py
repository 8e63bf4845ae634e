"""Makes the arguments of a call from the values of `--input`."""

import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from stillrun._model.files import DAMAGED, SAFETENSORS
from stillrun._support.call import Call

SAVE_AGAIN = "Write a tensor, or a tuple, list or dict of tensors, with torch.save and its default options"

# A call keeps several copies of each input, and each copy is compared in double precision.
MOST_ELEMENTS = 2**28

# Any embedding of two rows has these, and they make a valid mask.
INTEGER_RANGE = (0, 1)

WORDS = {"true": True, "false": False, "none": None}
TENSOR = re.compile(r"(?:(?P<dtype>[a-z][\w.]*)\s*:)?(?P<shape>[^:]*)(?::(?P<range>.*))?", re.IGNORECASE)
TIMES = r"\s*[xX\N{MULTIPLICATION SIGN},]\s*"
FORMS = "Give a dtype and a shape such as float32:1x64, a number, true, false, or a file of tensors"


def parse_inputs(texts: Sequence[str], seed: int, flag: str = "--input") -> Call:
    generator = torch.Generator().manual_seed(seed)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for text in texts:
        try:
            more = parse_input(text, generator)
            if twice := kwargs.keys() & more.kwargs.keys():
                raise ValueError(f"'{twice.pop()}' was given already")
        except (ValueError, RuntimeError, OSError, zipfile.BadZipFile) as error:
            raise ValueError(f"stillrun: {flag} '{text}': {error}") from error
        args += more.args
        kwargs |= more.kwargs
    return Call(tuple(args), kwargs)


def parse_input(text: str, generator: torch.Generator) -> Call:
    name, equals, rest = text.partition("=")
    if equals and name.isidentifier() and not is_file(text):
        return Call((), {name: parse_value(rest, generator)})
    value = parse_value(text, generator)
    return Call.of(tuple(value) if isinstance(value, tuple) else value)


def is_file(text: str) -> bool:
    with suppress(OSError, RuntimeError):
        return Path(text).expanduser().is_file()
    return False


def parse_value(text: str, generator: torch.Generator) -> Any:
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    with suppress(ValueError):
        return number(text)
    return read_tensors(Path(text).expanduser()) if is_file(text) else make_tensor(text.strip(), generator)


def number(text: str) -> int | float:
    with suppress(ValueError):
        return int(text)
    return float(text)


def read_tensors(path: Path) -> Any:
    """The content tells the format. Named arrays give a dict."""
    with path.open("rb") as file:
        head = file.read(64)
    if re.match(SAFETENSORS, head, re.DOTALL):
        return read_safetensors(path)
    if head.startswith(b"\x93NUMPY") or (head.startswith(b"PK") and is_npz(path)):
        return read_arrays(path)
    if not head.startswith((b"PK", b"\x80")):
        raise ValueError("the file is neither .npy, .npz, safetensors nor from torch.save")
    try:
        with path.open("rb") as file:
            value = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"{why_unreadable(path, head)}. {SAVE_AGAIN}") from error
    return dict(value) if isinstance(value, Mapping) else value


def is_npz(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except (zipfile.BadZipFile, UnicodeDecodeError, NotImplementedError) as error:
        raise ValueError(f"the file is {DAMAGED}") from error


def why_unreadable(path: Path, head: bytes) -> str:
    """For a pickle that cannot be read without running code."""
    if not head.startswith(b"PK"):
        return "the file is a bare pickle, or in the legacy format of torch.save"
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        if (protocol := archive.open(name).read(2)[1]) > 2:
            return f"the file uses pickle protocol {protocol}"
        if classes := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            return f"the file holds a {sorted(classes)[0]}, and reading that would run code"
    return "the archive is damaged, or holds no tensors"


def read_arrays(path: Path) -> Any:
    import numpy

    def as_tensor(array: Any) -> torch.Tensor:
        if array.dtype.kind not in "biufc":
            raise ValueError(f"the array holds {array.dtype}, but a tensor holds numbers")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))

    with path.open("rb") as file:
        content = numpy.load(file, allow_pickle=False)
        if isinstance(content, numpy.ndarray):
            return as_tensor(content)
        named = {name: as_tensor(array) for name, array in content.items()}
    unnamed = [f"arr_{index}" for index in range(len(named))]  # as `numpy.savez` calls those given by position
    return tuple(named[name] for name in unnamed) if named.keys() == set(unnamed) else named


def read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        import safetensors.torch
    except ModuleNotFoundError:
        raise ValueError("the file needs safetensors. Install the extra stillrun[cli], or that package") from None
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"the safetensors file is damaged: {error}") from error


def make_tensor(text: str, generator: torch.Generator) -> torch.Tensor:
    parts = TENSOR.fullmatch(text)
    if not parts or not (parts["dtype"] or re.match(r"[\d\[(]", text)):
        raise ValueError(f"there is no such file. {FORMS}")
    dtype, shape = parse_dtype(parts["dtype"] or "float32"), parse_shape(parts["shape"])
    is_continuous = dtype.is_floating_point or dtype.is_complex
    if is_continuous and parts["range"] is None:
        return torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32), generator=generator).to(dtype)
    low, high = INTEGER_RANGE if parts["range"] is None else parse_range(parts["range"])
    if is_continuous:
        return torch.empty(shape, dtype=dtype).uniform_(low, high, generator=generator)
    least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, 2**63 - 2))
    if not (isinstance(low, int) and isinstance(high, int) and least <= low and high <= most):
        raise ValueError(f"the range of {dtype} takes whole numbers from {least} to {most}")
    return torch.randint(low, high + 1, shape, generator=generator).to(dtype)


def parse_dtype(text: str) -> torch.dtype:
    dtype = vars(torch).get(text.lower().removeprefix("torch."))
    if not isinstance(dtype, torch.dtype) or str(dtype).startswith(("torch.q", "torch.bits")):
        raise ValueError(f"'{text}' is no dtype of a plain tensor. Use one such as float32, float64, int64 or bool")
    return dtype


def parse_shape(text: str) -> list[int]:
    inner = text.strip().strip("[]()").strip().removesuffix(",")
    sizes = re.split(TIMES, inner) if inner else []
    if not all(size.isdecimal() for size in sizes):
        raise ValueError(f"'{text}' is no shape. {FORMS}")
    shape = [int(size) for size in sizes]
    if math.prod(max(size, 1) for size in shape) > MOST_ELEMENTS:
        raise ValueError(f"the shape is too large: a made-up tensor has at most {MOST_ELEMENTS:,} elements")
    return shape


def parse_range(text: str) -> tuple[float, float]:
    with suppress(ValueError):
        low, high = map(number, text.split(".."))
        if -math.inf < low <= high < math.inf:
            return low, high
    raise ValueError(f"'{text}' is no range. Give the least and the greatest value, as in 0..999")
