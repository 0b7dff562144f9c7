"""The developers' scripts run. The benchmarks, the example and the soak have tests of their own."""

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow


@pytest.mark.extension
def test_the_sanitizers_workload():
    assert "ran every call" in run_python("-m", "tests.sanitize").stdout


def test_the_installed_libraries_code_is_already_recorded():
    for name in ("bitsandbytes", "peft", "timm", "transformers", "trl"):
        pytest.importorskip(name, reason=f"needs {name}")
    assert not run_python("-m", "tests.patching.record").stdout
