"""Test the statistics and the gradient of the dropout mask."""

import pytest
import torch

from splatwear.ops.dropout import apply_dropout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_mask_is_seeded_independent_and_applied_to_gradient(dtype):
    ones = torch.ones(2, 16, 64, 64, dtype=dtype, requires_grad=True)
    torch.manual_seed(0)
    mask, gain = apply_dropout(ones, 0.1)
    next_mask, _ = apply_dropout(ones, 0.1)
    torch.manual_seed(0)
    assert torch.equal(apply_dropout(ones, 0.1)[0], mask)
    assert torch.equal(torch.autograd.grad(mask.sum(), ones)[0], mask)
    assert gain * mask.float().mean().item() == pytest.approx(1, abs=0.004)
    # Two independent masks are both zero with a probability of 0.1 squared.
    for other_mask in (next_mask, *(mask.roll(1, axis) for axis in range(4))):
        assert (mask + other_mask == 0).float().mean().item() == pytest.approx(0.01, abs=0.0015)
