"""No time counts unless the answer is eager's."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

RTOL = 1e-3
ATOL = 1e-4  # as a share of the largest output


class WrongOutputError(Exception):
    pass


@dataclass(frozen=True)
class Failure:
    """Why a runner has no time."""

    status: Literal["missing", "wrong", "failed"]
    reason: str

    @staticmethod
    def of(error: Exception) -> "Failure":
        reason = " ".join(str(error).split())[:300]
        if isinstance(error, ModuleNotFoundError):
            return Failure("missing", reason)
        if isinstance(error, WrongOutputError):
            return Failure("wrong", reason)
        return Failure("failed", f"{type(error).__name__}: {reason}")


def check_output(output: Any, expected: Tensor) -> None:
    """The output is a tensor, or a list of one tensor or array, as the compiled peers return it."""
    (actual,) = output if isinstance(output, list) else [output]
    try:
        torch.testing.assert_close(
            torch.as_tensor(actual), expected, rtol=RTOL, atol=ATOL * float(expected.abs().max())
        )
    except AssertionError as difference:
        raise WrongOutputError(difference) from None
