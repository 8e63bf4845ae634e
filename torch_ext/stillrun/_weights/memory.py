"""Finds the weights whose memory can be written without PyTorch's knowledge, so that no watch can vouch for them."""

import gc
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from stillrun import _C


def with_unseen_writers(tensors: Sequence[Tensor]) -> set[int]:
    """The identities of those that lie in shared or in foreign memory, or that an array of NumPy views."""
    plain = [x for x in tensors if is_dense(x) and not x.untyped_storage().is_shared()]
    foreign = [x for x in plain if x.numel() and not _C.owns_memory(x)]
    exposed = {id(x) for x in (*outside_private_files(foreign), *viewed_by_arrays(plain))}
    return {id(x) for x in tensors} - {id(x) for x in plain} | exposed


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def outside_private_files(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A checkpoint that is mapped for this process alone has no other writer. Other foreign memory has its owner."""
    lines = Path("/proc/self/maps").read_bytes().splitlines() if tensors else []
    mappings = [line.split() for line in lines]
    starts = [int(fields[0].partition(b"-")[0], 16) for fields in mappings]

    def is_private_file(address: int) -> bool:
        _, permissions, _, _, inode, *_ = mappings[bisect(starts, address) - 1]
        return permissions.endswith(b"p") and inode != b"0"

    return [x for x in tensors if not is_private_file(_C.address_of(x))]


def viewed_by_arrays(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`numpy()` makes a storage refuse to resize, and gives the array a tensor that nothing else refers to."""
    by_storage = defaultdict(list)
    for tensor in tensors:
        if not (storage := tensor.untyped_storage()).resizable():
            by_storage[storage._cdata].append(tensor)
    known = {key: {id(x) for one in own for x in (one, one._base) if x is not None} for key, own in by_storage.items()}
    # The storage's object in Python is one more holder.
    suspects = {key for key in known if torch._C._storage_Use_Count(key) > len(known[key]) + 1}
    if not suspects:
        return []
    others = [x for x in gc.get_objects() if type(x) is Tensor and is_dense(x) and storage_of(x) in suspects]
    others = [x for x in others if id(x) not in known[storage_of(x)]]
    holders = [x for x in gc.get_referrers(*others) if x is not others] if others else []
    held = {id(x) for x in gc.get_referents(*holders)} | {id(x._base) for x in others}
    return [tensor for x in others if id(x) not in held for tensor in by_storage[storage_of(x)]]


def storage_of(tensor: Tensor) -> int:
    """The identity of its storage, or 0 if it has none."""
    return torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else 0  # type: ignore[attr-defined]
