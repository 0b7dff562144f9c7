"""Adds the code of the installed libraries to xops/patching/known_code.txt.

    python -m tests.patching.record

It prints each function that it adds. Keep an entry only once you have compared that with
xops/patching/layers.py, experts.py or trainers/, and the tests of this folder pass.
"""

import importlib.metadata
import inspect
import pkgutil

from xops.patching import experts
from xops.patching.fingerprint import KNOWN_CODE, fingerprint
from xops.patching.layers import CLASSES
from xops.patching.trainers import trainer, trl_head


def codes():
    """Each with its name in the file, and its package."""
    from transformers.trainer_pt_utils import LabelSmoother
    from trl.trainer import utils

    from tests.patching.models import causal_lm

    for path, name in CLASSES.items():
        yield pkgutil.resolve_name(path).forward.__code__, name, path.partition(".")[0]
    for method, name in experts.WRAPPER_METHODS.items():
        function = inspect.unwrap(getattr(pkgutil.resolve_name(experts.WRAPPER), method))
        yield function.__code__, name, "peft"
    yield LabelSmoother.__call__.__code__, trainer.SMOOTHER, "transformers"
    utils.add_fused_lm_head(model := causal_lm())
    yield trl_head.head_of(model).__code__, trl_head.FORWARD, "trl"
    yield getattr(utils, trl_head.PROJECTION).forward.__code__, trl_head.LOG_PROBS, "trl"


if __name__ == "__main__":
    for code, name, package in codes():
        mark = fingerprint(code)
        assert mark, f"cannot read the code of {name}"
        if mark not in KNOWN_CODE.read_text():
            print(f"# {name}\n{inspect.getsource(code)}")
            with KNOWN_CODE.open("a") as file:
                print(mark, name, package, importlib.metadata.version(package), file=file)
