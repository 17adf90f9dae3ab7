"""``allow_growth()``, and the driver's pool that it puts JAX and TensorFlow on."""

import ast

import pytest
import simulated

TENSORFLOW = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "TF_GPU_ALLOCATOR": "cuda_malloc_async"}
JAX = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
ON_DEMAND = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", PREALLOCATE: "false"}
LOAD = (
    "from shells import InteractiveShell; shell = InteractiveShell.instance(); "
    "magic = lambda name: shell.run_line_magic(name, 'vramreclaim'); magic('load_ext')"
)


def settings_after(code, **variables):
    printed = simulated.run(
        f"""
        import reclaim
        {code}
        assert not {{"jax", "tensorflow"}} & set(sys.modules) and "cuInit" not in sim.calls()
        print({{name: os.environ[name] for name in {[*TENSORFLOW, *JAX]} if name in os.environ}})
        """,
        **variables,
    )
    return ast.literal_eval(printed)


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ("pass", ON_DEMAND),
        ("magic('reload_ext')", ON_DEMAND),
        ("magic('reload_ext'); magic('unload_ext')", {}),
        ("reclaim.allow_growth(); magic('unload_ext')", TENSORFLOW | JAX),
        (f"os.environ['{PREALLOCATE}'] = '1'; magic('unload_ext')", {PREALLOCATE: "1"}),
    ],
)
def test_loading_chooses_no_allocator_and_unloading_undoes_it(then, expected):
    assert settings_after(f"{LOAD}; {then}") == expected


def test_unloading_leaves_what_was_set_before():
    assert settings_after(f"{LOAD}; magic('unload_ext')", **ON_DEMAND) == ON_DEMAND


def test_without_an_nvidia_gpu_loading_sets_nothing_and_no_pool_is_chosen():
    assert settings_after(LOAD, CUDA_VISIBLE_DEVICES="") == {}
    assert settings_after("reclaim.allow_growth()", CUDA_VISIBLE_DEVICES="") == ON_DEMAND


def test_unified_memory_is_left_alone():
    assert settings_after(f"{LOAD}; reclaim.allow_growth()", TF_FORCE_UNIFIED_MEMORY="1") == {}


@pytest.mark.parametrize(
    ("users", "ours"),
    [
        ({"TF_FORCE_GPU_ALLOW_GROWTH": "true"}, TENSORFLOW | JAX),  # as on Colab
        ({"TF_FORCE_GPU_ALLOW_GROWTH": "false"}, JAX),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "False"}, TENSORFLOW | JAX),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, TENSORFLOW),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, TENSORFLOW | JAX),
    ],
)
def test_a_setting_of_the_users_wins(users, ours):
    assert settings_after("reclaim.allow_growth()", **users) == ours | users


def test_a_fixed_share_for_jax_is_left_alone():
    check = "assert 'XLA_PYTHON_CLIENT_MEM_FRACTION' in reclaim.allow_growth().notes[0]"
    assert settings_after(check, XLA_PYTHON_CLIENT_MEM_FRACTION=".5") == TENSORFLOW


def test_a_gpu_that_may_have_no_pool_gets_growth_alone():
    settings = settings_after("sim.vgpu(); reclaim.allow_growth()")
    assert list(settings) == ["TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE"]


def test_the_pool_is_counted_predicted_and_trimmed():
    simulated.run("""
        import reclaim
        sim.fill_default_pool(3 * GiB, device=1)
        in_use = sim.get("cuMemAllocAsync", GiB, 0)
        assert reclaim.status().gpus[1].cache_bytes == 2 * GiB
        assert reclaim.free_all(dry_run=True).freed_bytes == 2 * GiB
        report = reclaim.free_all()
        assert report.confirmed and report.freed_bytes == 2 * GiB, report
        assert [item.name for item in report.dropped] == ["driver pool cache"]
        assert sim.vram_bytes(1) == GiB and sim.contexts() == 1
    """)


def test_what_the_pool_returns_at_the_first_wait_is_counted():
    simulated.run("""
        import reclaim
        sim.start()
        sim.call("cuMemFreeAsync", sim.get("cuMemAllocAsync", GiB, 0), 0)
        assert reclaim.free_all().freed_bytes == GiB
    """)


def test_a_gpu_without_pools_is_no_error():
    simulated.run("""
        import reclaim
        sim.start()
        sim.fail("cuDeviceGetDefaultMemPool", 801)  # not supported
        assert reclaim.free_all().notes == []
    """)
