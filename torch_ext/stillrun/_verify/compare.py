"""How far a compiled model's answers lie from those of its original."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stillrun._trees import leaves, leaves_with_paths

# Relative, by the bytes of a real number. The absolute tolerance is a tenth of that, times the largest expected value.
TOLERANCES = {1: 0.25, 2: 4e-2, 4: 1e-3, 8: 1e-8}

# By the precision of a model's weights: a `rounding_error` above this is a sign of trouble.
USUAL_ERRORS = {"float16": 0.03, "bfloat16": 0.03, "int8": 0.15, "int4": 0.5}

# Eager rounds after every operator of a half-precision module, and may itself be this far from the exact answer.
HALF_EAGER_ERROR = 0.1

# Fewer numbers may all be near zero by chance, so their own norm says little.
FEWEST_ALONE = 32

BLOCK = 1 << 16  # elements


@dataclass(frozen=True)
class Difference:
    """The place where two answers differ most, as a share of what rounding allows there."""

    place: str = ""
    got: str = ""
    expected: str = ""
    error: float = 0.0  # infinite for another shape, dtype or kind
    tolerance: float = 0.0

    @property
    def is_tolerable(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        if not self.error:
            return "The answers are identical."
        size = f": an error of {self.error:.3g}, where {self.tolerance:.3g} is allowed" * math.isfinite(self.error)
        expected = f" and expected {self.expected}" * bool(self.expected)
        return f"At {self.place}, got {self.got}{expected}{size}."


def worst(differences: Iterable[Difference]) -> Difference:
    def severity(difference: Difference) -> float:
        return difference.error / difference.tolerance if difference.tolerance else math.inf if difference.error else 0

    return max(differences, key=severity, default=Difference())


def blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Of tensors of one shape, so that comparing them takes little memory."""
    return zip(*(x.reshape(-1).split(BLOCK) for x in tensors), strict=True)


