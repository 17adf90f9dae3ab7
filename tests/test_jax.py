"""Real JAX on the CPU."""

from importlib.util import find_spec

import pytest
import simulated
from shells import MiB, held

pytestmark = pytest.mark.skipif(not find_spec("jax"), reason="needs the frameworks group")


@pytest.fixture
def book(book):
    book.run("""
        import jax, jax.numpy as jnp, numpy as np
        def ones(mib):
            return jnp.ones(mib << 18, device=jax.devices("cpu")[0]).block_until_ready()
        def large_arrays():
            return sum(array.nbytes >= 2**20 for array in jax.live_arrays("cpu"))
    """)
    return book


def test_looking_starts_no_backend():
    simulated.run("""
        import jax, reclaim
        results = reclaim.status(), reclaim.holders(), reclaim.free_all(), reclaim.allow_growth()
        assert not any(result.notes for result in results), results
        assert not jax._src.xla_bridge.backends_are_initialized()
        assert sim.contexts() == 0
    """)


def test_memory_shared_through_dlpack_counts_once(book):
    book.run("x = ones(8); tensor = torch.from_dlpack(x); array = np.asarray(x)")
    assert {share.name for share in held(book)["x"].shared_with} == {"tensor", "array"}
    assert book["reclaim.holders('x tensor array').totals[0].held_bytes"] == 8 * MiB


def test_a_donated_array_holds_nothing(book):
    book.run("x = ones(8); y = jax.jit(lambda v: v + 1, donate_argnums=0)(x)")
    rows = held(book)
    assert "x" not in rows and rows["y"].bytes == 8 * MiB


def test_a_sharded_array_counts_each_shard_once():
    simulated.run(
        """
        import jax, numpy as np, reclaim
        mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu"))
        sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
        x = (jax.device_put(np.ones(2 * MiB, "float32"), sharding) + 1).block_until_ready()
        half = x.addressable_shards[0].data
        first, second = reclaim.holders().holders[:2]
        assert (first.name, first.bytes, first.alone_bytes) == ("x", 8 * MiB, 4 * MiB)
        assert (second.name, second.bytes) == ("half", 4 * MiB)
        """,
        JAX_NUM_CPU_DEVICES="2",
        JAX_PLATFORMS="cpu",
    )


def test_release_names_who_still_holds_the_array(book):
    book.run("x = ones(8); state = {'w': x}; report = reclaim.release('x')")
    assert "x" not in book
    assert book["report.next"] == "%vram release state"
    assert book["float(state['w'][0])"] == 1


def test_an_array_that_only_tracing_kept_is_freed(book):
    book.run("""
        class Model:
            def __init__(self):
                self.weights = ones(8)
        apply = jax.jit(lambda model, x: (model.weights * x).sum(), static_argnums=0)
        apply(Model(), 1.0).block_until_ready();
    """)
    assert held(book)["jax.jit's caches"].bytes == 8 * MiB
    book.run("report = reclaim.free_all()")
    assert book["report.dropped[0].name"] == "jax.jit's caches"
    assert book["large_arrays()"] == 0


def test_compiled_code_stays_while_its_arrays_are_wanted(book):
    book.run("""
        weights, traces = ones(8), []
        apply = jax.jit(lambda x: traces.append(1) or (weights * x).sum())
        apply(1.0), reclaim.free_all(), apply(1.0);
    """)
    assert book["traces"] == [1]
