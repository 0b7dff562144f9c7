"""Times randomly initialised models: patched by xops or by Liger, compiled, and as they are.

With --rank, the model is frozen and has fp32 adapters under bf16 autocast.
"""

import argparse
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import xops
from benchmarks import lora, runner
from benchmarks.timing import Job

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
DECODERS = {  # the family, the usual batch, and _SIZES
    "smollm2-135m": ("llama", 8, (49152, 576, 1536, 30, 9, 3)),
    "smollm2-1.7b": ("llama", 4, (49152, 2048, 8192, 24, 32, 32)),
    "qwen2.5-0.5b": ("qwen2", 4, (151936, 896, 4864, 24, 14, 2)),
    "llama-3.2-3b": ("llama", 4, (128256, 3072, 8192, 28, 24, 8)),
    "qwen3-1.7b": ("qwen3", 4, (151936, 2048, 6144, 28, 16, 8)),
    "llama-3.1-8b": ("llama", 4, (128256, 4096, 14336, 32, 32, 8)),
    "qwen3-30b-a3b": ("qwen3_moe", 4, (151936, 2048, 6144, 48, 32, 4)),
}
_ROUTED = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "head_dim": 128,
}
USUAL = tuple(DECODERS)[:4]
DINOV2, GEMMA3 = "dinov2-giant", "gemma-3-4b"
_GEMMA3_TEXT = (262208, 2560, 10240, 34, 8, 4)
_GEMMA3_VISION = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
_GEMMA3_VISION |= {"num_hidden_layers": 27, "image_size": 896, "patch_size": 14}
BATCHES = {DINOV2: 32, GEMMA3: 4} | {name: batch for name, (_, batch, _) in DECODERS.items()}
PROMPT_TOKENS, NEW_TOKENS = 128, 32


def build(name: str, layers: int | None, words: int | None = None) -> Any:
    if name == DINOV2:
        options: dict[str, Any] = {"hidden_size": 1536, "num_attention_heads": 24}
        family, auto = "dinov2", "AutoModel"
        options |= {"num_hidden_layers": 40, "use_swiglu_ffn": True}
    elif name == GEMMA3:
        family, auto = "gemma3", "AutoModelForImageTextToText"
        text = dict(zip(_SIZES, _GEMMA3_TEXT, strict=True), head_dim=256, sliding_window=1024)
        text["num_hidden_layers"] = layers or text["num_hidden_layers"]
        options = {"text_config": text, "vision_config": _GEMMA3_VISION}
    else:
        (family, _, sizes), auto = DECODERS[name], "AutoModelForCausalLM"
        options = dict(zip(_SIZES, sizes, strict=True), tie_word_embeddings="8b" not in name)
        options |= _ROUTED | {"tie_word_embeddings": False} if family == "qwen3_moe" else {}
        options["vocab_size"] = words or options["vocab_size"]
    if layers and name != GEMMA3:
        options["num_hidden_layers"] = layers
    config = transformers.AutoConfig.for_model(family, **options)
    with torch.device(runner.DEVICE):
        return getattr(transformers, auto).from_config(config, dtype=torch.bfloat16)


def mlp_fusion(model: Any) -> str:
    """Its name in xops' report."""
    return "experts" if hasattr(model.config, "num_experts_per_tok") else "mlp"


def with_liger(model: Any) -> Callable[[], Any]:
    """Liger also replaces globals, which the context puts in force for this model's calls alone."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    names = vars(inspect.getmodule(model))
    before = dict(names)
    _apply_liger_kernel_to_instance(model)
    after = dict(names)
    names.update(before)

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        names.update(after)
        try:
            yield
        finally:
            names.update(before)

    return context


def compile_parts(model: Any, dynamic: bool | None = None) -> None:
    """Each layer, and the loss."""
    for module in model.modules():
        if isinstance(module, transformers.GradientCheckpointingLayer):
            module.compile(dynamic=dynamic)
    if hasattr(model, "lm_head"):
        model.loss_function = torch.compile(model.loss_function)


def jobs(
    name: str, batch: int, length: int, args: argparse.Namespace, contender: str
) -> dict[str, Job]:
    model = build(name, args.layers, args.words)
    if args.checkpointing:
        model.gradient_checkpointing_enable()
    if args.rank:
        model = lora.with_adapters(model, args.rank, args.dropout)
    autocast = torch.autocast(runner.DEVICE, torch.bfloat16, enabled=bool(args.rank))
    context: Callable[[], Any] = contextlib.nullcontext
    if contender.startswith("xops"):
        xops.patch(model, xops.PatchConfig(recompute_mlp=contender == "xops-recompute"))
    if contender == "liger":
        context = with_liger(model)
    if contender.endswith("compile"):
        compile_parts(model)
    if name == DINOV2:
        inputs = {"pixel_values": torch.randn(batch, 3, 224, 224).to(model.device, model.dtype)}
    else:
        words = getattr(model.config, "boi_token_id", None) or model.config.vocab_size
        ids = torch.randint(words, (batch, length), device=model.device)
        inputs = {"input_ids": ids, "labels": ids}
    if name == GEMMA3:  # the batch is all text
        inputs["token_type_ids"] = torch.zeros_like(ids)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def train() -> None:
        with context():
            with autocast:
                if name == DINOV2:
                    loss = model(**inputs).last_hidden_state.sum()
                else:
                    loss = model(**inputs, use_cache=False).loss
            loss.backward()
        for parameter in trained:  # as an optimizer does, without a walk through the modules
            parameter.grad = None

    def generate() -> None:
        prompt = inputs["input_ids"][:1, :PROMPT_TOKENS]
        with context(), autocast:
            model.generate(prompt, max_new_tokens=NEW_TOKENS, eos_token_id=None, do_sample=False)

    if contender.startswith("xops") and "both" in args.passes and "compile" not in contender:
        model.train()
        train()
        fused = {entry.fusion.removeprefix("lora_") for entry in xops.report(model).fused}
        assert fused >= {
            mlp_fusion(model),
            *(() if name == DINOV2 else ("norm", "qkv", "rope", "loss")),
        }

    def in_mode(training: bool, run: Callable[[], None]) -> Job:
        return lambda _: model.train(training) and run

    return {"both": in_mode(True, train), "generate": in_mode(False, generate)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", choices=BATCHES)
    add("--shape", type=runner.sizes, metavar="BATCH[xLENGTH]", help="default: 4 to 32, x2048")
    add("--layers", type=int, help="in place of the model's own number")
    add("--words", type=int, help="in place of a text model's own vocabulary")
    add("--passes", nargs="+", choices=("both", "generate"), default=["both", "generate"])
    add("--checkpointing", action="store_true", help="compute each layer again in the backward")
    lora.add_flags(parser, None)
    default = ("xops", "xops-recompute", "eager", "liger", "compile")
    args = runner.parse_arguments(parser, default, ["xops-compile"])
    if args.graph:
        parser.error("--graph is not for whole models")
    if args.rank and DINOV2 in (args.model or ()):
        parser.error("--rank is for the language models")
    workloads = []
    for name in args.model or (USUAL if args.rank else (*USUAL, DINOV2)):
        sizes: list[int] = [*(args.shape or [BATCHES[name]]), 2048]
        batch, length = sizes[:2]
        passes = tuple(step for step in args.passes if name != DINOV2 or step == "both")
        make = functools.partial(jobs, name, batch, length, args)
        workloads.append(runner.Workload(f"{name}, batch {batch}", passes, make))
    runner.run(workloads, args, "Whole models")


if __name__ == "__main__":
    main()
