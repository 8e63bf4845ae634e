"""The one owner of packed weights, under `compile`, `accelerate` and the backend of `torch.compile`."""

import threading
import warnings
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

from torch import Tensor

from stillrun import _C
from stillrun._model import Model
from stillrun._support.call import Call
from stillrun._verify.compare import rounding_error
from stillrun._weights.calibration import Calibration, results
from stillrun._weights.draft import Draft
from stillrun._weights.freed import Freed
from stillrun._weights.memory import storage_of, with_unseen_writers
from stillrun._weights.quantization import Quantization, report_error
from stillrun._weights.record import Record


class WeightSet:
    """Packs each weight once, straight to its final format, for all the graphs that read it."""

    def __init__(self, settings: dict[str, str], quantization: Quantization) -> None:
        self.settings, self.quantization = settings, quantization
        self.lock = threading.RLock()
        self.records: WeakValueDictionary[int, Record] = WeakValueDictionary()  # by storage, while a graph uses it
        self.before_packing: Callable[[], None] = lambda: None  # The owner may load the weights, or calibrate.

    def build(self, draft: Draft, packed: Sequence[Tensor] = (), calibration: Sequence[Call] = ()) -> Model:
        """Makes a model. `packed` are those of the draft's tensors that stand for weights which are packed already."""
        precision = self.quantization.precision
        if precision == "float32":
            return draft.build(self.settings)
        original = draft.unrounded(self.settings) if calibration else None
        draft = Draft.of(original) if original else draft
        kept = [*packed, *(tensor for name, tensor in draft.names if self.quantization.keeps(name))]
        specs = [_C.QuantSpec(tensor, 32) for tensor in kept]
        if original:
            return Calibration(original, calibration).search(precision, specs)
        return draft.build(self.settings, specs)

    def build_and_measure(self, draft: Draft, examples: Sequence[Call] = ()) -> Model:
        """Makes a model that stands alone. Its error is measured on the examples, or else on the calibration."""
        quantization = self.quantization
        if quantization.precision == "float32":
            return self.build(draft)
        original = draft.unrounded(self.settings)
        is_guided = quantization.calibration or quantization.keep_float
        if is_guided and original._engine.precision() in ("int8", "int4"):
            raise ValueError(
                "stillrun: the weights have been rounded already. To calibrate, start from the original model"
            )
        draft = Draft.of(original)
        quantization.check_patterns(draft.names)
        model = self.build(draft, calibration=quantization.calibration)
        before, after = original._engine.narrowest_format(), model._engine.narrowest_format()
        if before == after != quantization.precision and not is_guided:
            message = f"stillrun: the model has no weight that can be rounded to {quantization.precision}"
            warnings.warn(message, stacklevel=3)
        error = rounding_error(results(model, examples), results(original, examples)) if examples else model._error
        if error is not None:
            report_error(model, quantization, error)
        return model

    def records_of(self, tensors: Sequence[Tensor]) -> list[Record | None]:
        """What is known of each tensor's present values. None for one that could change unseen."""
        unseen = with_unseen_writers([tensor for tensor in tensors if not isinstance(tensor, Freed)])
        return [None if id(tensor) in unseen else self.record_of(tensor) for tensor in tensors]

    def forget_packed(self) -> None:
        """So that all are rounded anew."""
        for record in list(self.records.values()):
            record.packed = record.packed if record.storage is None else None

    def packed_record(self, tensor: Tensor) -> Record | None:
        """That of the tensor's present values, if they have been packed."""
        record = self.records.get(storage_of(tensor))
        return record if record and record.packed and record.holds_for(tensor) else None

    def record_of(self, tensor: Tensor) -> Record:
        """The same record, for as long as the tensor's storage holds the same bytes."""
        if isinstance(tensor, Freed):
            return tensor.record_in(self)
        record = self.records.get(key := storage_of(tensor))
        if record is None or not record.holds_for(tensor):
            record = self.records[key] = Record(tensor)
        return record
