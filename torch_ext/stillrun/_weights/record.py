"""What is known of one storage of weights."""

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from stillrun import _C


class Record:
    """The values that a storage held at one time, by their checksum, and their packed form once there is one."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage: StorageWeakRef | None = StorageWeakRef(tensor.untyped_storage())  # None once it is given up
        self.watch = _C.WriteWatch([tensor], [])  # It comes first, so that no write falls between the two.
        self.checksum = _C.checksum(tensor)
        self.packed: _C.PackedWeight | None = None
        self.was_overwritten = False

    def holds_for(self, tensor: Tensor) -> bool:
        """Whether the storage, which is that of `tensor`, still has those values. A watch also fires for some reads."""
        if self.watch.sees_change():
            self.watch = _C.WriteWatch([tensor], [])
            self.was_overwritten |= _C.checksum(tensor) != self.checksum
        return not self.was_overwritten

    def is_outdated(self) -> bool:
        """Whether it is known that no weight has these values any more."""
        return self.was_overwritten or bool(self.storage and self.storage.expired())
