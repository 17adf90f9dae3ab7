"""Runs the one contract suite against every variant."""

import ctypes.util
import subprocess
import sys

import allocator_contract
import pytest
import simulated

import reclaim

VARIANTS = ("managed", "cpu", "async", "spill")
CHECKS = [name for name in vars(allocator_contract) if name.startswith("check_")]


def run(name, code, **variables):
    start = f"allocator = Allocator({name!r}, {reclaim.allocator_path(name)!r})"
    return simulated.run(f"from allocator_contract import *; {start}; {code}", **variables)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("check", CHECKS)
def test_contract(check, name):
    run(name, f"{check}(allocator)")


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("has_library", [False, True], ids=["no driver", "no symbols"])
def test_an_unusable_driver_gives_null(name, has_library, tmp_path):
    if has_library:
        subprocess.run(
            ["cc", "-shared", "-xc", "/dev/null", "-o", tmp_path / "libcuda.so.1"], check=True
        )
    elif ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a driver")
    code = f"""import ctypes
library = ctypes.CDLL({reclaim.allocator_path(name)!r})
assert library.custom_malloc(ctypes.c_size_t(64), 0, None) == 0
library.custom_free(ctypes.c_size_t(4096), ctypes.c_size_t(64), 0, None)
"""
    environment = {"LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(
    "check", [name for name in vars(allocator_contract) if name.startswith("spill_")]
)
def test_spill(check):
    run("spill", f"{check}(allocator)")


@pytest.mark.parametrize(
    "check", [name for name in vars(allocator_contract) if name.startswith("managed_")]
)
def test_managed(check):
    run("managed", f"{check}(allocator)")
