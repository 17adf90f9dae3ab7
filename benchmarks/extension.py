"""Measures what the extension costs: loading it, and what it adds to each cell.

    python benchmarks/extension.py [--kernel]

Cells run in an IPython shell in this process or, with --kernel, in a real ipykernel, where the time
is the round trip. Torch is imported first and, with a GPU, has tensors on it while cells are timed.
"""

import argparse
import contextlib
import ctypes
import importlib
import io
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

LOADS, ROUNDS, CELLS = 7, 15, 40
CUDA_ERROR_NOT_INITIALIZED = 3
SETUP = """
import torch
weights = torch.ones(1 << 20, device="cuda" if torch.cuda.is_available() else "cpu")
"""
MODES = {
    "not loaded": "%unload_ext vramreclaim",
    "loaded": "%load_ext vramreclaim",
    "watching": "%vram watch",
}


def milliseconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - start) * 1000


def has_started_cuda():
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED


def new_shell():
    return InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))


def time_load(extension):
    taken = milliseconds(new_shell().run_line_magic, "load_ext", extension)
    return taken, has_started_cuda()


def report_loads():
    """Each in a process of its own, because a module is imported only once."""
    for extension in ["storemagic", "vramreclaim"]:
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            times, started = zip(*pool.map(time_load, [extension] * LOADS, 1), strict=True)
        print(f"%load_ext {extension:12} {median(times):6.1f} ms   CUDA started: {any(started)}")


def report_cells(run):
    """The modes take turns, so that a drift in the machine's speed falls on all alike."""
    times = {mode: [] for mode in MODES}
    with contextlib.redirect_stdout(io.StringIO()):
        run(SETUP)
        for _ in range(ROUNDS):
            for mode, switch in MODES.items():
                run(switch)
                times[mode].extend(milliseconds(run, "x = 1") for _ in range(CELLS))
    baseline = median(times["not loaded"])
    for mode, taken in times.items():
        print(f"a cell, {mode:14} {median(taken):6.3f} ms   {median(taken) - baseline:+.3f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", action="store_true")
    in_kernel = parser.parse_args().kernel
    with tempfile.TemporaryDirectory() as folder:
        if in_kernel:
            import live_kernel

            with live_kernel.started(Path(folder)) as kernel:
                report_cells(kernel.run)
        else:
            os.environ["IPYTHONDIR"] = folder
            importlib.import_module("torch")
            report_loads()
            shell = new_shell()
            report_cells(lambda cell: shell.run_cell(cell, store_history=True).raise_error())


if __name__ == "__main__":
    main()
