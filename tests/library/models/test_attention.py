import pytest
import torch

from tutorial_code import attention_mask, fused_attention, reference_attention

either = pytest.mark.parametrize("attention", [reference_attention, fused_attention])


@either
def test_a_query_that_sees_no_key(attention):
    mask = (torch.ones(3, 3).tril().bool() & torch.tensor([False, False, True]))[None, None]
    q, k, v = torch.randn(3, 1, 1, 3, 4)
    assert attention(q, k, v, mask, 1.0).isfinite().all()


@either
def test_more_keys_than_queries(attention):
    mask, v = (
        attention_mask(torch.tensor([[3, 4]]), cached=True),
        torch.arange(5.0).view(1, 1, 5, 1),
    )
    out = attention(torch.zeros(1, 1, 2, 1), v, v, mask, 1.0)
    assert out.flatten().tolist() == pytest.approx([1.5, 2])


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("mask_heads", [1, 6])
def test_fused_equals_the_reference(queries, mask_heads):
    q, (k, v) = torch.randn(2, 6, queries, 8), torch.randn(2, 2, 2, 5, 8)
    mask = torch.rand(2, mask_heads, queries, 5) < 0.7
    torch.testing.assert_close(
        fused_attention(q, k, v, mask, 0.3), reference_attention(q, k, v, mask, 0.3)
    )


def test_pads_do_not_use_up_a_window():
    mask = attention_mask(torch.tensor([[0, 1, -1, 2]]), cached=False, window=2)[0, 0].int()
    assert mask[[0, 1, 3]].tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 0, 1]]
    assert mask[2].any()
