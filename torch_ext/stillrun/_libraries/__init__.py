"""What `accelerate` knows of transformers and sentence-transformers. It imports neither."""

from typing import Any

import torch
from torch import nn

PROCESSORS = "_get_logits_processor"


def comes_from(thing: object, package: str, name: str = "") -> bool:
    """Whether it is an instance of a class of that package, and of that name if one is given."""
    bases = type(thing).__mro__
    return any(base.__module__.partition(".")[0] == package and name in ("", base.__name__) for base in bases)


def models_in(obj: Any) -> list[nn.Module]:
    """The modules that do the object's work."""
    if comes_from(obj, "transformers", "Pipeline"):
        return [obj.model]
    if isinstance(obj, torch.jit.ScriptModule):
        raise TypeError("stillrun: accelerate takes a plain module. For a script or a compiled model, use compile")
    if not isinstance(obj, nn.Module):
        raise TypeError(
            "stillrun: accelerate takes an nn.Module, a pipeline of transformers, a SentenceTransformer or a "
            f"CrossEncoder, but got {type(obj).__name__}"
        )
    return (pretrained_within(obj) if comes_from(obj, "sentence_transformers") else []) or [obj]


def pretrained_within(module: nn.Module) -> list[nn.Module]:
    if comes_from(module, "transformers", "PreTrainedModel"):
        return [module]
    return list(dict.fromkeys(found for child in module.children() for found in pretrained_within(child)))


def is_encoder_decoder(module: nn.Module) -> bool:
    return comes_from(module, "transformers") and bool(
        getattr(getattr(module, "config", None), "is_encoder_decoder", 0)
    )


def entry_paths(root: Any) -> list[str]:
    """Of the modules that are called from outside. `generate` calls an encoder apart."""
    encoder = root.get_encoder() if is_encoder_decoder(root) and hasattr(root, "generate") else root
    return ["", *(path for path, module in root.named_modules() if path and module is encoder)]


def is_own_hook(hook: object) -> bool:
    """transformers collects hidden states by hooks, which a capture carries out."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def install_shortcuts(root: nn.Module) -> None:
    if comes_from(root, "transformers", "GenerationMixin"):
        from stillrun._compat.sampling import Processors

        vars(root)[PROCESSORS] = Processors(root)


def remove_shortcuts(root: nn.Module) -> None:
    vars(root).pop(PROCESSORS, None)
