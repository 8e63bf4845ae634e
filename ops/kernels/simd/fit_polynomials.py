"""Prints the coefficients in math.h, lowest power first, with the largest weighted error of each fit."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Function = Callable[[NDArray[np.float64]], NDArray[np.float64]]
erfc = np.vectorize(math.erfc)


def fit(name: str, target: Function, weight: Function, low: float, high: float, terms: int) -> None:
    """Minimises the largest weighted error by Lawson's iteration, rounding one coefficient at a time to float32."""
    x = low + (high - low) * (1 - np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)) / 2
    basis = np.vander(x, terms, increasing=True) * weight(x)[:, None]
    rest = target(x) * weight(x)
    coefficients = []
    for first in range(terms):
        share = np.ones_like(x)
        for _ in range(200):
            root = np.sqrt(share)
            solution = np.linalg.lstsq(basis[:, first:] * root[:, None], rest * root, rcond=None)[0]
            share *= np.abs(basis[:, first:] @ solution - rest)
            share /= share.sum()
        coefficients.append(np.float32(solution[0]))
        rest = rest - basis[:, first] * float(coefficients[-1])
    print(f"{name} ({np.abs(rest).max():.1e}):", ", ".join(f"{c!s}F" for c in coefficients))


def normal_tail(t: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(erfc(t / math.sqrt(2)) / 2)


def main() -> None:
    half = math.log(2) / 2 + 1e-4
    fit("exp", lambda r: np.expm1(r) / r, lambda r: np.abs(r) / np.exp(r), -half, half, 5)
    fit("exp2", lambda r: (2**r - 1) / r, lambda r: np.abs(r) / 2**r, -0.5, 0.5, 5)
    fit("expm1", lambda r: (np.expm1(r) - r) / r**2, lambda r: r**2 / np.abs(np.expm1(r)), -half, half, 5)
    low, high = math.sqrt(0.5) - 1, math.sqrt(2) - 1
    fit("log1p", lambda f: (np.log1p(f) - f) / f**2, lambda f: f**2 / np.abs(np.log1p(f)), low, high, 8)
    fit("erf", lambda t: np.log(erfc(t)) / t + 1, lambda t: t * erfc(t) / (1 - erfc(t)), 0, 4, 9)
    fit("normal_tail", lambda t: (np.log2(normal_tail(t)) + 1) / t, lambda t: t * normal_tail(t), 0, 5.5, 7)


if __name__ == "__main__":
    main()
