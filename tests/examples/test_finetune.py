import shlex
import shutil

import pytest
import torch

from tests.examples.scripts import flags, load_example
from tests.patching.models import causal_lm, transformers
from tests.support import assert_same_bits, run_python, torchrun

pytestmark = pytest.mark.slow
SCRIPT = "examples/finetune.py"
WORDS = ["<end>", "fused", "kernels", "are", "quick", "naïve"]
TEXT = "naïve kernels are quick\nfused kernels are quick\n" * 9
SETTINGS = {"use_cpu": True, "sequence_length": 16, "max_steps": 12, "learning_rate": 0.003}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    import tokenizers

    folder = tmp_path_factory.mktemp("base")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("[ \n]"), "removed")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    causal_lm().save_pretrained(folder)
    return folder


@pytest.fixture
def settings(base, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return SETTINGS | {"model": base, "text": tmp_path / "text.txt", "output_dir": tmp_path / "out"}


def assert_has_learnt(settings, most=1):
    model = transformers.AutoModelForCausalLM.from_pretrained(settings["output_dir"])
    ids = torch.tensor([[WORDS.index(word) for word in TEXT.split()[:16]]])
    assert model(ids, labels=ids).loss < most  # of about 6 before


def test_yaml_and_a_file_from_windows(settings, tmp_path):
    settings["text"].write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    lines = (f"{name}: {value}" for name, value in (settings | {"rope": False}).items())
    (tmp_path / "settings.yaml").write_text("\n".join(lines))
    assert "no: switched off" in run_python(SCRIPT, tmp_path / "settings.yaml").stdout
    assert_has_learnt(settings)


def test_flags_under_torchrun(settings):
    assert "0 left alone" in torchrun(2, SCRIPT, *flags(settings), "--recompute_mlp").stdout
    assert_has_learnt(settings)


@pytest.mark.parametrize("quantized", [False, True], ids=["LoRA from flags", "QLoRA from YAML"])
def test_adapters(settings, tmp_path, quantized):
    settings |= {"lora_rank": 8, "lora_dropout": 0.05, "load_in_4bit": quantized}
    (tmp_path / "settings.yaml").write_text("\n".join(f"{k}: {v}" for k, v in settings.items()))
    arguments = [tmp_path / "settings.yaml"] if quantized else flags(settings)
    report = run_python(SCRIPT, *arguments).stdout
    assert "lora_mlp" in report
    assert "0 left alone" in report
    assert (settings["output_dir"] / "adapter_model.safetensors").exists()
    assert_has_learnt(settings, most=4)  # with a frozen head


@pytest.mark.parametrize("message", ["as UTF-8 text", "holds a model already", "needs --lora_rank"])
def test_refusals(settings, base, message):
    settings["load_in_4bit"] = "lora" in message
    settings["text"].write_text(TEXT, encoding="utf-16")
    settings["output_dir"] = base if "model" in message else settings["output_dir"]
    result = run_python(SCRIPT, *flags(settings), status=1)
    assert message in result.stderr


@pytest.fixture
def example(monkeypatch):
    return load_example(monkeypatch, SCRIPT)


@pytest.fixture
def parse(example):
    kinds = example["Inputs"], example["TrainingArguments"]
    return lambda arguments: example["common"].parse(arguments, "", *kinds)


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("learning_rate: 1e-4", "--learning_rate 1e-4"),
        ("lora_targets: q_proj", "--lora_targets q_proj"),
        ("lora_targets: [q_proj, v_proj]", "--lora_targets q_proj v_proj"),
        ("lora_targets: []", ""),
        ("report_to: [none]", "--report_to none"),
        ("save_strategy: no", "--save_strategy no"),
        ("rope: no", "--no_rope"),
        ("run_name: 1.10", "--run_name 1.10"),
        ("resume_from_checkpoint:", ""),
        ("lr_scheduler_kwargs: {min_lr: 1e-6}", """--lr_scheduler_kwargs '{"min_lr": 1e-6}'"""),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_gives_what_the_flags_give(parse, tmp_path, line, flag, encoding):
    path = tmp_path / "settings.yaml"
    path.write_text(f"text: naïve.txt\nuse_cpu: true\n{line}\n", encoding, newline="\r\n")
    flags = ["--text", "naïve.txt", "--use_cpu", *shlex.split(flag)]
    assert repr(parse([str(path)])) == repr(parse(flags))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no settings"),
        ("--text book.txt", "holds no settings"),
        ("text: [", "cannot read .* as YAML"),
        ("text: a\ntext: b", "(?s)cannot read .* duplicate key"),
        (None, "cannot read .* No such file"),
    ],
)
def test_a_bad_yaml_file_is_named(parse, tmp_path, content, message):
    if content is not None:
        (tmp_path / "settings.yaml").write_text(content)
    with pytest.raises(SystemExit, match=message):
        parse([str(tmp_path / "settings.yaml")])


def adapter_after(example, monkeypatch, settings, **changes):
    from safetensors.torch import load_file

    settings = settings | {"lora_rank": 4, "max_steps": 4, "save_steps": 2} | changes
    monkeypatch.setattr("sys.argv", [SCRIPT, *flags(settings)])
    example["main"]()
    return load_file(settings["output_dir"] / "adapter_model.safetensors")


def test_a_seed_repeats_a_run(example, monkeypatch, settings, tmp_path):
    runs = [
        adapter_after(example, monkeypatch, settings, seed=1, output_dir=tmp_path / name)
        for name in ("first", "second")
    ]
    assert_same_bits(*runs)


@pytest.mark.parametrize("checkpoint", ["{}/checkpoint-2", "{}", "true"])
def test_a_run_resumes_in_its_own_folder(example, monkeypatch, settings, checkpoint):
    folder = settings["output_dir"]
    whole = adapter_after(example, monkeypatch, settings)
    shutil.rmtree(folder / "checkpoint-4")
    again = checkpoint.format(folder)
    assert_same_bits(
        adapter_after(example, monkeypatch, settings, resume_from_checkpoint=again), whole
    )
    assert (folder / "checkpoint-4").is_dir()


def test_an_interrupted_run_is_not_overwritten(example, monkeypatch, settings):
    (settings["output_dir"] / "checkpoint-2").mkdir(parents=True)
    with pytest.raises(SystemExit, match="--resume_from_checkpoint true"):
        adapter_after(example, monkeypatch, settings)
