"""The ways to round each layer, with an estimate of the error that each leaves in its output.

The estimates take the errors of different inputs to be independent, so they need no product.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stillrun import _C
from stillrun._weights.statistics import Layer

GROUP = 128  # as without calibration
RUN = 32  # of nibbles

# How much of the inputs' spread from column to column is moved into the weights.
STRENGTHS = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Scheme:
    """One way to quantize the inputs of a family of layers."""

    factors: Tensor | None
    is_fixed: bool
    group: int
    error: float  # of the family's worst layer


class Family:
    """Layers that read the same inputs. If they quantize those alike, it is done once."""

    def __init__(self, layers: list[Layer], bits: int) -> None:
        self.layers, self.inputs, self.bits = layers, layers[0], bits
        self.size = sum(layer.values.numel() for layer in layers)
        self.squares = self.inputs.rows.square().mean(0)
        self.energies = [layer.values.float().square().sum((1, 3)).flatten() for layer in layers]
        smoothings = [(factors, self.weight_noise(factors)) for factors in (None, *map(self.factors, STRENGTHS))]
        # From the fastest to the finest. A convolution that chooses its scales as it runs gains little by that.
        kinds = [(True, 0)] if self.inputs.is_convolution else [(True, 0), (False, 0), (False, GROUP)]
        self.schemes = [
            min((self.scheme(*one, *kind) for one in smoothings), key=lambda scheme: scheme.error) for kind in kinds
        ]

    def factors(self, strength: float) -> Tensor:
        """No input is stretched for being small, as one that calibration saw asleep may wake."""
        inputs = self.inputs.high.maximum(-self.inputs.low)
        weights = torch.stack([layer.values.abs().amax((1, 3)).flatten() for layer in self.layers]).amax(0).float()
        inputs, weights = (
            x.clamp_min(x.median()).clamp_min(x.max() / 1000).clamp_min(1e-20) for x in (inputs, weights)
        )
        factors: Tensor = weights ** (1 - strength) / inputs**strength
        return factors / factors.median()

    def range_of(self, factors: Tensor | None) -> tuple[float, float]:
        scale = 1 if factors is None else factors
        return float((self.inputs.low * scale).min()), float((self.inputs.high * scale).max())

    def weight_noise(self, factors: Tensor | None) -> list[Tensor]:
        """For each layer, the variance that rounding its weights adds to all its outputs together."""
        factors = torch.ones_like(self.squares) if factors is None else factors
        noises = []
        for layer in self.layers:
            by_input = (layer.groups, 1, -1, 1)
            values = (layer.values / factors.view(by_input)).transpose(2, 3).flatten(2)
            squares = (self.squares * factors.square()).view(layer.groups, 1, -1).repeat(1, 1, layer.values.shape[3])
            if self.bits == 8:
                steps, squares = values.abs().amax(2) / 127, squares.sum(2)
            else:
                steps, squares = spans(in_groups(values, RUN)).squeeze(3) / 15, in_groups(squares, RUN).sum(3)
            noises.append((steps.square() * squares).sum() / 12)
        return noises

    def scheme(self, factors: Tensor | None, weight_noise: list[Tensor], is_fixed: bool, group: int) -> Scheme:
        width = len(self.squares)
        rows = in_groups(self.inputs.rows if factors is None else self.inputs.rows * factors, group or width)
        low, high = self.range_of(factors)
        steps = ((torch.tensor(high - low) if is_fixed else spans(rows)) / 255).clamp_min(1e-30)
        noise = ((rows / steps).round() * steps - rows).square().mean(0).flatten()[:width]
        noise = noise if factors is None else noise / factors.square()
        shares = [
            (own + noise @ energy) / (self.squares @ energy).clamp_min(1e-30)
            for own, energy in zip(weight_noise, self.energies, strict=True)
        ]
        return Scheme(factors, is_fixed, group, float(torch.stack(shares).max().sqrt()))

    def specs(self, limit: float, is_spared: bool = False) -> Iterator[_C.QuantSpec]:
        """By the fastest scheme within the limit of error, or else the finest. A spared one goes up a precision."""
        scheme = next((scheme for scheme in self.schemes if scheme.error <= limit), self.schemes[-1])
        bits = {4: 8, 8: 32}[self.bits] if is_spared else self.bits
        limits = self.range_of(scheme.factors) if scheme.is_fixed else (0.0, 0.0)
        means = self.inputs.total / self.inputs.count
        for layer in self.layers:
            yield _C.QuantSpec(layer.weight, bits, layer.axis, "quantized", scheme.group, limits, scheme.factors, means)


def in_groups(values: Tensor, size: int) -> Tensor:
    return torch.unflatten(F.pad(values, (0, -values.shape[-1] % size)), -1, (-1, size))


def spans(groups: Tensor) -> Tensor:
    return groups.amax(-1, keepdim=True).clamp_min(0) - groups.amin(-1, keepdim=True).clamp_max(0)


def families_of(layers: Sequence[Layer], bits: int) -> list[Family]:
    alike = defaultdict(list)
    for layer in layers:
        alike[layer.is_convolution, layer.count, *layer.total.tolist()].append(layer)
    return [Family(members, bits) for members in alike.values()]
