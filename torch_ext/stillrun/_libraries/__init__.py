"""What `accelerate` knows of transformers, sentence-transformers and PEFT. It imports none of them."""

import inspect
from collections.abc import Iterator, Sequence
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import nn

from stillrun._support.call import Call

PROCESSORS = "_get_logits_processor"
REORDER = "_reorder_cache"
HOOKS_INSTALLED = "_output_capturing_hooks_installed"  # transformers adds those hooks when it first needs them.
CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")

# The methods of these libraries' base classes call no part of a model but through its entry points.
GENERIC = (
    "torch.",
    "peft.",
    "transformers.modeling_utils",
    "transformers.generation",
    "transformers.integrations",
    "transformers.utils",
)
STARS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def comes_from(thing: object, package: str, name: str = "") -> bool:
    """Whether it is an instance of a class of that package, and of that name if one is given."""
    return descends_from(type(thing), package, name)  # type: ignore[arg-type]


@cache
def descends_from(kind: type, package: str, name: str) -> bool:
    return any(base.__module__.partition(".")[0] == package and name in ("", base.__name__) for base in kind.__mro__)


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


def takes_dynamic_cache(model: Any) -> bool:
    return bool(model._supports_default_dynamic_cache())


def home_of(obj: object, method: str) -> str:
    """The module in which the method of its class stands."""
    return str(getattr(type(obj), method).__module__)


def pools_one_model(obj: object, models: Sequence[nn.Module]) -> bool:
    is_encoder = comes_from(obj, "sentence_transformers", "SentenceTransformer")
    return (
        is_encoder
        and len(models) == 1
        and models[0] is not obj
        and home_of(obj, "encode").startswith("sentence_transformers.")
    )


def encodes_sentences(_: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    """Of a call of `encode`, whose sixth argument says what it gives."""
    return bool(kwargs.get("output_value", args[5] if len(args) > 5 else "sentence_embedding") == "sentence_embedding")


def has_plain_generate(model: object) -> bool:
    return "generate" not in vars(model) and home_of(model, "generate") == "transformers.generation.utils"


def hides_its_cache(model: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Of a call of `generate`."""
    configs = model.generation_config, kwargs.get("generation_config"), *args[1:2]
    gives_all = kwargs.get("return_dict_in_generate") or any(getattr(x, "return_dict_in_generate", 0) for x in configs)
    return not (gives_all or kwargs.get("custom_generate") or cache_keyword(kwargs))


def entry_points(root: Any) -> list[nn.Module]:
    """The modules that are called from outside, and not just by their parent's `forward`.

    Those are the models of transformers within it, an encoder, and the parts that their other methods call.
    """
    found = [root, *(part for part in root.modules() if comes_from(part, "transformers", "PreTrainedModel"))]
    found += [part.get_encoder() for part in found if is_encoder_decoder(part) and hasattr(part, "generate")]
    return list(dict.fromkeys([*found, *(part for module in found for part in parts_called_apart(module))]))


def parts_called_apart(module: nn.Module) -> Iterator[nn.Module]:
    """Such as the towers of CLIP, which `get_text_features` calls. The names in a method's code tell."""
    methods = {
        name: inspect.unwrap(method).__code__
        for base in reversed(type(module).__mro__)
        if not base.__module__.startswith(GENERIC)
        for name, method in vars(base).items()
        if inspect.isfunction(method) and inspect.isfunction(inspect.unwrap(method)) and name != "forward"
    }
    pending = [code for name, code in methods.items() if not name.startswith(("_", "set_")) and takes_arguments(code)]
    names: set[str] = set()
    while pending:
        code = pending.pop()
        pending += [part for part in code.co_consts if isinstance(part, CodeType)]
        pending += [methods[name] for name in {*code.co_names} - names if name in methods]
        names.update(code.co_names)

    def named_within(parent: nn.Module) -> Iterator[nn.Module]:
        is_container = isinstance(parent, nn.ModuleList | nn.ModuleDict)
        for name, child in parent.named_children():
            if is_container or name in names:
                is_callable = type(child).forward is not nn.Module.forward and not isinstance(
                    child, torch.jit.ScriptModule
                )
                yield from [child] if is_callable and any(True for _ in child.parameters()) else []
                yield from named_within(child)

    return named_within(module)


def takes_arguments(method: CodeType) -> bool:
    return method.co_argcount + method.co_kwonlyargcount > 1 or bool(method.co_flags & STARS)


def cache_keyword(kwargs: dict[str, Any]) -> str | None:
    """That under which a call gives a cache of transformers, if it does."""
    for name in CACHE_KEYWORDS:
        if kwargs.get(name) is not None and comes_from(kwargs[name], "transformers", "Cache"):
            return name
    return None


def without_tokenizer(module: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`generate` takes one for its stop strings, and hands it on among the keywords that `forward` does not name."""
    if "tokenizer" not in kwargs or not comes_from(module, "transformers"):
        return kwargs
    is_named = "tokenizer" in inspect.unwrap(type(module).forward).__code__.co_varnames
    return kwargs if is_named else {name: value for name, value in kwargs.items() if name != "tokenizer"}


def check_calibration(obj: object, calibration: Sequence[Call]) -> None:
    """For an object that takes texts."""
    takes_texts = not isinstance(obj, nn.Module) or comes_from(obj, "sentence_transformers")
    if takes_texts and any(call.args and not call.tensors() for call in calibration):
        raise TypeError(
            "stillrun: calibration takes the arguments of the model's forward, and no texts. Tokenise them first, "
            'as in obj.tokenizer(texts, padding=True, return_tensors="pt")'
        )


def is_own_hook(hook: object) -> bool:
    """transformers collects hidden states by hooks, which a capture carries out."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")
