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
        jax.clear_caches()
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
    assert held(book)["jax.jit's caches"].bytes // MiB == 8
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


def test_no_other_function_is_traced_again(book):
    book.run("""
        class Model:
            def __init__(self):
                self.weights = ones(8)
        scale, traces = 2.0, []
        predict = jax.jit(lambda x: traces.append(1) or x * scale)
        apply = jax.jit(lambda model, x: (model.weights * x).sum(), static_argnums=0)
        predict(1.0), jax.grad(predict)(1.0), apply(Model(), 1.0).block_until_ready()
        scale = 10.0
        reclaim.free_all();
    """)
    assert book["large_arrays()"] == 0
    assert book["float(predict(1.0)), float(jax.grad(predict)(1.0)), traces"] == (2, 2, [1])


@pytest.mark.parametrize(
    "cell",
    [
        "table = ones(8)\napply = jax.jit(lambda _: table[0] * scale)\nargument = 0\n"
        "apply(0)\ndel table",
        "argument = Model(0)\napply(argument), apply(Model(8));",
        "Model.__eq__, Model.__hash__ = lambda *_: True, lambda _: 0\n"
        "apply(Model(8))\nargument = Model(0)",
    ],
)
def test_a_trace_that_can_still_be_used_stays_and_is_named(book, cell):
    book.run("""
        class Model:
            def __init__(self, mib):
                self.weights = ones(mib)
        scale = 2.0
        apply = jax.jit(lambda model: jnp.asarray(scale), static_argnums=0)
    """)
    book.run(cell)
    book.run("scale = 10.0\nreport = reclaim.free_all()")
    assert book["float(apply(argument))"] == 2
    assert "jax.jit's caches" not in [item.name for item in book["report.dropped"]]
    assert "clear_cache()" in held(book)["jax.jit's caches"].advice


def test_a_scope_frees_a_model_that_was_a_static_argument(book):
    book.run("""
        class Model:
            def __init__(self):
                self.weights = ones(8)
        with reclaim.scope():
            model = Model()
            jax.jit(lambda model: model.weights.sum(), static_argnums=0)(model).block_until_ready()
    """)
    assert book["large_arrays()"] == 0
