"""Runs Python against the simulated CUDA driver and NVML in ``tests/simulator``.

A process finds its driver once, so each test gets a process of its own::

    def test_a_context_costs_memory():
        simulated.run('''
            before = sim.free_bytes()
            sim.start()
            assert sim.free_bytes() == before - CONTEXT_BYTES
        ''')

The machine has two GPUs of 16 GiB. A ``gpu`` argument is NVML's index, and a ``device`` argument
is CUDA's, which follows ``CUDA_VISIBLE_DEVICES``.
"""

import ctypes
import functools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

MiB = 1 << 20
GiB = 1 << 30
CONTEXT_BYTES = 256 * MiB
RESERVED_BYTES = 64 * MiB
OUT_OF_MEMORY = 2
NOT_READY = 600
ASSERT = 710
UNKNOWN = 999

SUPPORT = Path(__file__).resolve().parent
LIBRARY_NAMES = ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1")
PRELUDE = "from simulated import *; sim = Simulator(); "


@functools.cache
def driver_folder():
    """Builds the simulator, and returns a folder that holds it under the driver's names."""
    build = ["cargo", "build", "-q", "-p", "vramreclaim-simulator", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(build, cwd=SUPPORT).splitlines())
    *_, library = (message["filenames"][0] for message in messages if "filenames" in message)
    folder = tempfile.TemporaryDirectory(prefix="simulated-driver-")
    for name in LIBRARY_NAMES:
        Path(folder.name, name).symlink_to(library)
    return folder


def environment(**variables):
    """The environment of a process that finds the simulator as its driver, and this module."""
    ours = ("CUDA_", "TF_", "XLA_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return {
        **inherited,
        "LD_LIBRARY_PATH": driver_folder().name,
        "PYTHONPATH": os.pathsep.join([str(SUPPORT), *filter(None, sys.path)]),
        **variables,
    }


def torch_environment(**variables):
    """Like ``environment``, and the simulator stands in for the CUDA runtime as well."""
    return environment(LD_PRELOAD=str(Path(driver_folder().name, "libcuda.so.1")), **variables)


def run_with_torch(code, **variables):
    """Like ``run``, with ``torch`` imported and using the simulated GPUs.

    It needs a CUDA build of torch. Allocation, statistics, streams and copies of contiguous tensors
    are real. Kernels do nothing, so make values on the CPU and move them.
    """
    return run(f"import torch\n{textwrap.dedent(code)}", **torch_environment(**variables))


def run(code, **variables):
    """Runs ``code`` in a new process, requires that it succeeds, and returns what it printed.

    The code sees this module's names, and a ``Simulator`` as ``sim``. Keywords are environment
    variables.
    """
    command = [sys.executable, "-X", "faulthandler", "-c", f"{PRELUDE}\n{textwrap.dedent(code)}"]
    result = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, f"exit {result.returncode}\n{result.stdout}{result.stderr}"
    return result.stdout


