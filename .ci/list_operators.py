"""Prints docs/operators.md from the registry of the built package: python .ci/list_operators.py > docs/operators.md"""

import textwrap

import torch

import stillrun._C

INTRODUCTION = """# Operators

<!-- Generated: python .ci/list_operators.py > docs/operators.md -->

Every operator runs. The lists say how fast it can be: each operator stands under the best tier that it reaches.
A call with unusual arguments may drop to a later tier, and `explain` gives the reason.
Names are those of `aten::`, and `(_)` marks an operator whose in-place form is covered too. An overload that writes
to `out=` always falls back. [Extending](extending.md) shows how to add an operator."""

SECTIONS = {
    "planning": """## Free: decided while planning

Views, sizes, containers and tensors made from a shape leave nothing to run. A `reshape` or `flatten` that the strides
do not allow is one copy.""",
    "kernel": """## Tier 1: our kernels

These compute in float32, and copy any dtype. They also serve a model whose weights are
[halves](precision.md#models-that-come-reduced). Pointwise operators fuse with each other and into products. Pointwise
operators, sums and means of other dtypes drop to tier 2, as do products in float64 and those for which BLAS is
faster.""",
    "aten": """## Tier 2: ATen, into the arena

ATen computes these without ending the plan. Pointwise operators write straight into planned memory. For the others,
planning runs the operator once to learn its shapes, and each call copies its results. Most calls that tier 1 declines
come here too. Those fall back that write in place, draw random numbers or have a shape that depends on data, and so do
declined calls of batch and instance norms, attention, recurrent layers and `embedding_bag`, among others.""",
}

FALLBACK = """## Tier 3: the fallback

Any other operator, custom ones included, is called boxed between two plans, and allocates its results. One without
side effects whose inputs are all constants or shapes is computed while planning instead."""


def exists(name: str) -> bool:
    """The registry also holds the in-place name of each pointwise operator, whether or not PyTorch has that form."""
    return name.startswith("prim::") or bool(torch._C._jit_get_schemas_for_operator(name))


def in_place(name: str) -> str:
    return f"__i{name[2:]}" if name.startswith("__") else f"{name}_"


def listing(names: set[str]) -> str:
    separate = names - {in_place(name) for name in names}
    entries = [f"`{name}(_)`" if in_place(name) in names else f"`{name}`" for name in sorted(separate)]
    return textwrap.fill(", ".join(entries), width=120)


def page(tiers: dict[str, str]) -> str:
    names: dict[str, set[str]] = {tier: set() for tier in SECTIONS}
    for name in filter(exists, tiers):
        names[tiers[name]].add(name.removeprefix("aten::"))
    sections = [f"{text}\n\n{listing(names[tier])}" for tier, text in SECTIONS.items()]
    return "\n\n".join([INTRODUCTION, *sections, FALLBACK])


if __name__ == "__main__":
    print(page(stillrun._C.operators()))
