"""Holds a module against eager through the two captures that most users take: an export, and `accelerate`.

Either may refuse what it cannot capture. Each function gives the outcome in a few words, for a tally, and raises on a
wrong answer. It also raises if the capture's own check has found one, since that hides a fault behind a refusal.
"""

import copy
import re

import torch

import stillrun
from eager import Raised, assert_agree, outcome, replicate
from stillrun._support.errors import GuardError

COMPARED = "compared"
OUR_FAULT = "differs from|a bug|has no graph|graph has failed|no translation|no graph that is recorded"


def in_short(reason):
    assert not re.search(OUR_FAULT, reason), reason
    return "refused: " + re.sub(r"\d+", "N", reason.partition("\n")[0])[:70]


def through_accelerate(module, calls, **options):
    fast = stillrun.accelerate(copy.deepcopy(module), **options)
    assert_agree(fast, copy.deepcopy(module), calls, may_raise=True, floor=1.0)
    status = stillrun.status(fast)
    refusals = [in_short(one.reason) for one in status.eager]
    if any(graph.model.stats().calls > 1 for graph in status.graphs):  # Its check is the first.
        return COMPARED
    return next(iter(refusals), "eager raises")


def through_export(module, calls, *, dynamic, **options):
    """On the first call. The others count where its guards admit them."""
    example = replicate(calls[0])
    if isinstance(outcome(copy.deepcopy(module), replicate(example), 0), Raised):
        return "eager raises"
    if dynamic:
        try:
            fast = stillrun.compile(module, example, **options)
        except RuntimeError as error:
            return in_short(str(error).removeprefix("stillrun: cannot capture "))
    else:
        try:
            program = torch.export.export(module, example)
        except Exception:
            return "PyTorch cannot export it"
        fast = stillrun.compile(program, **options)
    admitted = [calls[0], *(args for args in calls[1:] if admits(fast, args))]
    assert_agree(fast, copy.deepcopy(module), admitted, may_raise=True, floor=1.0)
    return COMPARED


def admits(fast, args):
    result = outcome(copy.deepcopy(fast), replicate(args), 0)
    return not (isinstance(result, Raised) and result.message.startswith(f"{GuardError.__name__}: "))