class Simulator:
    """The controls of the simulated machine. Creating it starts nothing."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")

    def attempt(self, function, *arguments):
        """Calls any driver function, and returns its code. Integers are passed as 64 bits."""
        passed = [ctypes.c_size_t(a) if isinstance(a, int) else a for a in arguments]
        return getattr(self.library, function)(*passed)

    def call(self, function, *arguments):
        """Like ``attempt``, and requires success."""
        code = self.attempt(function, *arguments)
        assert code == 0, f"{function} returned {code}"

    def get(self, function, *arguments):
        """Calls a function whose first argument receives the result, and returns that."""
        result = ctypes.c_size_t()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value

    def set_capacity(self, size, gpu=0):
        """Sets the GPU's total memory, of which the driver keeps ``RESERVED_BYTES``."""
        self.call("simSetCapacity", gpu, size)

    def fail(self, function, code=UNKNOWN, *, after=0, times=sys.maxsize):
        """Makes ``function`` return ``code``, ``times`` times, once ``after`` calls have passed.

        The name is the exported one, such as ``cuMemAlloc_v2``. ``times=0`` repairs it.
        """
        self.call("simFail", function.encode(), code, after, times)

    def break_context(self, gpu=0, code=ASSERT):
        """Makes all work in the context return ``code``, as after a device-side assert."""
        self.call("simSetStickyError", gpu, code)

    def add_process(self, pid, size, gpu=0):
        """Makes another process hold ``size`` bytes. Size 0 removes it."""
        self.call("simSetProcess", gpu, pid, size)

    def container(self, view="empty"):
        """Limits NVML's process list: ``"empty"``, ``"no sizes"``, ``"host pids"``, ``"full"``."""
        self.call("simSetProcessView", view.encode())

    def old_driver(self):
        """Takes away NVML's v2 memory query, and ``cuMemCreate`` on the host."""
        self.call("simUseOldDriver")

    def vgpu(self):
        """Makes NVML call the GPUs virtual."""
        self.call("simUseVgpu")

    def no_peer_access(self):
        """Parts the GPUs: between them, a plain copy of pool or VMM memory then fails."""
        self.call("simDenyPeerAccess")

    def page_in(self, size, gpu=0):
        """Keeps up to ``size`` bytes of managed memory in VRAM, where none is at first."""
        self.call("simPageIn", gpu, size)

    def start(self, device=0):
        """Does what a framework does first: creates the primary context and makes it current."""
        self.call("cuInit", 0)
        self.call("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", device))

    def allocate(self, size, device=0):
        """Starts the device and takes VRAM, as a native library would. Returns the address."""
        self.start(device)
        return self.get("cuMemAlloc_v2", size)

    def free(self, address):
        """Gives back what ``allocate`` returned."""
        self.call("cuMemFree_v2", address)

    def create(self, size, *, on_host=False):
        """Creates physical memory, on device 0 or on the host. Returns its handle."""
        pinned, location = 1, 3 if on_host else 1
        return self.get("cuMemCreate", size, (ctypes.c_uint32 * 8)(pinned, 0, location, 0), 0)

    def map(self, handle, size, address=None):
        """Maps a handle and allows access, at ``address`` or in a new range. Returns where."""
        address = address or self.get("cuMemAddressReserve", size, 0, 0, 0)
        self.call("cuMemMap", address, size, 0, handle, 0)
        self.call("cuMemSetAccess", address, size, 0, 0)
        return address

    def fill_default_pool(self, size, device=0):
        """Leaves ``size`` unused bytes in the device's default pool, as JAX's allocator does."""
        self.start(device)
        release_threshold, keep_all = 4, ctypes.c_uint64(-1)
        pool = self.get("cuDeviceGetDefaultMemPool", device)
        self.call("cuMemPoolSetAttribute", pool, release_threshold, ctypes.byref(keep_all))
        self.call("cuMemFreeAsync", self.get("cuMemAllocAsync", size, 0), 0)

    def write_later(self, address, value, size, stream=0):
        """Queues a slow kernel: it fills the range only when something waits for ``stream``."""
        self.call("cuMemsetD8Async", address, value, size, stream)

    def calls(self):
        """How often each driver and NVML function has been called, by name."""
        text = ctypes.create_string_buffer(1 << 16)
        self.call("simCalls", text, len(text) - 1)
        counts = map(str.split, text.value.decode().splitlines())
        return {name: int(count) for name, count in counts if not name.startswith("sim")}

    def contexts(self):
        """How many GPUs have a context of this process."""
        return self.get("simContexts")

    def allocations(self):
        """How many allocations of any kind this process holds."""
        return self.get("simAllocations")

    def vram_bytes(self, gpu=0):
        """The VRAM this process holds, without its context."""
        return self.get("simVramBytes", gpu)

    def free_bytes(self, gpu=0):
        """The VRAM that no process holds."""
        return self.get("simFreeBytes", gpu)

    def host_bytes(self):
        """The host memory that is pinned, or mapped for a device."""
        return self.get("simHostBytes")
