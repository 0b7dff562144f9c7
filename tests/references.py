"""The plain PyTorch that defines what is right, and xops under the same signatures."""

import torch
import torch.nn.functional as F

import xops


def eager_swiglu(x, w1, w2, w3, b1=None, b2=None, b3=None, act=F.silu):
    return F.linear(act(F.linear(x, w1, b1)) * F.linear(x, w2, b2), w3, b3)


def eager_packed(x, w12, w3, b12=None, b3=None):
    b1, b2 = (None, None) if b12 is None else b12.reshape(2, -1)
    return eager_swiglu(x, *w12.reshape(2, -1, x.shape[-1]), w3, b1, b2, b3)


def eager_silu_mul(gate, up=None, act=F.silu):
    if up is None:
        gate, up = gate.chunk(2, -1)
    return act(gate) * up


def eager_operand_sum(a, b):
    product = a @ b
    return product, a.to(product.dtype).sum(1, dtype=product.dtype)


def qkv(x, *parameters):
    return xops.lora_qkv(x, parameters[:3], [None] * 3, parameters[3:])


def eager_qkv(x, *parameters):
    return [F.linear(x, w, b) for w, b in zip(parameters[:3], parameters[3:], strict=True)]


def widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def fused_norm(x, weight, residual=None, eps=1e-6, offset=0.0):
    return xops.rms_norm(x, weight, eps, offset=offset, residual=residual)


def eager_norm(x, weight, residual=None, eps=1e-6, offset=0.0):
    total = x if residual is None else x + residual
    wide = widen(total)
    y = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    y = (y if weight is None else y * (offset + widen(weight))).to(total.dtype)
    return y if residual is None else (y, total)


def eager_rope(q, k, cos, sin, interleaved=False):
    rotary = cos.shape[-1]
    columns = torch.arange(rotary, device=q.device)
    partners = columns ^ 1 if interleaved else (columns + rotary // 2) % max(1, rotary)

    def rotate(x):
        turned = torch.where(columns < partners, -x[..., partners], x[..., partners])
        rotated = x[..., :rotary] * cos[:, None] + turned * sin[:, None]
        return torch.cat([widen(rotated), widen(x[..., rotary:])], dim=-1).to(x.dtype)

    return rotate(q), rotate(k)


def both_losses(logit_scale=1.0, softcap=None, **options):
    """The fused and the eager loss, as functions of x, weight, bias and target."""

    def fused(x, weight, bias, target):
        return xops.linear_cross_entropy(
            x, weight, target, bias=bias, logit_scale=logit_scale, softcap=softcap, **options
        )

    def eager(x, weight, bias, target):
        logits = widen(F.linear(x.reshape(-1, x.shape[-1]), weight, bias)) * logit_scale
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        loss = F.cross_entropy(logits, target.flatten(), **options)
        return loss.view(target.shape) if loss.dim() else loss

    return fused, eager


def both_log_probs(fields=("log_probs", "logsumexp", "entropy"), **options):
    """Likewise, for these fields of linear_log_probs."""

    def fused(x, weight, bias, target):
        result = xops.linear_log_probs(x, weight, target, bias=bias, entropy=True, **options)
        return [getattr(result, field) for field in fields]

    def eager(x, weight, bias, target):
        logits = widen(F.linear(x, weight, bias)) * options.get("logit_scale", 1)
        if softcap := options.get("softcap"):
            logits = softcap * torch.tanh(logits / softcap)
        logits = logits / options.get("temperature", 1)
        all_log_probs, counts = logits.log_softmax(-1), target != options.get("ignore_index", -100)
        result = {
            "log_probs": all_log_probs.gather(-1, (target * counts)[..., None])[..., 0],
            "logsumexp": logits.logsumexp(-1),
            "entropy": -(all_log_probs.exp() * all_log_probs.clamp(min=-1e30)).sum(-1),
            "top_token": logits.argmax(-1),
            "mean_logit": logits.detach().mean(-1),
        }
        return [torch.where(counts, result[field], 0) for field in fields]

    return fused, eager
