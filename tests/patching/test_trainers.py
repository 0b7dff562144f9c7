"""`patch(trainer)`: Trainer, and TRL's trainers, beside unpatched ones."""

import copy
import gc
import shutil
import weakref

import pytest
import torch

import xops
from tests.patching.adapted import lora_config
from tests.patching.architectures import build
from tests.patching.batches import outcomes, padded
from tests.patching.models import (
    VOCABULARY,
    assert_same,
    causal_lm,
    patched,
    transformers,
    whole_logits,
)
from tests.support import ops_run

trl = pytest.importorskip("trl", reason="needs trl")
samples = pytest.importorskip("benchmarks.samples")
pytestmark = pytest.mark.slow


def arguments(kind, folder, **options):
    usual = {"use_cpu": True, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    usual |= {"optim": "sgd", "learning_rate": 0.1, "max_steps": 3, "logging_steps": 1}
    usual |= {"save_strategy": "no", "disable_tqdm": True, "bf16": False, "report_to": "none"}
    return kind(str(folder), **usual | options)


def examples():
    rows = [padded("right") for _ in range(4)]
    return [{name: value[i].tolist() for name, value in r.items()} for r in rows for i in range(4)]


def plain_trainer(model, folder, **options):
    args = arguments(transformers.TrainingArguments, folder, **options)
    torch.manual_seed(2)
    return transformers.Trainer(model, args, train_dataset=examples())


def trl_trainer(kind, model, folder, lora=False, **options):
    data = samples.dataset(kind, samples.lengths(24, 16, 0.6), VOCABULARY)
    parts = {"train_dataset": data, "processing_class": samples.word_tokenizer(VOCABULARY)}
    parts["peft_config"] = lora_config() if lora else None
    if kind == "grpo":
        parts |= {"reward_funcs": samples.reward, "rollout_func": samples.rollout}
        options = {"num_generations": 2, "temperature": 0.7, "beta": 0.1} | options
    torch.manual_seed(2)
    args = arguments(getattr(trl, f"{kind.upper()}Config"), folder, **options)
    return getattr(trl, f"{kind.upper()}Trainer")(model, args=args, **parts)


def results_of(trainer, **options):
    """Each logged number that is no time, and the weights."""
    trainer.train(**options)
    logs = [
        {name: float(value) for name, value in log.items() if not ("time" in name or "sec" in name)}
        for log in trainer.state.log_history
    ]
    return logs, trainer.model.state_dict()


def assert_trains_alike(make):
    """Returns the patched trainer."""
    trainer = make()
    xops.patch(trainer)
    assert_same(results_of(trainer), results_of(make()))
    return trainer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's folder, which TRL takes as it takes a name."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    causal_lm("qwen3").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_trainer(tmp_path, smoothing):
    model, options = causal_lm("granite"), {"label_smoothing_factor": smoothing}
    trainer = assert_trains_alike(lambda: plain_trainer(copy.deepcopy(model), tmp_path, **options))
    assert outcomes(trainer, "loss") == outcomes(trainer) == {None}
    other, data = plain_trainer(copy.deepcopy(trainer.model), tmp_path, **options), examples()
    xops.unpatch(other)
    actual, expected = trainer.predict(data), other.predict(data)
    real = torch.tensor([row["attention_mask"] for row in data]).bool().numpy()
    assert_same(actual.predictions[real], expected.predictions[real])
    assert_same(actual.metrics["test_loss"], expected.metrics["test_loss"])


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_trainer_in_mixed_precision_computes_no_logits(tmp_path, smoothing):
    trainer = plain_trainer(causal_lm(), tmp_path, bf16=True, label_smoothing_factor=smoothing)
    xops.patch(trainer)
    assert not whole_logits(trainer.train)
    assert trainer.state.global_step == 3


def test_a_model_that_the_trainer_makes_itself(tmp_path):
    def make():
        args = arguments(transformers.TrainingArguments, tmp_path)
        torch.manual_seed(2)
        return transformers.Trainer(None, args, None, examples(), model_init=lambda: causal_lm())

    assert outcomes(assert_trains_alike(make), "loss") == {None}


def test_a_loss_of_the_users_own_sees_the_padding(tmp_path):
    model = causal_lm()

    def make():
        trainer = plain_trainer(copy.deepcopy(model), tmp_path, label_smoothing_factor=0.1)
        trainer.compute_loss_func = lambda outputs, *_, **__: outputs.logits.square().mean()
        return trainer

    assert not outcomes(assert_trains_alike(make))


def test_unpatch_restores_a_trainer_and_nothing_keeps_it_alive(tmp_path):
    trainer = plain_trainer(causal_lm(), tmp_path, label_smoothing_factor=0.1)
    before = set(vars(trainer)), type(trainer.label_smoother), type(trainer.model)
    xops.patch(trainer)
    xops.patch(trainer)
    xops.unpatch(trainer)
    assert (set(vars(trainer)), type(trainer.label_smoother), type(trainer.model)) == before

    trainer = trl_trainer("sft", causal_lm(), tmp_path)
    xops.patch(trainer)
    trainer.train()
    model = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert model() is None


def test_a_smoother_of_the_users_own_runs(tmp_path):
    class Halving(transformers.trainer_pt_utils.LabelSmoother):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs) / 2

    model = causal_lm()

    def make():
        trainer = plain_trainer(copy.deepcopy(model), tmp_path)
        trainer.label_smoother = Halving()
        return trainer

    assert "has code that xops does not know" in outcomes(assert_trains_alike(make), "loss")


