"""``close_context()``, on the simulator. TensorFlow's side of it is in ``test_tensorflow.py``."""

import subprocess
import textwrap

import pytest
import simulated

REFUSAL = """
import pytest, reclaim
def refusal(*device):
    with pytest.raises(reclaim.ReclaimError) as caught:
        reclaim.close_context(*device)
    assert "cuDevicePrimaryCtxReset_v2" not in sim.calls()
    return str(caught.value)
"""


def run(code, runner=simulated.run):
    runner(REFUSAL + textwrap.dedent(code))


@pytest.mark.parametrize("typed", ["1", "'1'", "'cuda:1'", "'/GPU:1'"])
def test_it_returns_all_of_one_gpu_and_leaves_the_other(typed):
    run(f"""
        sim.allocate(GiB, device=0)
        sim.allocate(4 * GiB, device=1)
        sim.fill_default_pool(2 * GiB, device=1)
        report = reclaim.close_context({typed}, force=True)
        assert report.confirmed and report.freed_bytes == 6 * GiB + CONTEXT_BYTES, report
        assert sum(item.bytes for item in report.dropped) == report.freed_bytes, report
        assert (sim.contexts(), sim.vram_bytes(0), sim.vram_bytes(1)) == (1, GiB, 0)
    """)


def test_it_destroys_an_unknown_librarys_memory_only_when_asked():
    run("""
        from shells import Book
        sim.allocate(GiB)
        assert "%vram close 0 --force" in refusal() and sim.vram_bytes() == GiB
        with Book() as book:
            book.run("%vram close --force")
        assert (sim.contexts(), sim.vram_bytes()) == (0, 0)
    """)


@pytest.mark.parametrize(
    ("path", "is_unknown"),
    [("llama/libggml.so", True), ("numpy/libkernels.so", False), ("nvidia/libcublas.so", False)],
)
def test_it_names_an_unknown_library_with_kernels(tmp_path, path, is_unknown):
    library = tmp_path / "site-packages" / path
    library.parent.mkdir(parents=True)
    source = b'__attribute__((section(".nv_fatbin"))) const char kernels[] = "ptx";'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, check=True)
    run(f"""
        import numpy
        sim.start()
        ctypes.CDLL({str(library)!r})
        assert ({library.name!r} in refusal()) == {is_unknown}
    """)


@pytest.mark.parametrize("view", ["full", "empty"])
def test_pool_and_mapped_memory_outlive_the_context_and_are_not_reported_as_freed(view):
    run(f"""
        sim.container({view!r})
        sim.add_process(os.getppid(), 3 * GiB)
        sim.allocate(GiB)
        sim.get("cuMemAllocAsync", 2 * GiB, 0)
        sim.create(GiB)
        report = reclaim.close_context(force=True)
        assert (sim.contexts(), sim.vram_bytes()) == (0, 3 * GiB)
        assert report.freed_bytes == GiB + CONTEXT_BYTES, report
        if {view == "full"}:
            assert sum(item.bytes for item in report.dropped) == report.freed_bytes, report
            assert report.notes[0].startswith("3.0 GiB stays on GPU 0")
            assert reclaim.status().gpus[0].native_bytes == 3 * GiB
    """)


def test_it_refuses_under_an_allocator_library_even_when_forced():
    run("""
        library = ctypes.CDLL(reclaim.allocator_path("async"))
        assert library.custom_malloc(ctypes.c_ssize_t(MiB), 0, None)
        with pytest.raises(reclaim.ReclaimError, match="pluggable allocator has started"):
            reclaim.close_context(force=True)
    """)


def test_it_creates_no_context_to_close():
    run("""
        assert "nothing to close" in refusal()
        sim.start(1)
        assert "it has one on GPU 1" in refusal(0)
        assert sim.contexts() == 1
    """)


def test_it_refuses_once_torch_has_started():
    run(
        """
        kept = torch.arange(4).cuda()
        assert "torch has started on it" in refusal()
        assert kept.tolist() == [0, 1, 2, 3]
        """,
        simulated.run_with_torch,
    )


def test_it_refuses_when_a_framework_cannot_say():
    run("""
        import types
        sim.start()
        sys.modules["jax"] = types.ModuleType("jax")
        assert "JAX may have started on it" in refusal()
    """)


def test_it_refuses_while_a_thread_works():
    run("""
        import numpy, threading
        sim.start()
        turns = numpy.zeros(1)
        def spin():
            while True:
                turns[0] += 1
        threading.Thread(target=spin, daemon=True).start()
        while not turns[0]:
            pass
        assert "another thread" in refusal()
    """)


@pytest.mark.parametrize(
    ("line", "advice"),
    [("%vram close -1", "such as 0"), ("%vram close all", "such as 0"), ("%vram close 9", "GPU 9")],
)
def test_the_magic_explains_a_mistake(book, line, advice):
    assert advice in book.run(line, raises="UsageError")
