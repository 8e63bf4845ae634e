"""The two ways to make a model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import IO, Any, Unpack

import torch

from stillrun import _C
from stillrun._compat import torchscript as jit
from stillrun._compat.quiet import quiet_torchscript
from stillrun._model import Model
from stillrun._model.files import ModelFile
from stillrun._model.layout import Layout
from stillrun._model.options import Options, settings_of, without_precision
from stillrun._support.call import Call, examples_of
from stillrun._support.errors import naming_lack_of_memory
from stillrun._verify.originals import is_plain_module
from stillrun._verify.sensitivity import check_kernels
from stillrun._weights.draft import Draft
from stillrun._weights.quantization import Quantization
from stillrun._weights.weight_set import WeightSet

GIVE_EXAMPLES = "Give example inputs, as in stillrun.compile(model, (x,)), and it is exported instead."


def compile(
    model: Any,
    /,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    calibration: Any = None,
    keep_float: str | Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Model:
    """Compile a module, an `ExportedProgram`, or a scripted or traced module or function.

    A plain module is exported on the examples, and then checked against them. `example_inputs` is a tuple of arguments,
    one tensor, or a mapping of keywords. Each dimension stays dynamic if the model allows, unless `dynamic_shapes` is
    given, as for `torch.export.export`. With no examples, the module is scripted.

    The result has its own copy of the weights, so later edits to the original do not reach it.

    `precision` is "bfloat16", "int8" or "int4" for the weights of products, convolutions and embeddings, and changes
    the answers, by `stats().error` on the examples. `calibration`, a list of real inputs as for `check`, makes it
    faster and finer. The modules whose names match a pattern of `keep_float` stay as they are.

    `linear="blas"` sends every matrix product to ATen's BLAS, and `winograd=False` keeps convolutions direct.
    `debug=True` poisons dead memory and checks guards between values, which is slow. `max_plans`, `max_plan_bytes` and
    `max_idle_arena_bytes` cap what is kept between calls.
    """
    settings = settings_of(options)
    quantization = Quantization.of(settings, calibration, keep_float)
    example = None
    if example_inputs is not None or example_kwargs is not None:
        args, kwargs = Call.of(() if example_inputs is None else example_inputs)
        example = Call(args, {**kwargs, **(example_kwargs or {})})
    with naming_lack_of_memory("compile the model"):
        draft = draft_of(model, example, dynamic_shapes, settings)
        fast = WeightSet(settings, quantization).build_and_measure(draft, [example] if example else examples_of(model))
        if example and not fast._engine.precision().startswith("int") and quantization.precision == "float32":
            check_kernels(fast, draft.reference(settings), example)
    return fast


def draft_of(model: Any, example: Call | None, dynamic_shapes: Any, settings: dict[str, str]) -> Draft:
    if isinstance(model, Model):
        raise TypeError("stillrun: the model is compiled already. For another copy of it, use copy.deepcopy")
    if example:
        if not is_plain_module(model):
            raise TypeError(f"stillrun: examples are for a plain nn.Module, but the model is a {type(model).__name__}")
        from stillrun._capture.exporting import capture_module  # here, since it takes seconds to import

        return capture_module(model, example, dynamic_shapes, settings)
    if dynamic_shapes is not None:
        raise TypeError("stillrun: dynamic_shapes needs example inputs")

    if is_plain_module(model):
        model = script(model)
    if isinstance(model, torch.jit.ScriptModule):
        return Draft(_C.Program.of_module(model._c))
    if isinstance(model, torch.jit.ScriptFunction):
        return Draft(_C.Program.of_function(model))
    if isinstance(model, torch.export.ExportedProgram):
        from stillrun._fx.program import Export, translate_exports

        return translate_exports([Export(model)], exact=settings.get("linear") == "blas")
    raise TypeError(
        "stillrun: compile takes an nn.Module, the result of torch.export.export, or a scripted or traced module or "
        f"function, but got {type(model).__name__}"
    )


def script(module: torch.nn.Module) -> Any:
    for name, part in module.named_modules():
        if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag) and part.max_norm is not None:
            raise RuntimeError(
                f"stillrun: cannot script {type(module).__name__}: TorchScript would ignore the max_norm of "
                f"'{name or type(part).__name__}'.\n{GIVE_EXAMPLES}"
            )
    try:
        with quiet_torchscript():
            return jit.script(module)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise RuntimeError(f"stillrun: cannot script {type(module).__name__}: {cause}\n{GIVE_EXAMPLES}") from error


def load(
    path: str | os.PathLike[str] | IO[bytes],
    *,
    mmap: bool = True,
    verify: bool = True,
    plain_results: bool = False,
    calibration: Any = None,
    keep_float: str | Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Model:
    """Open a file that `Model.save`, `torch.export.save` or `torch.jit.save` wrote, or read it from a file object.

    The content tells which, and any other file is refused with what it is and what to do.
    Each option of `compile` replaces that in the file, but weights that have been rounded keep their precision.
    Such a file is code, so load only what you trust.

    A file in format 2 is mapped unless `mmap=False`, and its weights' checksums are checked unless `verify=False`.
    With `plain_results=True`, a dict with the same fields stands for each result of a library's class, so
    that library is not imported.
    """
    settings = settings_of(options)
    quantization = Quantization.of(settings, calibration, keep_float)
    file = ModelFile.of(path)
    weights = WeightSet(settings, quantization)
    with naming_lack_of_memory(f"load {file.name}"):
        if file.is_export():
            program = file.read_export()
            draft = draft_of(program, None, None, settings)
            if plain_results and draft.layout:
                draft = replace(draft, layout=Layout.parse(draft.layout.as_text(), is_plain=True))
            return weights.build_and_measure(draft, examples_of(program))
        if not (quantization.calibration or quantization.keep_float):
            return Model(file.read_engine(settings, bool(mmap), bool(verify)), plain_results=plain_results)
        engine = file.read_engine(without_precision(settings), bool(mmap), bool(verify))
        return weights.build_and_measure(Draft.of(Model(engine, plain_results=plain_results)))
