"""Stores what users store, with the results that it gave, for later releases to open.

    python tests/stored/write.py FOLDER

Run it with the release's xops on the path, and never again for a folder that is committed.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import xops

WIDTH = 16


def modules():
    return nn.Sequential(
        xops.RMSNorm(WIDTH),
        xops.SwiGLU(WIDTH, 24),
        xops.SwiGLU(WIDTH, 24, packed=False, recompute=True),
    )


class EveryFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = modules()
        self.w = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 4)
        self.a, self.b = (nn.Parameter(torch.randn(s) / 4) for s in ((4, WIDTH), (WIDTH, 4)))

    def forward(self, x):
        weights, adapters = self.w.unbind(), [xops.LoRA(self.a, self.b, 0.5)] * 3
        x, total = xops.rms_norm(self.stack(x), self.w[0, 0], offset=1.0, residual=x)
        q, k, v = xops.lora_qkv(x, weights, adapters)
        q, k = xops.rope(q[None, None], k[None, None], v[None].cos(), v[None].sin())
        x = xops.silu_mul(q[0, 0], k[0, 0]) + xops.gelu_mul(total, v)
        x = xops.geglu(x, *weights) + xops.lora_swiglu(x, weights, adapters)
        x, sums = xops.gemm_fused_operand_sum(x, weights[0])
        target = torch.arange(len(x))
        losses = xops.linear_cross_entropy(x, weights[1], target, reduction="none", softcap=9.0)
        return sums + losses + xops.linear_cross_entropy(x, weights[2], target, label_smoothing=0.1)


def patched_models():
    import peft
    import timm.layers
    import transformers

    def causal_lm(family):
        sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "vocab_size": 20, "head_dim": 8}
        counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(family, **sizes, **counts, **tokens)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    ids = torch.randint(3, 20, (2, 5))
    text = {"input_ids": ids, "labels": ids}
    yield "timm", timm.layers.SwiGLUPacked(WIDTH, 24), torch.randn(5, WIDTH)
    release = ".".join(transformers.__version__.split(".")[:2])
    yield f"gemma2-transformers-{release}", causal_lm("gemma2"), text
    yield (
        f"llama-lora-transformers-{release}",
        peft.inject_adapter_in_model(lora, causal_lm("llama")),
        text,
    )


def results(model, inputs):
    """The output and the gradients."""
    y = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    y = y if torch.is_tensor(y) else y.loss + y.logits
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(y.square().mean(), list(parameters.values()))
    return {"output": y.detach(), **dict(zip(parameters, grads, strict=True))}


def write(folder):
    torch.manual_seed(0)

    def store(name, stored, model, inputs):
        record = {"stored": stored, "inputs": inputs, "results": results(model, inputs)}
        torch.save(record, folder / f"{name}.pt")

    x, model = torch.randn(5, WIDTH), modules()
    store("state-dict", model.state_dict(), model, x)
    store("pickled-modules", model, model, x)
    for name, model, inputs in patched_models():
        assert xops.patch(model, {"recompute_mlp": True}).fused
        store(f"patched-{name}", model, model, inputs)
    model = EveryFunction()
    program = torch.export.export(model, (x,))
    store("exported", None, model, x)
    for name, saved in (("exported", program), ("decomposed", program.run_decompositions())):
        for node in saved.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds this machine's paths
        torch.export.save(saved, folder / f"{name}.pt2")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new one")
    folder = parser.parse_args().folder
    folder.mkdir()
    write(folder)
