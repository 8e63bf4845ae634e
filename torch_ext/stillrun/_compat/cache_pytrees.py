"""Registers the caches of transformers as pytrees, without which PyTorch can neither export nor load one."""

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch.utils import _pytree as pytree

from stillrun._compat.cache_formats import CACHES, OURS


@contextmanager
def caches_as_pytrees() -> Iterator[None]:
    """In our format, for an export. Whatever the process had registered comes back afterwards."""
    nodes = pytree.SUPPORTED_NODES
    formats = {getattr(sys.modules[CACHES], name): form for name, form in OURS.items() if CACHES in sys.modules}
    before = {kind: nodes[kind] for kind in formats if kind in nodes}
    try:
        for kind, (split, join) in formats.items():

            def flatten(cache: Any, split: Any = split) -> tuple[list[Any], Any]:
                pairs, context = split(cache)
                return [child for _, child in pairs], context

            nodes[kind] = pytree.NodeDef(kind, flatten, join, split)
        yield
    finally:
        for kind in formats:
            nodes.pop(kind, None)
        nodes.update(before)


def register_stored_class(name: str) -> None:
    """For `torch.export.load`, by the name in the file. The exporter's names have a colon after the module."""
    kind = pkgutil.resolve_name(name)  # Importing a class of outputs registers it.
    if kind not in pytree.SUPPORTED_NODES and ":" in name:
        import_module("transformers.exporters.exporter_dynamo").register_pytree_node(kind)
    elif kind not in pytree.SUPPORTED_NODES:
        import_module("transformers.integrations.executorch").register_dynamic_cache_export_support()
    if kind in pytree.SUPPORTED_SERIALIZED_TYPES:
        pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.setdefault(name, kind)
