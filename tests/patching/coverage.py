"""Compares each architecture patched with unpatched, and prints the table in docs/models.md.

python -m tests.patching.coverage
"""

import contextlib
import copy
import functools
from dataclasses import dataclass

import torch

import xops
from tests.patching.architectures import IMAGE_TOKEN, IMAGES, batch_for, build, causal_types
from tests.patching.batches import outcomes, padded
from tests.patching.models import patched, train_step, transformers
from tests.support import ops_run

OPS = {  # by their names in the report
    "loss": "cross_entropy",
    "norm": "rms_norm",
    "mlp": "gated_mlp",
    "qkv": "projections",
    "rope": "rope",
    "experts": "experts",
}
_UP_PROJECTIONS = ("gate_proj", "gate_up_proj", "w3", "input_linear")


@dataclass(frozen=True)
class Result:
    has: frozenset  # the parts that the model has, judged by its modules' names alone
    fused: frozenset  # those whose op ran
    partly: frozenset  # those of them for which some call fell back


def all_types():
    return sorted({*causal_types(), *IMAGES})


def _parts_of(model):
    classes = " ".join(type(module).__name__ for module in model.modules())
    linears = {n.rpartition(".")[2] for n, m in model.named_modules() if type(m) is torch.nn.Linear}
    found = {"loss": True, "norm": "RMSNorm" in classes, "mlp": linears & {*_UP_PROJECTIONS}}
    found |= dict.fromkeys(("qkv", "rope"), "Rotary" in classes)
    found["experts"] = any(
        "Experts" in type(m).__name__ and getattr(m, "has_gate", True) for m in model.modules()
    )
    return frozenset(part for part in found if found[part])


def assert_close(actual, expected):
    """By the size of each whole tensor, since some models' gradients span many magnitudes."""
    assert actual.keys() == expected.keys()
    floor = 1e-6 * max(
        v.abs().max() for name, v in expected.items() if v is not None and "." in name
    )
    for name, value in expected.items():
        assert (actual[name] is None) == (value is None), name
        if value is not None:
            atol = float(2e-4 * value.abs().max() + floor)
            torch.testing.assert_close(actual[name], value, rtol=0, atol=atol, msg=name)


@functools.cache
def walk(model_type):
    """A Result, or why the unpatched model does not train at a tiny size."""
    torch.manual_seed(0)
    try:
        model, inputs = build(model_type).eval(), batch_for(model_type)
        twin, expected = copy.deepcopy(model), train_step(model, inputs)
    except Exception as error:
        return repr(error)
    xops.patch(twin)
    ran, report = ops_run(lambda: twin(**inputs)), xops.report(twin)
    assert_close(train_step(twin, inputs), expected)
    for part, op in OPS.items():
        names = ("qkv", "output") if part == "qkv" else (part,)
        counted = sum(entry.calls for entry in report.fused if entry.fusion in names)
        assert counted == ran[f"xops.{op}_forward"], f"the report is wrong about {part}"
    fused = frozenset(part for part, op in OPS.items() if ran[f"xops.{op}_forward"])
    partly = fused & {entry.fusion for entry in report.left_alone if entry.calls}
    return Result(_parts_of(model) | fused, fused, partly)


@functools.cache
def skips_padding(model_type):
    """With SDPA, which most users have, and padding on both sides. None if it does not run so."""
    torch.manual_seed(0)
    try:
        model, inputs = build(model_type).eval(), padded(vocabulary=IMAGE_TOKEN)
        inputs["use_cache"] = False
        with contextlib.suppress(ValueError):
            model.set_attn_implementation("sdpa")
        twin, expected = patched(model), train_step(model, inputs)
    except Exception:
        return None
    actual = train_step(twin, inputs)
    if all(value is None or value.isfinite().all() for value in expected.values()):
        try:
            assert_close(actual, expected)
        except AssertionError:  # attention that is nearly one-hot magnifies fp32's rounding
            assert_close(*(train_step(m.double(), inputs) for m in (twin, model)))
    return outcomes(twin) == {None}


def results():
    """Of the models that have an RMSNorm."""
    every = {name: walk(name) for name in all_types()}
    return {n: r for n, r in every.items() if isinstance(r, Result) and "norm" in r.has}


def share(*parts):
    """How many of the models that have the last of these parts get all of them, and of how many."""
    having = [result for result in results().values() if parts[-1] in result.has]
    return sum(result.fused >= {*parts} for result in having), len(having)


def table():
    def cell(result, part):
        if part in result.fused:
            return "some" if part in result.partly else "yes"
        return "no" if part in result.has else "-"

    kinds = {}
    for name, result in results().items():
        kinds.setdefault(tuple(cell(result, part) for part in OPS), []).append(name)
    rows = [
        [*OPS, f"model types in transformers {transformers.__version__}"],
        ["---"] * (len(OPS) + 1),
    ]
    for cells, names in sorted(kinds.items(), key=lambda item: -len(item[1])):
        rows.append([*cells, ", ".join(names)])
    rows.append([*("{} of {}".format(*share(part)) for part in OPS), "in all"])
    padded_types = [name for name in results() if not skips_padding(name)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + (
        f"\n\nOf these, {len(results()) - len(padded_types)} [skip their padding](padding.md). "
        f"The others keep it: {', '.join(padded_types)}."
    )


if __name__ == "__main__":
    print(table())
