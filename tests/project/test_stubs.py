"""The stubs say what the native module has."""

import subprocess
import sys

import pytest


def test_the_stubs_match_the_module(tmp_path):
    pytest.importorskip("mypy")
    # PyO3 adds it to every module.
    (tmp_path / "allowed").write_text("reclaim._core.__all__")
    command = [sys.executable, "-m", "mypy.stubtest", "--allowlist=allowed", "reclaim._core"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
