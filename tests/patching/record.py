"""Adds the code of the installed PEFT and bitsandbytes to xops/patching/known_code.txt.

    python -m tests.patching.record

It prints each function that it adds. Keep an entry only once you have compared that with
xops/patching/layers.py, and the tests of this folder pass.
"""

import importlib.metadata
import inspect
import pkgutil

from xops.patching.fingerprint import KNOWN_CODE, fingerprint
from xops.patching.layers import CLASSES

if __name__ == "__main__":
    for path, name in CLASSES.items():
        forward, package = pkgutil.resolve_name(path).forward, path.partition(".")[0]
        code = fingerprint(forward)
        assert code, f"cannot read the code of {path}"
        if code not in KNOWN_CODE.read_text():
            print(f"# {path}\n{inspect.getsource(forward)}")
            with KNOWN_CODE.open("a") as file:
                print(code, name, package, importlib.metadata.version(package), file=file)
