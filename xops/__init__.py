"""Fused CUDA kernels for the hot path of a transformer, as PyTorch ops."""

from xops.functional.cross_entropy import linear_cross_entropy
from xops.functional.experts import moe_swiglu
from xops.functional.explain import explain
from xops.functional.gated_mlp import geglu, swiglu, swiglu_packed
from xops.functional.gated_mul import gelu_mul, silu_mul
from xops.functional.layers import LoRA
from xops.functional.log_probs import LogProbs, linear_log_probs
from xops.functional.lora import lora_geglu, lora_linear, lora_qkv, lora_swiglu
from xops.functional.operand_sum import gemm_fused_operand_sum
from xops.functional.rms_norm import rms_norm
from xops.functional.rope import rope
from xops.nn.rms_norm import RMSNorm
from xops.nn.swiglu import SwiGLU
from xops.patching.config import PatchConfig
from xops.patching.patch import patch, report, unpatch

__all__ = [
    "LoRA",
    "LogProbs",
    "PatchConfig",
    "RMSNorm",
    "SwiGLU",
    "explain",
    "geglu",
    "gelu_mul",
    "gemm_fused_operand_sum",
    "linear_cross_entropy",
    "linear_log_probs",
    "lora_geglu",
    "lora_linear",
    "lora_qkv",
    "lora_swiglu",
    "moe_swiglu",
    "patch",
    "report",
    "rms_norm",
    "rope",
    "silu_mul",
    "swiglu",
    "swiglu_packed",
    "unpatch",
]
