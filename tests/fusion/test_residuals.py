"""What a product's epilogue stores for the norm after it."""

import torch
from harness import check, randn

import torchfuse


def test_a_16_bit_residual_is_not_stored_again_in_float32():
    def block(x, weight, residual):
        residual = residual + x @ weight.T
        wide = residual.float()
        return residual, (wide * wide.square().mean(-1, keepdim=True).rsqrt()).bfloat16()

    inputs = [randn(*shape, dtype=torch.bfloat16) for shape in [(4, 64), (96, 64), (4, 96)]]
    product, norm = torchfuse.explain(block)(*inputs).kernels
    assert len(product.results) == 1
    assert norm.operands == product.results
    check(block, *inputs, kernels=2)
