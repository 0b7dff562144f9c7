"""Adds the code of the installed model libraries to xops/patching/known_code.txt.

    python -m tests.patching.record

It prints each function that it adds. Keep an entry only once you have compared that with the fusion
that replaces it, and the tests of this folder pass.
"""

import importlib.metadata
import inspect
import pkgutil

from xops.patching import families, layers
from xops.patching.fingerprint import KNOWN_CODE, fingerprint
from xops.patching.head import LOSS
from xops.patching.sdpa import SDPA

FUNCTIONS = (
    f"transformers.loss.loss_utils.{LOSS}",
    f"transformers.integrations.sdpa_attention.{SDPA}",
)

if __name__ == "__main__":
    for path in (*families.CLASSES, *layers.CLASSES, *FUNCTIONS):
        found, package = pkgutil.resolve_name(path), path.partition(".")[0]
        function, owner = (found.forward, found) if isinstance(found, type) else (found, None)
        code = fingerprint(function, owner)
        assert code, f"cannot read the code of {path}"
        if code not in KNOWN_CODE.read_text():
            print(f"# {path}\n{inspect.getsource(function)}")
            with KNOWN_CODE.open("a") as file:
                name = layers.CLASSES.get(path, found.__name__)
                print(code, name, package, importlib.metadata.version(package), file=file)
