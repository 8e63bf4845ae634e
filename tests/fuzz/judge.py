"""Runs one program in stillrun and in eager."""

import contextlib
import functools
import typing
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode

import stillrun
from captures import COMPARED, through_accelerate, through_export
from eager import TOLERANCE, Args, Observer, assert_agree, assert_same, outcome, replicate
from fuzz.generator import SCOPE, Program, Weights, overlaps_itself

NOISE = 3e-6
TRIALS = 8

LOST_IN_SCRIPTING = "had a call set aside: scripting dropped a statement that matters"
ILL_CONDITIONED = "had a call set aside: its answer depends on rounding"


def script(program: Program) -> torch.jit.ScriptModule:
    """Builds the module directly: scripting needs a source file, and keeps every class it has seen."""
    builder = torch._C.ConcreteModuleTypeBuilder(torch.nn.Module)
    builder.add_attribute("training", torch._C.BoolType.get(), False, False)
    for name in program.weights:
        builder.add_attribute(name, torch._C.TensorType.get(), False, True)
    concrete_type = builder.build()
    module = torch._C._create_module_with_type(concrete_type.jit_type)
    module.setattr("training", False)
    for name, weight in program.weights.items():
        module.setattr(name, weight.clone())
    module._define(concrete_type, program.source, (SCOPE | {"List": typing.List}).get)  # noqa: UP006
    return torch.jit._recursive.wrap_cpp_module(module)


def interpret(program: Program) -> functools.partial[Any]:
    scope = dict(SCOPE)
    exec(program.source, scope)
    return functools.partial(scope["forward"], Weights(program.weights))


class Rounding(TorchFunctionMode):
    """Disturbs the result of each operator that rounds, as another order of arithmetic might."""

    EXACT = frozenset(
        {"clone", "contiguous", "to", "type_as", "cat", "stack", "reshape", "flatten", "flip", "zeros_like"}
        | {"full_like", "neg", "abs", "floor", "sign", "relu", "clamp", "where", "masked_fill", "tril", "__getitem__"}
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        rounds = isinstance(result, Tensor) and result.is_floating_point() and function.__name__ not in self.EXACT
        if rounds and result.numel() and result._base is None and not overlaps_itself(result):
            result.add_(torch.randn(result.shape) * NOISE * result.abs().nan_to_num(0.0, 0.0, 0.0).max())
        return result


def is_well_conditioned(eager: Callable[..., Any], args: Args) -> bool:
    """Whether eager itself gives the same answer under other rounding. A comparison or a `floor` may not."""

    def observe(seed: int, mode: Any) -> Any:
        copies = replicate(args)
        with mode:
            return outcome(eager, copies, seed), copies

    exact = observe(0, contextlib.nullcontext())
    try:
        for seed in range(TRIALS):
            assert_same(observe(seed, Rounding()), exact, floor=1.0)
    except AssertionError:
        return False
    return True


def lost_in_scripting(scripted: torch.jit.ScriptModule, eager: Callable[..., Any], args: Args) -> bool:
    """Whether TorchScript's own interpreter differs from eager, because scripting dropped code that it took for dead.

    It drops an unused result that would have raised, and a write through `type_as` or `dropout`, whose schemas do not
    say that they may return their argument.
    """
    try:
        with torch.jit.optimized_execution(False):
            assert_agree(scripted, eager, [args], may_raise=True, floor=1.0)
    except AssertionError:
        return True
    return False


def call_under(mode: str, fast: Callable[..., Any], eager: Callable[..., Any], calls: list[Args]) -> None:
    """A mode that leaves the operators as they are must give eager's answers. The others may raise."""
    if mode in ("observed", "function"):

        def call(*args: Any) -> Any:
            with Observer() if mode == "observed" else BaseTorchFunctionMode():
                return fast(*args)

        assert_agree(call, eager, calls, may_raise=True, floor=1.0)
    for args in replicate(calls) if mode in ("fake", "recorded") else []:
        with contextlib.suppress(Exception):
            if mode == "recorded":
                make_fx(lambda *given: fast(*given))(*args)
            else:
                with FakeTensorMode(allow_non_fake_inputs=True):
                    fast(*args)


class Module(torch.nn.Module):
    """The program as users write one."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.function = interpret(program).func
        for name, weight in program.weights.items():
            self.register_buffer(name, weight.clone())
        self.eval()

    def forward(self, *args: Any) -> Any:
        return self.function(self, *args)


def through_script(program: Program, calls: list[Args]) -> str:
    fast, eager = stillrun.compile(script(program), **program.options), interpret(program)
    call_under(program.mode, fast, eager, calls)
    assert_agree(fast, eager, calls, may_raise=True, floor=1.0)
    return COMPARED


CAPTURES: dict[str, Callable[[Program, list[Args]], str]] = {
    "script": through_script,
    "accelerate": lambda program, calls: through_accelerate(Module(program), calls, **program.options),
    "export": lambda program, calls: through_export(Module(program), calls, dynamic=True, **program.options),
}


# A double here often comes from floats, and carries their rounding.
@mock.patch.dict(TOLERANCE, {torch.float64: TOLERANCE[torch.float32]})
def judge(program: Program, capture: str) -> set[str]:
    """Raises AssertionError on a difference from eager. Gives the outcome, and why any calls were set aside."""
    eager = interpret(program)

    def excuse(args: Args) -> str | None:
        if capture == "script" and lost_in_scripting(script(program), eager, args):
            return LOST_IN_SCRIPTING
        return None if is_well_conditioned(eager, args) else ILL_CONDITIONED

    try:
        return {CAPTURES[capture](program, program.calls)}
    except AssertionError:
        excuses = [excuse(args) for args in program.calls]
        if not any(excuses):
            raise
    rest = [args for args, reason in zip(program.calls, excuses, strict=True) if reason is None]
    return set(filter(None, [*excuses, rest and CAPTURES[capture](program, rest)]))
