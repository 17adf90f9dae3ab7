"""What holds for every framework, and CuPy and Numba as far as they go without a GPU."""

import textwrap
from importlib.util import find_spec

import pytest
import simulated


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason="needs the frameworks group")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("cupy", "CuPy"),
        ("jax", "JAX"),
        ("numba.cuda.cudadrv.driver", "Numba"),
        ("pyarrow.lib", "Arrow"),
        ("tensorflow", "TensorFlow"),
    ],
)
def test_a_half_imported_framework_costs_one_line(module, name):
    simulated.run(f"""
        import types, numpy, reclaim
        for half in {{{module!r}, {module.partition(".")[0]!r}}}:
            sys.modules[half] = types.ModuleType(half)
        values = numpy.ones(MiB)
        for result in reclaim.status(), reclaim.holders(), reclaim.free_all():
            assert [note.partition(" could not ")[0] for note in result.notes] == [{name!r}], result
        assert reclaim.release("values").dropped[0].bytes == 8 * MiB
        assert reclaim.allow_growth().settings
    """)


@needs("cupy")
def test_cupy_views_count_once_and_cuda_is_not_started():
    simulated.run("""
        import cupy, pytest, reclaim
        assert not reclaim.free_all().notes and "cuInit" not in sim.calls()
        memory = cupy.cuda.UnownedMemory(sim.allocate(8 * MiB, device=1), 8 * MiB, None, 1)
        x = cupy.ndarray(MiB, "float64", cupy.cuda.MemoryPointer(memory, 0))
        corner = x[:1]
        del memory
        rows = [(row.name, row.device, row.shared_bytes) for row in reclaim.holders().holders]
        assert rows == [("x", "cuda:1", 8 * MiB), ("corner", "cuda:1", 8 * MiB)], rows

        for move in reclaim.park, reclaim.spill:
            assert "cupy view cannot be moved" in move("x").skipped[0].name
        with pytest.raises(reclaim.ReclaimError, match="the data of corner, x would be lost"):
            reclaim.close_context(1)
        cupy.cuda.set_allocator(None)
        with pytest.raises(reclaim.ReclaimError, match="CuPy has started"):
            reclaim.close_context(1)
    """)


# Numba's own context and memory manager, with the simulator in place of its driver bindings.
NUMBA = """
import types, pytest, reclaim
from numba.cuda.cudadrv import driver
assert not reclaim.free_all().notes and "cuInit" not in sim.calls()

def cuMemFree(address):
    sim.free(int(address))
driver.driver.cuMemAlloc = lambda size: driver.binding.CUdeviceptr(sim.allocate(size))
driver.driver.cuMemFree = cuMemFree
driver._logger = driver.make_logger()
device = driver.driver.devices[0] = types.SimpleNamespace(id=0)
context = device.primary_context = driver.Context(device, None)
context.memory_manager.deallocations.memory_capacity = 16 * GiB
"""


@needs("numba_cuda")
def test_numba_memory_goes_back_with_its_last_view():
    code = """
        whole = context.memalloc(64 * MiB)
        part = whole.view(0, 8)
        del device, context
        rows = [(row.name, row.shared_bytes) for row in reclaim.holders().holders]
        assert rows == [("whole", 64 * MiB), ("part", 64 * MiB)], rows
        assert reclaim.release("whole").freed_bytes == 0
        with pytest.raises(reclaim.ReclaimError, match="Numba has started"):
            reclaim.close_context()

        del part
        assert reclaim.status().gpus[0].cache_bytes == sim.vram_bytes() == 64 * MiB
        report = reclaim.free_all()
        assert report.confirmed and report.freed_bytes == 64 * MiB, report
        assert sim.vram_bytes() == 0
    """
    simulated.run(NUMBA + textwrap.dedent(code))