@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_trls_trainers(saved, tmp_path, kind, lora):
    trainer = assert_trains_alike(lambda: trl_trainer(kind, saved, tmp_path, lora))
    report = xops.report(trainer)
    assert not report.left_alone
    heads = {entry.module.partition(".")[0] for entry in report.fused if entry.fusion == "trl_head"}
    assert heads == ({"model"} if lora or kind == "sft" else {"model", "ref_model"})
    assert outcomes(trainer) == {None}


@pytest.mark.parametrize(
    ("options", "fusion"),
    [
        ({"padding_free": True, "max_length": None}, "packed rows"),
        ({"packing": True, "max_length": 40}, "packed rows"),
        ({"loss_type": "dft"}, "padding"),
        ({"label_smoothing_factor": 0.1, "loss_type": "nll"}, "loss"),
    ],
    ids=str,
)
def test_sft_options(saved, tmp_path, options, fusion):
    trainer = assert_trains_alike(lambda: trl_trainer("sft", saved, tmp_path, **options))
    assert outcomes(trainer, fusion) == outcomes(trainer, "trl_head") == {None}


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_evaluation(saved, tmp_path, kind):
    def metrics(trainer):
        found = trainer.evaluate(trainer.train_dataset)
        return {name: v for name, v in found.items() if not ("time" in name or "sec" in name)}

    trainer = trl_trainer(kind, saved, tmp_path)
    xops.patch(trainer)
    assert_same(metrics(trainer), metrics(trl_trainer(kind, saved, tmp_path)))
    assert outcomes(trainer, "trl_head") == outcomes(trainer) == {None}


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_a_routed_model_with_its_routers_loss(tmp_path, kind):
    build("qwen3_moe", output_router_logits=True).save_pretrained(folder := tmp_path / "model")
    trainer = assert_trains_alike(lambda: trl_trainer(kind, str(folder), tmp_path))
    assert outcomes(trainer, "trl_head") == outcomes(trainer) == {None}


def test_sft_takes_three_products_for_its_head(saved, tmp_path):
    """A backward op would compute the logits again."""
    trainer = trl_trainer("sft", saved, tmp_path)
    xops.patch(trainer)
    ran = ops_run(trainer.train)
    assert ran["xops.log_probs_forward"] == 6
    assert ran["xops.log_probs_backward"] == ran["xops.cross_entropy_forward"] == 0


def test_a_model_that_was_patched_before_it_had_trls_head(tmp_path):
    model = causal_lm("gemma2")
    trainer = trl_trainer("sft", patched(model), tmp_path)
    assert_same(results_of(trainer), results_of(trl_trainer("sft", model, tmp_path)))
    assert outcomes(trainer, "trl_head") == outcomes(trainer) == {None}


@pytest.mark.parametrize("first", ["patched", "unpatched"])
def test_a_checkpoint_resumes_with_or_without_xops(saved, tmp_path, first):
    def make(is_patched):
        trainer = trl_trainer("sft", saved, tmp_path, save_strategy="steps", save_steps=2)
        if is_patched:
            xops.patch(trainer)
        return trainer

    logs, weights = results_of(make(first == "patched"))
    shutil.rmtree(tmp_path / "checkpoint-3")
    resumed = results_of(make(first != "patched"), resume_from_checkpoint=True)
    assert_same((resumed[0][2]["loss"], resumed[1]), (logs[2]["loss"], weights))
