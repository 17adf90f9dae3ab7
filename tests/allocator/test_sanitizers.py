"""The `unsafe` code under valgrind on the simulator, and under compute-sanitizer on a GPU.

Importing torch under valgrind takes minutes, so that test needs VRAMRECLAIM_TEST_SLOW=1.
"""

import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import simulated

OURS = re.compile(r"/reclaim/(_core|lib/libvramreclaim)")

ALLOCATOR = """
import reclaim
from allocator_contract import *
allocator = Allocator({name!r}, reclaim.allocator_path({name!r}))
check_bad_arguments_change_nothing(allocator)
check_threads_streams_and_devices_keep_their_bytes(allocator)
check_a_graph_keeps_its_blocks_until_it_is_destroyed(allocator)
"""
WALK = """
import gc, numpy, reclaim
gc.disable()
crowd = [[n] for n in range(100_000)]
arrays = [numpy.full(1 << 17, n) for n in range(8)]
loop = [numpy.ones(1 << 18), numpy.array([crowd, None], object)]
loop.append(loop)
del loop
assert reclaim.holders("arrays").holders and reclaim.free_all().dropped
assert reclaim.park("arrays", to="disk").moved
del arrays[::2]
assert reclaim.restore().moved and [array.max() for array in arrays] == [1, 3, 5, 7]
"""
MOVES = """
import torch, reclaim
from roundtrips import fingerprints, random_tensors
tensors = random_tensors(0, "cuda:0") + [torch.arange(n * 777).cuda() for n in (1, 2, 3, 2000)]
before = fingerprints(tensors)
for to in ("ram", "disk"):
    assert reclaim.park("tensors", to=to).moved and reclaim.restore("tensors").moved
lender = bytearray(1 << 20)
borrower = torch.frombuffer(lender, dtype=torch.uint8)
assert reclaim.park("borrower", to="disk").skipped
reclaim.free_all(compact=True)
assert fingerprints(tensors) == before
"""
SPILL_AND_USE = """
assert reclaim.spill("tensors").moved and (tensors[-1] + 1).sum() > 0
assert reclaim.restore().moved and fingerprints(tensors) == before
"""


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"{tool} is not installed")


def our_errors(code, environment, folder):
    """Python and the loader have errors of their own, so only those beneath our code count."""
    log = folder / "valgrind.xml"
    command = ["valgrind", "--xml=yes", f"--xml-file={log}", "--undef-value-errors=no"]
    command += ["--child-silent-after-fork=yes", sys.executable, "-c", code]
    assert subprocess.call(command, env=environment | {"PYTHONMALLOC": "malloc"}) == 0
    found = []
    for error in ElementTree.parse(log).iter("error"):
        libraries = [library.text for library in error.find("stack").iter("obj")]
        is_loaders = any("/ld-linux" in library for library in libraries[:2])
        is_leak = error.findtext("kind").startswith("Leak")
        if any(map(OURS.search, libraries)) and not is_loaders and not is_leak:
            found.append(ElementTree.tostring(error, "unicode"))
    return found


@needs("valgrind")
@pytest.mark.parametrize("name", ["managed", "cpu", "async", "spill"])
def test_an_allocator_under_valgrind(name, tmp_path):
    assert our_errors(ALLOCATOR.format(name=name), simulated.environment(), tmp_path) == []


@needs("valgrind")
def test_the_walk_and_parked_arrays_under_valgrind(tmp_path):
    assert our_errors(WALK, simulated.environment(), tmp_path) == []


@needs("valgrind")
@pytest.mark.skipif(not os.environ.get("VRAMRECLAIM_TEST_SLOW"), reason="it takes minutes")
def test_moves_under_valgrind(tmp_path):
    assert our_errors(MOVES, simulated.torch_environment(), tmp_path) == []


@pytest.mark.gpu
@needs("compute-sanitizer")
@pytest.mark.parametrize(
    "code",
    [MOVES + SPILL_AND_USE]
    + [
        f"from allocator_workloads import *\ninstall('hooked', {name!r})\ncheck_copies()\ntrain()"
        for name in ("cpu", "async", "spill")
    ],
    ids=["moves", "cpu", "async", "spill"],
)
def test_under_compute_sanitizer(code):
    # Asking the driver about an address that it does not know counts as an API error.
    command = ["compute-sanitizer", "--error-exitcode=9", "--report-api-errors=no"]
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {"PYTHONPATH": paths, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    assert subprocess.call([*command, sys.executable, "-c", code], env=environment) == 0
