"""Keeps torch.compile from running a graph that it compiled with another release of xops.

Its disk cache finds a graph by the names of the ops in it, and knows nothing of the Python behind
those names. So a digest of that Python joins the cache's key.
"""

import hashlib
from pathlib import Path

import torch.compiler.config


def _digest_sources() -> str:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()[:16]


# Taken on import, since an upgrade may replace the files while this process runs.
_TAG = f"+xops-{_digest_sources()}"


def tag_compiled_graphs() -> None:
    """For code that runs while a graph is traced, before the cache is searched for that graph."""
    if _TAG not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _TAG