def widened(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def sizes_of(values: Tensor) -> Tensor:
    """0 for what is not finite."""
    return widened(values).abs().nan_to_num_(0, 0)


def errors_of(got: Tensor, expected: Tensor) -> Tensor:
    same = (got == expected) | (got.isnan() & expected.isnan())
    return (widened(got) - widened(expected)).abs().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def relative_error(got: Any, expected: Any) -> float:
    """The norm of the difference of all floating tensors, over that of the expected ones. Masks do not count."""
    differences, norms = 0.0, 0.0
    for ours, theirs in zip(leaves(got), leaves(expected), strict=False):
        if isinstance(theirs, Tensor) and (theirs.is_floating_point() or theirs.is_complex()) and theirs.numel():
            if describe(ours) != describe(theirs):
                return math.inf
            scale = scale_of(theirs.to_dense())
            for our_block, their_block in blocks(ours.to_dense(), theirs.to_dense()):
                sizes = sizes_of(their_block)
                differences += float(errors_of(our_block, their_block).square().sum())
                norms += float(sizes.masked_fill_(sizes > scale, 0).square().sum())
    return math.sqrt(differences / norms) if norms else math.inf if differences else 0.0


def as_tensors(answer: Any) -> list[Any]:
    return [torch.tensor(x) if isinstance(x, int | float) else x for x in leaves(answer)]


def rounding_error(got: Sequence[Any], expected: Sequence[Any]) -> float:
    """Over the answers to some calls: the largest of all results together and of each alone, which a larger one would
    hide. Rounding can change a rank or a class, so integers count by the share that differ."""
    got, expected = (list(map(as_tensors, answers)) for answers in (got, expected))
    errors = [relative_error(got, expected)]
    for ours, theirs in zip(zip(*got, strict=False), zip(*expected, strict=False), strict=False):
        if not all(isinstance(x, Tensor) for x in theirs) or not (count := sum(x.numel() for x in theirs)):
            continue
        if not (theirs[0].is_floating_point() or theirs[0].is_complex()):
            pairs = zip(ours, theirs, strict=True)
            errors.append(
                sum(int((a != b).sum()) if describe(a) == describe(b) else b.numel() for a, b in pairs) / count
            )
        elif count >= FEWEST_ALONE:
            errors.append(relative_error(ours, theirs))
    return max(errors)


def compare_by_norm(got: Any, expected: Any, place: str, precision: str) -> Difference:
    """For narrow weights."""
    ours, theirs = as_tensors(got), as_tensors(expected)
    if list(map(describe, ours)) != list(map(describe, theirs)):
        return compare(got, expected, place)
    tolerance = USUAL_ERRORS[precision]
    if any(isinstance(x, Tensor) and x.is_floating_point() and x.element_size() == 2 for x in theirs):
        tolerance = max(tolerance, HALF_EAGER_ERROR)
    error = rounding_error([got], [expected])
    return Difference(place, f"an answer at {precision}", "", error, tolerance)


def compare(got: Any, expected: Any, place: str, precision: str = "float32") -> Difference:
    if precision != "float32":
        return compare_by_norm(got, expected, place, precision)
    ours, theirs = ({pytree.keystr(path): x for path, x in leaves_with_paths(y)} for y in (got, expected))
    if ours.keys() != theirs.keys():
        return Difference(place, f"the parts {list(ours)}", f"{list(theirs)}", math.inf)
    return worst(compare_leaves(ours[path], theirs[path], place + path) for path in theirs)


def compare_leaves(got: Any, expected: Any, place: str) -> Difference:
    if isinstance(got, float) and isinstance(expected, float):
        got, expected = torch.tensor(got), torch.tensor(expected)
    if describe(got) != describe(expected):
        return Difference(place, describe(got), describe(expected), math.inf)
    if not isinstance(expected, Tensor) or expected.numel() == 0:
        return Difference()

    got, expected = (x.dequantize() if x.is_quantized else x.to_dense() for x in (got, expected))
    rounds = expected.is_floating_point() or expected.is_complex()
    relative = TOLERANCES[expected.real.element_size()] if rounds else 0.0
    floor = scale_of(expected) / 10 if rounds else 0.0

    def worst_in(number: int, ours: Tensor, theirs: Tensor) -> Difference:
        errors = errors_of(ours, theirs) if rounds else errors_of(ours, theirs).clamp_min(1) * (ours != theirs)
        tolerances = relative * (sizes_of(theirs) + floor)
        at = int((errors / tolerances.clamp_min(1e-30)).argmax())
        index = [(number * BLOCK + at) // math.prod(got.shape[i + 1 :]) % size for i, size in enumerate(got.shape)]
        given, wanted = (f"{x[at].item():.7g}" if rounds else str(x[at].item()) for x in (ours, theirs))
        return Difference(place + str(index or ""), given, wanted, float(errors[at]), float(tolerances[at]))

    return worst(worst_in(number, *pair) for number, pair in enumerate(blocks(got, expected)))


def scale_of(values: Tensor) -> float:
    """The largest size, unless it stands so far above all the rest that it is a mask's value, such as -1e9."""
    largest = max(float(sizes_of(block).max()) for (block,) in blocks(values))
    if largest < 1e4:
        return largest
    below, above = 0.0, largest  # The sizes on either side of a thousandth of the largest.
    for (block,) in blocks(values):
        is_large = (sizes := sizes_of(block)) > largest / 1000
        below = max(below, float(sizes.masked_fill(is_large, 0).max()))
        above = min(above, float(sizes.masked_fill(~is_large, largest).min()))
    return below if below > 0 and above >= 0.9 * largest else largest


def describe(leaf: Any) -> str:
    """All that must be the same exactly. An object with no value to show counts by its class."""
    if isinstance(leaf, Tensor):
        return f"{leaf.dtype}{list(leaf.shape)}"
    return type(leaf).__name__ if repr(leaf) == object.__repr__(leaf) else repr(leaf)
