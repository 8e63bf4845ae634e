"""Holds a new graph against eager, before it answers its first call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stillrun import _C
from stillrun._accelerate.graph import Graph, Watchers
from stillrun._accelerate.job import Job
from stillrun._capture.recording import Example, Recording, Refusal, dry_run, record
from stillrun._support.copies import clone_with_strides
from stillrun._support.errors import GuardError, NeedsEagerError, is_out_of_memory
from stillrun._support.messages import cause_of
from stillrun._trees.flat import Assembler, Flat, leaves_of
from stillrun._verify.compare import compare, rounding_error
from stillrun._verify.sensitivity import is_sensitive
from stillrun._weights.freed import Freed
from stillrun._weights.quantization import Quantization, report_error


class FailedInEager(Exception):
    """A call could not be recorded, and raises this one's cause in eager too."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal

    def __str__(self) -> str:
        return f"it raises {cause_of(self.__cause__ or self.refusal)}"


class Checker:
    """Records an example, and checks first the recording and then the graph that is built from it."""

    def __init__(self, job: Job, example: Example, quantization: Quantization, watchers: Watchers) -> None:
        self.job, self.example, self.quantization, self.watchers = job, example, quantization, watchers
        self.expected: list[Any] | None = None
        self.precision = "float32"  # of the recording
        self.is_eager_rounded = False

    def in_eager(self) -> list[Any]:
        job, example = self.job, self.example
        if in_eager := job.in_eager:
            return dry_run(example, lambda: in_eager(example.forward))
        return dry_run(example, example.run)

    def record(self, shows_numbers: bool = True) -> tuple[Recording, list[Tensor]]:
        """Code that cannot work with the numbers of a recording gets a second try, on plain ones."""
        try:
            return self.record_once(shows_numbers)
        except Refusal as refusal:
            if not refusal.is_for_numbers:
                raise
            self.run_eager(refusal)
            if not shows_numbers:
                raise
        return self.record(shows_numbers=False)

    def run_eager(self, refusal: Refusal) -> None:
        """If that fails too, the fault is the call's."""
        try:
            self.expected = self.expected or self.in_eager()
        except NeedsEagerError as error:
            raise Refusal(str(error), refusal.dependencies) from error
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise FailedInEager(refusal) from error

    def record_once(self, shows_numbers: bool) -> tuple[Recording, list[Tensor]]:
        recording, tensors, answer = record(self.example, shows_numbers)
        self.is_eager_rounded = self.quantization.precision != "float32" and any(isinstance(x, Freed) for x in tensors)
        has_halves = any(is_half(x) for x in (*tensors, *answer, *self.job.scratch))
        self.precision = (
            self.quantization.precision if self.is_eager_rounded else "bfloat16" if has_halves else "float32"
        )
        # Eager comes after the snapshot, so it shows an edit that another thread has made since the recording.
        self.watcher = self.watchers.of(self.example.module, recording.dependencies)
        self.snapshot, _ = self.watcher.current()
        self.run_eager(Refusal("it cannot be checked against eager", recording.dependencies))
        if difference := self.difference(answer, self.precision):
            raise Refusal(f"its recording differs from eager. {difference}", recording.dependencies, True)
        try:
            if self.job.vet:
                self.job.vet(recording)
        except NeedsEagerError as error:
            raise Refusal(str(error), recording.dependencies) from None
        return recording, tensors

    def check(self, graph: Graph, tensors: Sequence[Tensor]) -> None:
        """It runs on copies of what it writes. A rounded graph only has its error reported."""
        example, build = self.example, graph.executable.current(tensors)
        every = [*example.leaves, *tensors]
        for i in graph.recording.written:
            every[i] = clone_with_strides(every[i].detach())
        (copies := Assembler(every)).build(example.form)
        flat = Flat(copies.objects)
        flat.leaves, weights = every[: len(example.leaves)], every[len(example.leaves) :]
        try:
            outcome = _C.with_generator(example.generator.clone_state(), lambda: graph.call(build, flat, weights))
        except GuardError:
            raise NeedsEagerError("it takes another path when its sums are rounded in another order") from None
        answer, precision = list(leaves_of(outcome)), build.model._engine.precision()
        if self.quantization.precision == "float32":
            if difference := self.difference(answer, precision if precision != "float32" else self.precision):
                raise NeedsEagerError(f"its graph differs from eager. {difference}")
        elif self.job.is_real and not self.is_eager_rounded:
            report_error(build.model, self.quantization, rounding_error([answer], [self.expected]))

    def difference(self, answer: list[Any], precision: str) -> str:
        """Empty if rounding explains it."""
        difference = compare(answer, self.expected, "the result", precision)
        is_rounding = difference.is_tolerable or (difference.error < float("inf") and is_sensitive(self.in_eager))
        return "" if is_rounding else str(difference)


def is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize == 2
