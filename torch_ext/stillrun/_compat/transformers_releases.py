"""What differs between the releases of transformers, from 4.57 on."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from torch import Tensor

from stillrun._compat.threads import patched

OLDEST = (4, 57)


@cache
def objection() -> str:
    """Why the transformers that has been imported cannot be recorded, or nothing."""
    release = sys.modules["transformers"].__version__
    is_known = tuple(map(int, release.split(".")[:2])) >= OLDEST
    return "" if is_known else f"transformers {release} is too old. Upgrade it to {OLDEST[0]}.{OLDEST[1]} or later"


def start_layer(layer: Any, keys: Tensor, values: Tensor) -> None:
    """Marks a layer of a cache as filled. 4.57 takes only the keys for that."""
    layer.lazy_initialization(*[keys] if takes_keys_alone(type(layer).lazy_initialization) else [keys, values])


@cache
def takes_keys_alone(method: Callable[..., Any]) -> bool:
    return list(inspect.signature(method).parameters) == ["self", "key_states"]


class KeysOfFixedWidth:
    """Mixed into a layer of a cache. Some models of 4.57 ask it for the width of their mask by this name."""

    keys: Tensor

    def get_max_cache_shape(self) -> int:
        return self.keys.shape[2]


def by_broadcasting(_: object, mask_function: Callable[..., Tensor], bh_indices: bool = True) -> Callable[..., Tensor]:
    def mask(*indices: Tensor) -> Tensor:
        given = [x for x in indices if x is not None]
        spread = [x[(slice(None), *[None] * (len(given) - 1 - axis))] for axis, x in enumerate(given)]
        return mask_function(*indices[: -len(given)], *spread).expand([x.shape[0] for x in given])

    return mask


def always(*_: object, **__: object) -> bool:
    return True


# The library drops a mask that hides nothing, which would need a graph for each case. It spares tracers that, and each
# release has its own way to ask for one. 4.57 also makes its masks under vmap, which fixes their sizes.
MASK_PATCHES: dict[str, dict[str, Callable[..., Any]]] = {
    "transformers.masking_utils": {
        "is_tracing": always,
        "is_torchdynamo_compiling": always,
        "_vmap_for_bhqkv": by_broadcasting,
    },
    "transformers.modeling_attn_mask_utils": {"is_tracing": always, "is_torchdynamo_compiling": always},
}


@contextmanager
def masks_for_recording() -> Iterator[None]:
    with ExitStack() as stack:
        for module_name, patches in MASK_PATCHES.items():
            module = sys.modules.get(module_name)
            for name in patches.keys() & vars(module).keys() if module else ():
                stack.enter_context(patched(module, name, patches[name]))
        yield
