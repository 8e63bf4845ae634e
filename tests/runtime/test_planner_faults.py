"""The planner keeps nothing that may change, and remembers only a decline as a fallback."""

import pytest
import torch

import stillrun
from eager import check, define, kernels, randn
from processes import run_script


@pytest.mark.parametrize("use", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("edit", ["axes[0] = 1", "axes.append(1)", "axes.insert(0, 1)"])
def test_an_operator_sees_its_list_as_it_was(use, edit):
    source = f"""
def forward(x):
    axes = [0]
    first = x.double().{use}(axes)
    {edit}
    return first, x.double().{use}(axes)
"""
    assert not check(define(source), [randn((4, 4)), randn((3, 3))]).explain(*randn((4, 4))).fallback_ops


def test_an_index_sees_its_list_of_positions_as_it_was():
    def pick(x):
        positions: list[torch.Tensor | None] = [torch.arange(2)]
        first = torch.ops.aten.index(x, positions)
        positions[0] = torch.arange(2) + 2
        return first, torch.ops.aten.index(x, positions)

    assert kernels(check(pick, [randn((4, 3))]).explain(*randn((4, 3)))) == ["index", "index"]


@pytest.mark.parametrize("linear", ["auto", "blas"])
@pytest.mark.parametrize("alpha", ["1e-25", "-1e-21", "1e21", "0.5"])
@pytest.mark.parametrize("form", ["t - {}", "t + {}", "{} - t", "torch.add(t, {}, alpha=-1)"])
def test_a_fusion_that_gives_up_leaves_no_trace(form, alpha, linear):
    result = form.format(f"torch.addmm(a @ a, x, a, alpha={alpha})")
    check(define(f"def forward(x, a):\n    t = x.tanh()\n    return {result}"), [randn((4, 4), (4, 4))], linear=linear)


def test_a_rule_that_declines_late_leaves_no_step():
    fast = stillrun.compile(define("def forward(x):\n    return x.lgamma_()")[0])
    overlapping = torch.ones(8).as_strided([2, 3], [2, 1])
    assert kernels(fast.explain(overlapping)) == ["fallback"]


def test_a_lack_of_memory_while_planning_is_not_kept_as_a_fallback():
    run_script("""
        from eager import define
        script, eager = define("def forward(x): return x + torch.ones([x.size(0), 1 << 20])[:, 0]")
        fast, x = stillrun.compile(script), torch.ones(3)
        fast(x[:1])
        with pytest.raises(RuntimeError, match="allocate memory"), spare_memory(4):
            fast(x)
        assert fast.stats().plans == 1
        assert torch.equal(fast(x), eager(x)) and not fast.explain(x).fallback_ops
    """)


def register(namespace, factor, schema="scale(Tensor x) -> Tensor"):
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(schema)
    library.impl("scale", lambda x, *_: x * factor, "CompositeExplicitAutograd")
    return library


def test_a_custom_operator_is_found_by_its_name_on_each_call():
    library, x = register("first", 2), torch.ones(3)
    fast = stillrun.compile(define("def forward(x):\n    return torch.ops.first.scale(x + 1)")[0])
    assert fast(x).tolist() == [4] * 3
    library._destroy()
    unrelated = register("second", 100)
    with pytest.raises(RuntimeError, match="first::scale, which is no longer registered"):
        fast(x)
    library = register("first", 3, "scale(Tensor x, int n) -> Tensor")
    with pytest.raises(RuntimeError, match="has since become"):
        fast(x)
    library._destroy()
    library = register("first", 3)
    assert fast(x).tolist() == [6] * 3
    assert fast.explain(torch.ones(2)).fallback_ops == ["first::scale"]
    library._destroy()
    unrelated._destroy()
