"""The comparison that the other tests rely on notices each kind of difference."""

import pytest
import torch

from eager import assert_agree, randn, replicate

REUSED = torch.empty(3, 4)


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (lambda x: x * 1.01, "values differ"),
        (lambda x: x * float("nan"), "values differ"),
        (lambda x: x.double(), "dtype"),
        (lambda x: x.clone()[None], "shape"),
        (lambda x: x.t().contiguous().t(), "strides"),
        (lambda x: [x.clone()], "gives a tensor"),
        (lambda x: x, "storage"),
        (lambda x: (x.clone(), x.zero_())[0], "args"),
        (lambda x: REUSED.copy_(x), "after the last call"),
        (lambda x: x[7], "eager succeeds"),
    ],
)
def test_a_wrong_clone_is_noticed(wrong, complaint):
    with pytest.raises(AssertionError, match=complaint):
        assert_agree(wrong, torch.clone, [randn((3, 4)), randn((3, 4))])


def test_a_missed_error_is_noticed():
    with pytest.raises(AssertionError, match="no error"):
        assert_agree(torch.clone, lambda x: x[7], [randn((3, 4))], may_raise=True)


def test_an_error_with_another_cause_is_noticed():
    with pytest.raises(AssertionError, match=r"raises RuntimeError: shape .* but eager raises RuntimeError: .*mat1"):
        assert_agree(lambda x: x.view(5), lambda x: x @ x, [randn((3, 4))], may_raise=True)


def test_replicas_keep_layout_and_sharing():
    base = torch.randn(4, 6)
    whole, part = replicate((base, base[1:, ::2]))
    assert (part.stride(), part.storage_offset()) == ((6, 2), 6)
    assert part.untyped_storage().data_ptr() == whole.data_ptr() != base.data_ptr()
