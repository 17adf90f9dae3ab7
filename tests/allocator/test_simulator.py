"""The simulator must catch the mistakes that a pager can make."""

import signal
import subprocess
import textwrap

import pytest
import simulated

PAGER = """
SIZE = 4 * MiB
sim.start()
in_vram = sim.create(SIZE)
address = sim.map(in_vram, SIZE)
ctypes.memset(address, 7, SIZE)

def holds(value, at=address):
    return ctypes.string_at(at, SIZE) == bytes([value]) * SIZE

def evict(copy=True):
    on_host = sim.create(SIZE, on_host=True)
    window = sim.map(on_host, SIZE)
    if copy:
        sim.call("cuMemcpy", window, address, SIZE)
    sim.call("cuMemUnmap", window, SIZE)
    sim.call("cuMemUnmap", address, SIZE)
    sim.map(on_host, SIZE, address)
    sim.call("cuMemRelease", in_vram)
"""


def run(code):
    simulated.run(PAGER + textwrap.dedent(code))


@pytest.mark.parametrize("copy", [True, False])
def test_an_eviction_keeps_the_bytes_only_if_it_copies_them(copy):
    run(f"""
        evict(copy={copy})
        assert holds(7) == {copy} and (sim.vram_bytes(), sim.host_bytes()) == (0, SIZE)
    """)


def test_a_handle_has_one_set_of_bytes_and_lives_while_it_is_mapped():
    run("""
        alias = sim.map(in_vram, SIZE)
        sim.call("cuMemRelease", in_vram)
        ctypes.memset(alias, 9, SIZE)
        assert holds(9)
        sim.call("cuMemUnmap", address, SIZE)
        assert holds(9, alias) and sim.vram_bytes() == SIZE
        sim.call("cuMemUnmap", alias, SIZE)
        assert sim.vram_bytes() == 0
    """)


def test_a_range_cannot_be_unmapped_under_queued_work():
    run("""
        stream = sim.get("cuStreamCreate", 0)
        sim.write_later(address, 9, SIZE, stream)
        assert sim.attempt("cuMemUnmap", address, SIZE) == NOT_READY
        sim.call("cuStreamSynchronize", stream)
        evict()
        assert holds(9)
    """)


def test_a_mapping_is_replaced_only_whole_and_after_it_is_unmapped():
    run("""
        assert sim.attempt("cuMemMap", address, SIZE, 0, sim.create(SIZE), 0)
        assert sim.attempt("cuMemUnmap", address, SIZE // 2)
        assert sim.attempt("cuMemAddressFree", address, SIZE)
        assert holds(7)
    """)


@pytest.mark.parametrize("remap", [False, True], ids=["unmapped", "mapped without access"])
def test_an_inaccessible_range_faults(remap):
    with pytest.raises(AssertionError, match=f"exit -{signal.SIGSEGV:d}(?s:.*)about to read"):
        run(f"""
            sim.call("cuMemUnmap", address, SIZE)
            if {remap}:
                sim.call("cuMemMap", address, SIZE, 0, in_vram, 0)
            assert sim.attempt("cuMemsetD8Async", address, 1, SIZE, 0)
            print("about to read", flush=True)
            holds(7)
        """)


def test_the_platforms_own_mappings_can_page():
    command = ["cargo", "test", "-q", "-p", "vramreclaim-platform", "--test", "vmm", "--"]
    output = subprocess.check_output(
        [*command, "--ignored"], cwd=simulated.SUPPORT, env=simulated.environment(), text=True
    )
    assert "1 passed" in output
