"""A rule serves every overload of its name, also those on lists and numbers. Each must plan or decline, never fail."""

import random
from collections import defaultdict

import pytest
import torch

import stillrun
from eager import Raised, outcome, replicate
from stillrun import _C

TRIALS = 40


def tensors():
    shapes = [(), (3,), (3,), (3, 3), (3, 3), (2, 3, 3), (3, 3, 3, 3), (0, 3)]
    return [torch.ones(shape) for shape in shapes] + [
        torch.ones(3, dtype=t) for t in (torch.long, torch.bool, torch.cfloat)
    ]


def draw(kind, choose):
    """A value of that type. Raises KeyError for a type that has none here."""
    match kind.kind():
        case "OptionalType":
            return choose([None, draw(kind.getElementType(), choose)])
        case "ListType":
            return [draw(kind.getElementType(), choose) for _ in range(choose([0, 1, 1, 2]))]
        case "TensorType" | "VarType":
            return choose(tensors())
    numbers = {"IntType": [0, 1, 1, 2, 3, -1, 7], "FloatType": [0.0, 0.5, 2.0, 1e300], "ComplexType": [1 + 2j]}
    others = {
        "BoolType": [False, True],
        "StringType": ["none", "same", "floor"],
        "DeviceObjType": [torch.device("cpu")],
    }
    return choose((numbers | others | {"NumberType": [1, 2, 0.5, 1e300, 1 + 2j]})[kind.kind()])


def draw_argument(schema, argument, choose):
    if argument.name.endswith("dtype"):
        may_be_none = argument.type.kind() == "OptionalType" and schema.name != "aten::to"  # That one reads it anyway.
        return choose([3, 6, 7, *[None] * 3 * may_be_none])  # int32, float32, float64
    if argument.name in ("layout", "generator", "pin_memory", "memory_format") and argument.has_default_value():
        return argument.default_value
    return draw(argument.type, choose)


def calling(schema):
    """A function whose graph is one node of this very overload."""
    inputs = ", ".join(f"%a{i} : {ir_name(a.type)}" for i, a in enumerate(schema.arguments))
    results = ", ".join(f"%r{i} : {ir_name(r.type)}" for i, r in enumerate(schema.returns))
    names = ", ".join(f"%a{i}" for i in range(len(schema.arguments)))
    graph = torch._C.parse_ir(f"graph({inputs}):\n  {results} = {schema.name}({names})\n  return (%r0)")
    return torch._C._create_function_from_graph("forward", graph)


def ir_name(kind):
    match kind.kind():
        case "OptionalType":
            return ir_name(kind.getElementType()) + "?"
        case "ListType":
            return ir_name(kind.getElementType()) + "[]"
    return {"VarType": "Tensor", "NumberType": "Scalar"}.get(kind.kind(), str(kind))


def is_undefined(schema, args):
    """Whether the operator itself may end the process, or answer differently each time."""
    if schema.name.startswith("aten::_fft_"):  # These check no dimension, and read out of bounds.
        tensor, dims = args[:2]
        return len(set(dims) & set(range(tensor.dim()))) < len(dims)
    is_arithmetic = not any(isinstance(arg, torch.Tensor | list) for arg in args)
    return is_arithmetic and bool({0, 1 + 2j} & set(args))


def schemas_by_letter():
    """Those on dicts are left out: the rule for each is the operator itself."""
    groups, ruled = defaultdict(list), _C.operators()
    for schema in torch._C._jit_get_all_schemas():
        is_slow = schema.name.startswith(("aten::polygamma", "aten::special_"))
        is_left_out = is_slow or "Dict(" in str(schema) or any(argument.is_out for argument in schema.arguments)
        if schema.name in ruled and schema.returns and not is_left_out:
            groups[schema.name.partition("::")[2].lstrip("_")[0].lower()].append(schema)
    return groups


SCHEMAS = schemas_by_letter()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("letter", sorted(SCHEMAS))
def test_each_overload_raises_just_what_the_operator_raises(letter, record_property):
    faults, count = [], 0
    for schema in SCHEMAS[letter]:
        choose = random.Random(str(schema)).choice
        try:
            calls = [
                tuple(draw_argument(schema, argument, choose) for argument in schema.arguments) for _ in range(TRIALS)
            ]
            function = calling(schema)
            fast = stillrun.compile(function)
        except (KeyError, RuntimeError):
            continue
        for args in calls:
            if is_undefined(schema, args):
                continue
            count += 1
            copies = replicate(args)
            with torch.jit.optimized_execution(False), torch.inference_mode():  # Autograd words a few errors itself.
                want = outcome(function, copies, 0)
            got = outcome(fast, replicate(args), 0)
            is_same = isinstance(got, Raised) == isinstance(want, Raised)
            if not is_same or (isinstance(got, Raised) and got.message.partition(": ")[2][:40] not in want.message):
                faults.append(f"{schema} on {args}: {got}, where the operator gives {want}"[:900])
    assert count
    assert not faults, "\n".join(faults)
    record_property("overloads", {"calls": count})
