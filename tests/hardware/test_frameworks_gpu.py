"""CuPy, Numba, JAX and TensorFlow on a real GPU, each test in a process of its own.

Closing a context can disturb a GPU that others share, so it runs only with
VRAMRECLAIM_TEST_CLOSE=1.
The ``full_gpu`` tests take most of the VRAM: run nothing beside them.
"""

import os
import subprocess
import sys
import textwrap
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.gpu

PRELUDE = """
import reclaim
from shells import GiB, InteractiveShell, MiB

def load_extension():
    shell = InteractiveShell.instance(user_module=__import__("__main__"))
    shell.run_line_magic("load_ext", "vramreclaim")

def load_with_pools():
    load_extension()
    reclaim.allow_growth()

def own_bytes():
    gpu = reclaim.status().gpus[0]
    if gpu.native_bytes is None:
        return gpu.used_bytes
    return gpu.tensor_bytes + gpu.cache_bytes + gpu.native_bytes

def on_gpu():
    print(found := reclaim.holders())
    assert not found.notes
    return {row.name: row for row in found.holders if row.device == "cuda:0"}
"""


def run(code, *needs):
    for module in needs:
        if not find_spec(module):
            pytest.skip(f"needs {module}")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "XLA_"))}
    result = subprocess.run(
        [
            sys.executable,
            "-u",
            "-W",
            "error::FutureWarning:__main__",
            "-c",
            PRELUDE + textwrap.dedent(code),
        ],
        env={**inherited, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    print(result.stdout)
    assert result.returncode == 0, result.stderr


def test_four_frameworks_in_one_kernel():
    run(
        """
        load_with_pools()
        import cupy, jax.numpy as jnp, numpy, torch
        from numba import cuda
        vars(numpy).setdefault("row_stack", numpy.vstack)  # numba-cuda 0.30 on NumPy 2.5

        @cuda.jit
        def fill(array):
            array[cuda.grid(1)] = 1

        def make(count):
            numba_array = cuda.device_array(count, "float32")
            fill[count // 256, 256](numba_array)
            tensor = torch.ones(count, device="cuda")
            return tensor, cupy.ones(count, "f"), numba_array, jnp.ones(count)

        def all_compute():
            t, c, n, j = make(256)
            return [float(x.sum()) for x in (t, c, n.copy_to_host(), j)] == [256] * 4

        assert all_compute()
        reclaim.free_all()
        t, c, n, j = make(GiB // 2)
        rows = on_gpu()
        print(status := reclaim.status())
        assert [rows[name].alone_bytes for name in "tcnj"] == [2 * GiB] * 4
        counted = {use.name: use.tensor_bytes // GiB for use in status.gpus[0].frameworks}
        assert [counted[name] for name in ("torch", "CuPy", "Numba", "JAX")] == [2] * 4

        before = own_bytes()
        del t, c, n, j
        print(report := reclaim.free_all())
        print("returned", before - own_bytes(), "of", 8 * GiB, "in", report.seconds)
        assert report.confirmed and not report.notes
        assert min(report.freed_bytes, before - own_bytes()) >= 0.99 * 8 * GiB
        assert all_compute()
        """,
        "cupy",
        "jax",
        "numba_cuda",
    )


def test_memory_shared_between_frameworks_counts_once():
    run(
        """
        load_with_pools()
        import cupy, jax.numpy as jnp, torch
        from numba import cuda
        t = torch.ones(64 * MiB, device="cuda")
        c, n, j = cupy.from_dlpack(t), cuda.as_cuda_array(t), jnp.from_dlpack(t).block_until_ready()
        own = cupy.ones(64 * MiB, "f")
        borrowed = torch.from_dlpack(own)
        rows = on_gpu()
        assert {share.name for share in rows["t"].shared_with} == set("cnj")
        assert reclaim.holders("t c n j own borrowed").totals[0].held_bytes == 512 * MiB
        print(parked := reclaim.park("own", "t"))
        assert parked.skipped and t.is_cuda and borrowed.is_cuda
        print(reclaim.release("t", "own"))
        assert [float(x.sum()) for x in (c, j, borrowed)] == [64 * MiB] * 3
        del c, n, j, borrowed
        print(report := reclaim.free_all())
        assert report.freed_bytes >= 512 * MiB
        """,
        "cupy",
        "jax",
        "numba_cuda",
    )


JAX_ALONE = """
    import jax.numpy as jnp
    float(jnp.ones(1).sum())
    bare = own_bytes()
    x = jnp.ones(GiB).block_until_ready()
    assert on_gpu()["x"].bytes == 4 * GiB
    del x
    print(report := reclaim.free_all())
    print("MiB after one small array", bare >> 20, "and at the end", own_bytes() >> 20)
"""


def test_jax_alone_ends_at_the_bare_context():
    check = """
    assert own_bytes() <= bare + 8 * MiB < GiB and report.confirmed and not report.notes
    assert report.freed_bytes >= 4 * GiB
    assert not reclaim.allow_growth().too_late
    """
    run(f"    load_with_pools(){JAX_ALONE}{check}", "jax")


def test_loading_leaves_jax_its_limit_and_its_statistics():
    code = """
        load_extension()
        import jax
        x = jax.numpy.ones(64 * MiB).block_until_ready()
        stats = jax.devices()[0].memory_stats()
        assert stats["bytes_limit"] > GiB and stats["bytes_in_use"] >= 256 * MiB, stats
        assert own_bytes() < 4 * GiB
    """
    run(code, "jax")


def test_full_gpu_jax_that_started_first_is_explained():
    check = """
    print(growth := reclaim.allow_growth())
    assert growth.too_late == ["JAX"] and growth.notes == report.notes
    assert reclaim.free_all(dry_run=True).freed_bytes == report.freed_bytes == 0
    assert report.overhead[0].name == "unused, but kept by JAX"
    """
    run(JAX_ALONE + check, "jax")


def test_cupy_fft_plans_go_and_a_graphs_memory_stays():
    run(
        """
        import cupy
        pool = cupy.get_default_memory_pool()
        cupy.fft.fft(cupy.ones(2**20 + 1, "complex64"))
        print(report := reclaim.free_all())
        assert pool.total_bytes() == 0 and not report.held

        x = cupy.ones(MiB)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            (x + 1) * 2
            stream.begin_capture()
            y = (x + 1) * 2
            graph = stream.end_capture()
        cached = pool.free_bytes()
        assert "CUDA graph" in reclaim.free_all().notes[0] and pool.free_bytes() == cached > 0
        graph.launch(stream)
        stream.synchronize()
        assert float(y[-1]) == 4
        """,
        "cupy",
    )


@pytest.mark.parametrize(
    ("variant", "limit", "on_host"),
    [("async", None, 0), ("cpu", None, 512), ("spill", "256MiB", 256)],
)
def test_cupy_draws_from_the_variants(variant, limit, on_host):
    run(
        f"""
        import cupy
        earlier = cupy.ones(8)
        print(reclaim.use_allocator({variant!r}, {limit!r}))
        x, small = cupy.ones(128 * MiB, "f"), cupy.ones(8)
        assert float(x.sum() + small.sum() + earlier.sum()) == 128 * MiB + 16
        print(status := reclaim.status())
        on_host = sum(use.tensor_bytes for use in status.host.frameworks)
        assert abs(on_host - {on_host} * MiB) <= 4 * MiB
        assert on_gpu()["x"].alone_bytes == 512 * MiB
        try:
            cupy.empty(1 << 42, "uint8")
            raise AssertionError("4 TiB fitted")
        except cupy.cuda.memory.OutOfMemoryError:
            pass

        reclaim.use_allocator("default")
        assert cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc
        del x
        print(report := reclaim.free_all())
        assert report.freed_bytes >= (508 - {on_host}) * MiB
        assert not reclaim.status().host.frameworks
        """,
        "cupy",
    )


def test_tensorflow_gives_its_memory_back():
    run(
        """
        load_with_pools()
        import tensorflow as tf
        x = tf.Variable(tf.ones(GiB // 2))
        assert on_gpu()["x"].bytes == 2 * GiB
        assert reclaim.release("x").freed_bytes >= 0.99 * 2 * GiB
        assert float(tf.reduce_sum(tf.ones(8))) == 8
        """,
        "tensorflow",
    )


@pytest.mark.skipif(
    os.environ.get("VRAMRECLAIM_TEST_CLOSE") != "1", reason="set VRAMRECLAIM_TEST_CLOSE=1"
)
def test_full_gpu_closing_after_tensorflow_lets_torch_have_the_gpu():
    run(
        """
        import tensorflow as tf
        float(tf.reduce_sum(tf.ones(MiB)))
        taken = own_bytes()
        print(report := reclaim.close_context())
        assert report.confirmed and report.freed_bytes >= 0.99 * taken
        import torch
        assert torch.ones(8, device="cuda").sum() == 8
        """,
        "tensorflow",
    )
