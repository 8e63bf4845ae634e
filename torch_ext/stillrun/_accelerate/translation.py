"""Makes the program of a recording. It takes one tuple: the call's leaves, and the weights that are read in place."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn

from stillrun._fx.builder import Builder, example_of, type_of
from stillrun._fx.graph import translate
from stillrun._fx.quantized import with_plain_layers
from stillrun._weights.draft import Draft


def draft_of(
    module: fx.GraphModule,
    root: nn.Module,
    settings: Mapping[str, str],
    tensors: Sequence[Tensor],
    constants: Mapping[int, Tensor],
) -> Draft:
    """`tensors` are its weights, which are named as in `root`. Those in `constants` become what stands there."""
    builder, placeholders = Builder(), module.graph.find_nodes(op="placeholder")
    first = len(placeholders) - len(tensors)
    held = {placeholders[first + i].name: tensor for i, tensor in constants.items()}
    given = [node for node in placeholders if node.name not in held]
    whole = builder.parameter("tensors", f"Tuple[{', '.join(type_of(example_of(x)) for x in given) or '()'}]")
    values: dict[str, Any] = dict(zip((x.name for x in given), builder.call("prim::TupleUnpack", whole), strict=True))
    module = with_plain_layers(builder, module, held)
    inputs = [
        values.get(node.name) or builder.value(held[node.name] if node.users else None)
        for node in module.graph.find_nodes(op="placeholder")
    ]
    by_source = {id(tensors[i]): tensor for i, tensor in constants.items()}
    for name, tensor in named_tensors(root).items():
        builder.add_name(by_source.get(id(tensor)), name)
    return replace(builder.finish(builder.tuple_of(translate(builder, module, inputs))), defaults=settings)


def named_tensors(root: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, under every name that each has."""
    return dict(root.named_parameters(remove_duplicate=False)) | dict(root.named_buffers(remove_duplicate=False))
