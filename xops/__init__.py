"""Fused CUDA kernels for the hot path of a transformer, as PyTorch ops."""

from xops.functional.explain import explain
from xops.functional.gated_mlp import geglu, swiglu, swiglu_packed
from xops.functional.gated_mul import gelu_mul, silu_mul
from xops.functional.operand_sum import gemm_fused_operand_sum
from xops.nn.swiglu import SwiGLU

__all__ = [
    "SwiGLU",
    "explain",
    "geglu",
    "gelu_mul",
    "gemm_fused_operand_sum",
    "silu_mul",
    "swiglu",
    "swiglu_packed",
]
