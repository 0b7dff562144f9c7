"""The examples for SFT and DPO."""

import json

import pytest
import torch

import xops
from tests.examples.scripts import flags, load_example
from tests.patching.models import smollm2

pytest.importorskip("trl", reason="needs trl")
pytestmark = pytest.mark.slow

CITIES = {"France": "Paris", "Iceland": "Reykjavík", "Peru": "Lima", "New Zealand": "Wellington"}
FORMATS = {"messages"}, {"prompt", "completion"}


def said(role, text):
    return [{"role": role, "content": text}]


def samples(script):
    """Their lengths differ, so that each batch has padding."""
    for count, (country, city) in enumerate(CITIES.items()):
        prompt = said("user", f"What is the capital of {country}?" + " Please be brief." * count)
        answer = said("assistant", f"Ahoy! That be {city}.")
        if script == "sft":
            yield {"prompt": prompt, "completion": answer}
        else:
            yield {"prompt": prompt, "chosen": answer, "rejected": said("assistant", "No idea.")}


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.mark.parametrize(("script", "rank"), [("sft", 0), ("sft", 8), ("dpo", 0), ("dpo", 8)])
def test_smollm2_follows_the_unpatched_loss_curve(monkeypatch, capsys, tmp_path, script, rank):
    (tmp_path / "chats.jsonl").write_text(as_lines(samples(script)), encoding="utf-8")
    settings = {"model": smollm2().name_or_path, "chats": tmp_path / "chats.jsonl"}
    settings |= {"use_cpu": True, "bf16": False, "per_device_train_batch_size": 2, "max_steps": 5}
    settings |= {"logging_steps": 1, "save_strategy": "no", "lora_rank": rank}
    settings["learning_rate"] = (1e-4 if script == "sft" else 2e-6) * (10 if rank else 1)
    example = load_example(monkeypatch, f"examples/{script}.py")

    def losses(folder):
        monkeypatch.setattr("sys.argv", [script, *flags(settings), f"--output_dir={folder}"])
        example["main"]()
        history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
        return torch.tensor([entry["loss"] for entry in history[:-1]])

    actual = losses(tmp_path / "patched")
    report = capsys.readouterr().out
    assert all(words in report for words in ("trl_head", "padding", "mlp", " 0 left alone"))
    monkeypatch.setattr(xops, "patch", lambda *_: None)
    monkeypatch.setattr(xops, "report", lambda _: None)
    torch.testing.assert_close(actual, losses(tmp_path / "unpatched"), rtol=1e-3, atol=1e-4)
    assert actual[-1] < 0.9 * actual[0]


@pytest.fixture
def read(monkeypatch, tmp_path):
    chats = load_example(monkeypatch, "examples/chats.py")["Chats"]

    def run(text, encoding="utf-8", newline="\n", name="chats.jsonl"):
        if text is not None:
            (tmp_path / name).write_text(text, encoding, newline=newline)
        return chats(str(tmp_path / name)).read(*FORMATS).to_list()

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("layout", ["lines", "blank lines", "no last newline"])
def test_a_file_as_it_was_saved(read, encoding, newline, layout):
    rows = list(samples("sft"))
    text = {
        "lines": as_lines(rows),
        "blank lines": as_lines(rows).replace("\n", "\n\n"),
        "no last newline": as_lines(rows).rstrip(),
    }[layout]
    assert read(text, encoding, newline, "chats [1].jsonl") == rows


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (None, "utf-8", "cannot read .*chats.jsonl"),
        ("", "utf-8", "holds no samples"),
        ('\n{"messages": [', "utf-8", "line 2 .* not a whole JSON object"),
        (json.dumps(list(samples("sft"))), "utf-8", "line 1 .* not a whole JSON object"),
        (as_lines(samples("sft")), "utf-16", "as UTF-8 text"),
        (as_lines(samples("sft")), "cp1252", "as UTF-8 text"),
        (as_lines(samples("dpo")), "utf-8", "expected messages, or completion and prompt"),
        (as_lines([*samples("sft"), {"messages": said("user", "Hi")}]), "utf-8", "line 5 "),
    ],
    ids=["absent", "empty", "cut off", "a list", "UTF-16", "cp1252", "other keys", "two formats"],
)
def test_a_bad_file_is_named(read, text, encoding, message):
    with pytest.raises(SystemExit, match=message):
        read(text, encoding)


def test_keys_that_only_some_samples_have_are_kept(read):
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    rows = [{"messages": said("user", "Hi")}, {"messages": [call], "tools": [{"name": "add"}]}]
    assert read(as_lines(rows)) == [rows[0] | {"tools": None}, rows[1]]
