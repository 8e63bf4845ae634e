"""One call of `torch.export`, adjusted where its graph would not be what eager computes."""

import inspect
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental import _config as symbolic_config
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stillrun._compat.padding import zeros_at_the_padding
from stillrun._compat.quiet import muted_stderr
from stillrun._compat.recurrent import any_number_of_steps
from stillrun._compat.shortcuts import less_reasoning
from stillrun._compat.stand_ins import STAND_INS
from stillrun._fx.builder import UnsupportedError
from stillrun._fx.graph import named_arguments
from stillrun._fx.program import Export, nodes_of
from stillrun._support.call import Call
from stillrun._support.copies import copy_module


def export(
    module: nn.Module, example: Call, dynamic_shapes: Any, admits_size_one: bool
) -> tuple[Export, dict[str, int]]:
    """Also gives the containers among the arguments that the module edits, as `Conventions` has them."""
    subject = copy_module(module, lambda tensor: tensor)  # Export leaves fake tensors wherever the module keeps any.
    edits = Edits(subject)
    with (
        torch.no_grad(),
        zeros_at_the_padding(subject),
        symbolic_config.patch(backed_size_oblivious=admits_size_one),  # type: ignore[attr-defined]
        any_number_of_steps(),
        less_reasoning(),
        muted_stderr(),
    ):
        before = torch.default_generator.clone_state()
        with Respelling():
            program = torch.export.export(subject, *example, dynamic_shapes=dynamic_shapes)
        refuse_seeding(program, before)
        return Export(program, 0 if admits_size_one else 2), edits.places


def refuse_seeding(program: torch.export.ExportedProgram, before: torch.Generator) -> None:
    """The graph draws numbers, and making it has left the default generator just seeded."""
    seeded = torch.Generator().manual_seed(torch.initial_seed()).get_state()
    was_seeded = torch.equal(torch.get_rng_state(), seeded) and not torch.equal(before.get_state(), seeded)
    if was_seeded and any(map(draws, nodes_of(program))):
        torch.set_rng_state(before.get_state())
        raise UnsupportedError("stillrun: it calls torch.manual_seed, and an export sets no seed")


def draws(node: fx.Node) -> bool:
    given = named_arguments(node)
    is_idle = given.get("train") is False or ("query" in given and not given.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not is_idle


class Respelling(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return STAND_INS.get(func, func)(*args, **(kwargs or {}))


class Edits:
    """Export drops what a module does to the lists and dicts that it is given. So it is made to return those too."""

    def __init__(self, module: nn.Module) -> None:
        self.signature = inspect.signature(module.forward)
        self.before: dict[str, tuple[Any, list[Any], pytree.TreeSpec]] = {}
        self.places: dict[str, int] = {}
        module.register_forward_pre_hook(self.look, with_kwargs=True, prepend=True)
        module.register_forward_hook(self.add_to_result)

    def look(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = [one.name for one in self.signature.parameters.values() if one.kind <= one.POSITIONAL_OR_KEYWORD]
        given = dict(zip(names, args, strict=False)) | kwargs
        self.before = {name: (x, *pytree.tree_flatten(x)) for name, x in given.items() if isinstance(x, list | dict)}

    def add_to_result(self, _: nn.Module, args: tuple[Any, ...], result: Any) -> Any:
        results = [result]
        for name, (container, leaves, spec) in self.before.items():
            leaves_now, spec_now = pytree.tree_flatten(container)
            if spec_now != spec or list(map(id, leaves_now)) != list(map(id, leaves)):
                self.places[name] = 0 if container is result else len(results)
                results += [] if container is result else [container]
        return tuple(results) if len(results) > 1 else result
