"""Times the step of TRL's trainers, forward and backward, with new lengths in every batch.

Models are randomly initialised, in bf16, with checkpointing. Every contender gets the same batches.
With --packed, TRL makes each batch one row. The peers then run FlashAttention 2's kernel for packed
sequences, from offsets that are computed ahead, and xops finds the sequences itself.
"""

import argparse
import contextlib
import copy
import functools
import itertools
import tempfile
from collections.abc import Callable
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from torch import Tensor

import xops
from benchmarks import lora, models, runner, samples
from benchmarks.timing import Job

TRAINERS = ("sft", "dpo", "grpo")
_WORDS = 30000  # that the samples use
_GENERATIONS = 2  # for each of GRPO's prompts


def packed_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    offsets, longest = kwargs["cu_seq_lens_q"], kwargs["max_length_q"]
    tokens = (x.squeeze(0).transpose(0, 1).to(v.dtype) for x in (q, k, v))
    result = torch.ops.aten._flash_attention_forward.default(
        *tokens, offsets, offsets, longest, longest, 0.0, True, False, scale=scaling
    )
    return result[0][None], None


def with_offsets(collate: Any, examples: Any) -> Any:
    lengths = [len(example["input_ids"]) for example in examples]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return collate(examples) | {"cu_seq_lens_q": offsets, "max_length_q": max(lengths)}


def build_trainer(kind: str, model: Any, data: Any, args: argparse.Namespace) -> Any:
    rows = args.shape[0]
    settings: dict[str, Any] = {
        "output_dir": tempfile.gettempdir(),
        "per_device_train_batch_size": rows // 2 if kind == "dpo" else rows,
        "gradient_checkpointing": args.checkpointing,
        "use_cpu": runner.DEVICE == "cpu",
        "bf16": runner.DEVICE != "cpu",
    }
    # One step of training prepares everything, and leaves the weights as they are.
    settings |= {"max_steps": 1, "optim": "sgd", "learning_rate": 0.0, "save_strategy": "no"}
    settings |= {"disable_tqdm": True, "report_to": "none"}
    parts = {"train_dataset": data, "processing_class": samples.word_tokenizer(_WORDS)}
    if args.rank:
        parts["peft_config"] = peft.LoraConfig(
            r=args.rank, lora_dropout=args.dropout, target_modules="all-linear"
        )
    if kind == "sft":
        config = trl.SFTConfig(**settings, max_length=None, padding_free=args.packed)
        return trl.SFTTrainer(model, config, **parts)
    if kind == "dpo":
        reference = None if args.rank else copy.deepcopy(model)
        return trl.DPOTrainer(model, reference, trl.DPOConfig(**settings, max_length=None), **parts)
    options = trl.GRPOConfig(**settings, num_generations=_GENERATIONS)
    return trl.GRPOTrainer(model, samples.reward, options, rollout_func=samples.rollout, **parts)


def jobs(kind: str, sigma: float, args: argparse.Namespace, contender: str) -> dict[str, Job]:
    model, (rows, median) = models.build(args.model, args.layers), args.shape
    context: Callable[[], Any] = contextlib.nullcontext
    if contender == "liger":
        context = models.with_liger(model)
    count = rows * (2 * args.rounds + 6)  # as many as the timer asks for
    data = samples.dataset(kind, samples.lengths(count, median, sigma), _WORDS)
    trainer = build_trainer(kind, model, data, args)
    trainer.remove_callback(transformers.PrinterCallback)
    if contender == "xops":
        xops.patch(trainer)
    elif args.packed:
        transformers.AttentionInterface.register("packed", packed_attention)
        model.config._attn_implementation = "packed"
        trainer.data_collator = functools.partial(with_offsets, trainer.data_collator)
    if contender == "compile":
        models.compile_parts(model, dynamic=True)
    with context():
        trainer.train()
    if contender == "xops":
        fused = {entry.fusion.removeprefix("lora_") for entry in xops.report(trainer).fused}
        is_padded = sigma and samples_in_a_batch(kind, rows) > 1
        layout = {"packed rows"} if args.packed else {"padding"} if is_padded else set()
        expected = {models.mlp_fusion(model), "norm", "qkv", "rope", "trl_head", *layout}
        assert fused >= expected, xops.report(trainer)

    batches = itertools.cycle(list(trainer.get_train_dataloader()))
    trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]

    def step() -> None:
        with context():
            trainer.training_step(trainer.model_wrapped, copy.copy(next(batches)), None)
        for parameter in trained:
            parameter.grad = None

    return {"both": lambda _: step}


def samples_in_a_batch(kind: str, rows: int) -> int:
    """DPO and GRPO make several rows of one sample, and these have the same length."""
    return rows // {"sft": 1, "dpo": 2, "grpo": _GENERATIONS}[kind]


def real_share(kind: str, shape: tuple[int, int], sigma: float) -> float:
    """Of a padded batch, on average."""
    rows, median = samples_in_a_batch(kind, shape[0]), shape[1]
    batches = torch.tensor(samples.lengths(1000 * rows, median, sigma)).view(-1, rows)
    return float(batches.sum() / (batches.amax(1).sum() * rows))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.trainers", description=__doc__)
    add = parser.add_argument
    add("--trainer", nargs="+", choices=TRAINERS, default=["sft"])
    add("--model", choices=models.DECODERS, default="qwen3-1.7b")
    add("--shape", type=runner.sizes, default=(16, 512), metavar="SEQUENCESxMEDIAN_LENGTH")
    add(
        "--sigma", nargs="+", type=float, default=[0.8], help="of the log lengths; 0 for no padding"
    )
    add("--packed", action="store_true", help="TRL's padding_free, for SFT")
    add("--layers", type=int, help="in place of the model's own number")
    add("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    lora.add_flags(parser, None)
    args = runner.parse_arguments(parser, ("xops", "eager", "liger"), ["compile"])
    if args.graph or len(args.shape) != 2 or args.shape[0] % 2:
        parser.error("--shape needs an even number of sequences and a length; --graph has no use")
    if args.packed and args.trainer != ["sft"]:
        parser.error("TRL packs batches for SFT alone")
    datasets.disable_progress_bars()
    workloads = []
    for kind, sigma in itertools.product(args.trainer, args.sigma):
        layout = "packed" if args.packed else f"{real_share(kind, args.shape, sigma):.0%} real"
        make = functools.partial(jobs, kind, sigma, args)
        workloads.append(runner.Workload(f"{kind} {args.model}, {layout}", ("both",), make))
    runner.run(workloads, args, "TRL's trainers")


if __name__ == "__main__":
    main()
