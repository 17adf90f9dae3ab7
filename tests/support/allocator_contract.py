"""What every variant promises, checked through its C exports on the simulated driver.

``test_allocators_contract.py`` runs each function here in a process of its own: ``check_*`` on
every variant, and ``spill_*`` and ``managed_*`` on theirs.
"""

import ctypes
import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_size_t, c_ssize_t

from simulated import OUT_OF_MEMORY, UNKNOWN, GiB, MiB, Simulator

RAM = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Statistics(ctypes.Structure):
    _fields_ = (
        *((name, c_size_t * 4) for name in ("blocks", "allocated", "segments", "reserved")),
        *((name, c_size_t) for name in ("retries", "exhaustions", "vram", "host", "managed")),
    )


class Allocator:
    def __init__(self, name, path):
        self.name = name
        self.sim = Simulator()
        self.library = library = ctypes.CDLL(path)
        library.custom_malloc.argtypes = (c_ssize_t, c_int, c_size_t)
        library.custom_malloc.restype = c_size_t
        library.custom_free.argtypes = (c_size_t, c_size_t, c_int, c_size_t)
        library.vramreclaim_record_stream.argtypes = (c_size_t, c_size_t)
        library.vramreclaim_statistics.restype = Statistics

    def malloc(self, size, device=0, stream=0):
        return self.library.custom_malloc(size, device, stream)

    def free(self, address, device=0, stream=0):
        self.library.custom_free(address, 0, device, stream)

    def statistics(self, device=0):
        return self.library.vramreclaim_statistics(device)

    def new_stream(self):
        self.sim.start()
        return self.sim.get("cuStreamCreate", 0)

    def capture(self, stream, work):
        """Runs ``work`` in a capture, which must survive it. Returns the graph."""
        graph = c_size_t()
        self.sim.call("cuStreamBeginCapture_v2", stream, 0)
        work()
        self.sim.call("cuStreamEndCapture", stream, ctypes.byref(graph))
        return graph.value

    def assert_nothing_left(self):
        assert self.library.vramreclaim_trim() == 0
        sim = self.sim
        left = (sim.allocations(), sim.vram_bytes(0), sim.vram_bytes(1), sim.host_bytes())
        assert left == (0, 0, 0, 0), left
        assert self.statistics(0).reserved[0] == self.statistics(1).reserved[0] == 0


def holds(address, value, size):
    return ctypes.string_at(address, size) == bytes([value]) * size


def check_threads_streams_and_devices_keep_their_bytes(allocator):
    streams = [0, allocator.new_stream(), allocator.new_stream()]
    shared = []

    def work(seed):
        choose = random.Random(seed)
        for _ in range(200):
            size, value = choose.randint(1, 1 << choose.randint(4, 22)), choose.randint(1, 255)
            device, stream = choose.randint(0, 1), choose.choice(streams)
            address = allocator.malloc(size, device, stream)
            assert address and address % 256 == 0
            ctypes.memset(address, value, size)
            shared.append((address, value, size, device, stream))
            if len(shared) > 40:
                address, value, size, device, stream = shared.pop(choose.randrange(20))
                assert holds(address, value, size)
                allocator.free(address, device, stream)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    for address, value, size, device, stream in shared:
        assert holds(address, value, size)
        allocator.free(address, device, stream)
    allocator.assert_nothing_left()


def check_memory_is_where_the_variant_says(allocator):
    allocator.malloc(64 * MiB, device=1)
    sim, figures = allocator.sim, allocator.statistics(1)
    place = {"async": "vram", "spill": "vram", "cpu": "host", "managed": "managed"}[allocator.name]
    assert getattr(figures, place) == figures.allocated[0] == figures.reserved[0] == 64 * MiB
    assert (sim.vram_bytes(0), sim.vram_bytes(1)) == (0, figures.vram)
    assert (sim.host_bytes(), sim.contexts()) == (figures.host, 1)
    assert sim.get("cuCtxGetCurrent") == 0, "the caller's context is left as it was"


def check_plain_copies_work_between_gpus_without_peer_access(allocator):
    sim, size = allocator.sim, 256 * MiB
    sim.no_peer_access()
    sim.set_capacity(512 * MiB)
    ours, plain = allocator.malloc(MiB if allocator.name == "async" else size), sim.allocate(MiB, 1)
    ctypes.memset(ours, 7, MiB)
    sim.call("cuMemcpyAsync", plain, ours, MiB, 0)
    assert holds(plain, 7, MiB)

    pooled = sim.get("cuMemAllocAsync", MiB, 0)
    refused = sim.attempt("cuMemcpyAsync", pooled, ours, MiB, 0)
    assert refused, "the simulator must catch what a plain copy cannot handle"


def check_a_cached_block_costs_no_driver_call(allocator):
    def churn():
        for _ in range(5000):
            allocator.free(allocator.malloc(4096))
        return sum(allocator.sim.calls().values())

    warm = churn()
    assert churn() - warm < 50


def check_unfinished_work_never_touches_a_new_block(allocator):
    own, other = allocator.new_stream(), allocator.new_stream()
    for size in (4096, 32 * MiB):
        first = allocator.malloc(size, stream=own)
        allocator.sim.write_later(first, 0xEE, size, other)
        if allocator.name == "async":
            allocator.library.vramreclaim_record_stream(first, other)
        allocator.free(first, stream=own)

        second = allocator.malloc(size, stream=own)
        ctypes.memset(second, 0x11, size)
        allocator.sim.call("cuCtxSynchronize")
        assert holds(second, 0x11, size)
        allocator.free(second, stream=own)
    allocator.assert_nothing_left()


def check_trim_waits_for_the_device(allocator):
    stream = allocator.new_stream()
    address = allocator.malloc(MiB, stream=stream)
    allocator.sim.write_later(address, 0xEE, MiB, stream)
    allocator.free(address, stream=stream)
    allocator.assert_nothing_left()
    allocator.sim.call("cuCtxSynchronize")


def check_a_graph_keeps_its_blocks_until_it_is_destroyed(allocator):
    stream, captured = allocator.new_stream(), []
    allocator.free(allocator.malloc(32 * MiB, stream=stream), stream=stream)

    def work():
        for size in (4096, 32 * MiB, 32 * MiB):
            captured.append(allocator.malloc(size, stream=stream))
            allocator.free(captured[-1], stream=stream)

    graph = allocator.capture(stream, work)
    assert all(captured) and allocator.library.vramreclaim_trim() == 0
    for size in (4096, 32 * MiB):
        address = allocator.malloc(size, stream=stream)
        assert address not in captured
        allocator.free(address, stream=stream)
    for address in captured:
        ctypes.memset(address, 0, 4096)
    allocator.sim.call("cuGraphDestroy", graph)
    allocator.assert_nothing_left()


def check_an_announced_capture_survives_other_streams(allocator):
    stream = allocator.new_stream()
    allocator.free(allocator.malloc(64 * MiB))
    allocator.library.vramreclaim_begin_capture(0, 1, 0, None)
    allocator.capture(stream, lambda: allocator.free(allocator.malloc(128 * MiB)))
    allocator.library.vramreclaim_end_capture(0, 1, 0)
    allocator.assert_nothing_left()


def check_exhaustion_gives_null_and_passes(allocator):
    for size in (RAM + 16 * GiB, 1 << 62, (1 << 63) - 1):
        assert allocator.malloc(size) == 0
    assert allocator.statistics().exhaustions == 3
    address = allocator.malloc(MiB)
    assert address
    allocator.free(address)
    allocator.assert_nothing_left()


def check_the_cache_is_emptied_before_giving_up(allocator):
    allocator.free(allocator.malloc(20 * MiB))
    for function in (
        "cuMemAlloc_v2",
        "cuMemAllocManaged",
        "cuMemHostAlloc",
        "cuMemAllocFromPoolAsync",
    ):
        allocator.sim.fail(function, OUT_OF_MEMORY, times=1)
    assert allocator.malloc(4096)
    assert (allocator.statistics().retries, allocator.statistics().reserved[0]) == (1, 2 * MiB)


def check_bad_arguments_change_nothing(allocator):
    assert allocator.malloc(0) == allocator.malloc(-1) == 0
    allocator.free(0)
    allocator.assert_nothing_left()
    assert allocator.sim.calls() == {}, "none of that needs the driver"

    assert allocator.malloc(64, device=2) == allocator.malloc(64, device=-1) == 0
    address, foreign = allocator.malloc(4096), allocator.sim.allocate(MiB)
    for stranger in (0, foreign, address + 512, 0xDEAD):
        allocator.free(stranger)
        allocator.library.vramreclaim_record_stream(stranger, 0)
    assert allocator.statistics().blocks[0] == 1
    allocator.sim.free(foreign)

    for wrong_device in (1, 99, -1):
        allocator.free(address, wrong_device)
        assert allocator.statistics().blocks[0] == 0
    allocator.assert_nothing_left()


def check_a_forked_child_is_refused(allocator):
    address = allocator.malloc(4096)

    def child():
        allocator.free(address)
        assert allocator.malloc(4096) == 0 and allocator.library.vramreclaim_trim() != 0

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0 and allocator.statistics().blocks[0] == 1


def check_a_broken_context_gives_errors(allocator):
    address = allocator.malloc(64 * MiB)
    allocator.sim.break_context()
    allocator.free(address)
    assert allocator.malloc(128 * MiB) == 0 and allocator.library.vramreclaim_trim() != 0


def check_an_unknown_error_code_is_passed_on(allocator):
    allocator.free(allocator.malloc(64 * MiB))
    for code in (226, 721, 12345):
        allocator.sim.fail("cuCtxSynchronize", code, times=1)
        assert allocator.library.vramreclaim_trim() == code
    allocator.assert_nothing_left()


def exercise(allocator, stream, other):
    """Reaches every driver call that a variant makes. Any allocation may fail."""
    for size in (4096, 40 * MiB, 300 * MiB):
        if address := allocator.malloc(size, stream=stream):
            ctypes.memset(address + size - 1, 1, 1)
            allocator.library.vramreclaim_record_stream(address, other)
            allocator.free(address, stream=stream)

    def work():
        allocator.free(allocator.malloc(4096, stream=stream), stream=stream)

    allocator.sim.call("cuGraphDestroy", allocator.capture(stream, work))
    allocator.library.vramreclaim_trim()


def check_any_driver_call_may_fail(allocator):
    sim, fork = allocator.sim, multiprocessing.get_context("fork")
    sim.set_capacity(512 * MiB)
    results = fork.SimpleQueue()

    def trial(function=None, code=None, after=None):
        streams = allocator.new_stream(), allocator.new_stream()
        before = sim.calls()
        if function:
            sim.fail(function, code, after=after, times=1)
        exercise(allocator, *streams)
        if not function:
            results.put({name: n - before.get(name, 0) for name, n in sim.calls().items()})
        else:
            sim.fail(function, times=0)
        address = allocator.malloc(MiB)
        assert address
        allocator.free(address)
        allocator.assert_nothing_left()

    def run(*failure):
        process = fork.Process(target=trial, args=failure)
        process.start()
        process.join()
        assert process.exitcode == 0, failure

    run()
    calls = results.get()
    for own_call in ("cuStreamBeginCapture_v2", "cuStreamEndCapture", "cuGraphDestroy"):
        del calls[own_call]
    assert len(calls) > 15
    for function, count in calls.items():
        for after in range(count):
            run(function, (UNKNOWN, OUT_OF_MEMORY)[after % 2], after)


def spill_goes_on_in_host_memory(allocator):
    sim = allocator.sim
    sim.set_capacity(512 * MiB)
    address = allocator.malloc(256 * MiB)
    ctypes.memset(address, 7, 256 * MiB)
    assert sim.vram_bytes() > 128 * MiB and sim.vram_bytes() + sim.host_bytes() == 256 * MiB
    assert sim.free_bytes() >= 16 * MiB, "native libraries need room too"
    assert allocator.statistics().host == sim.host_bytes() > 0
    allocator.free(address)
    allocator.assert_nothing_left()


def spill_uses_idle_vram_first(allocator):
    allocator.sim.set_capacity(362 * MiB)
    allocator.free(allocator.malloc(4096))
    assert allocator.malloc(20 * MiB)
    assert (allocator.sim.vram_bytes(), allocator.sim.host_bytes()) == (20 * MiB, 0)


def spill_works_on_an_old_driver(allocator):
    allocator.sim.old_driver()
    allocator.sim.set_capacity(512 * MiB)
    address = allocator.malloc(256 * MiB)
    assert (allocator.sim.vram_bytes(), allocator.sim.host_bytes()) == (0, 256 * MiB)
    allocator.free(address)
    allocator.assert_nothing_left()


def spill_survives_any_refusal_of_host_pages(allocator):
    sim, not_permitted, operating_system = allocator.sim, 800, 304
    sim.set_capacity(512 * MiB)
    for function in ("cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess"):
        for code in (not_permitted, operating_system, UNKNOWN):
            sim.fail(function, code)
            address = allocator.malloc(256 * MiB)
            assert (sim.vram_bytes(), sim.host_bytes()) == (0, 256 * MiB), (function, code)
            allocator.free(address)
            allocator.assert_nothing_left()
        sim.fail(function, times=0)


def spill_lends_host_memory(allocator):
    malloc, free = (
        allocator.library.vramreclaim_host_malloc,
        allocator.library.vramreclaim_host_free,
    )
    malloc.argtypes, malloc.restype, free.argtypes = (c_size_t, c_int), c_size_t, (c_size_t,)
    assert malloc(RAM, 0) == malloc(MiB, 2) == 0
    address = malloc(4 * MiB, 0)
    assert (allocator.sim.vram_bytes(), allocator.sim.host_bytes()) == (0, 4 * MiB)
    allocator.sim.write_later(address, 1, 4 * MiB, allocator.new_stream())
    assert free(address) == 0
    allocator.sim.call("cuCtxSynchronize")
    allocator.assert_nothing_left()


def managed_adds_up(allocator):
    granted = sum(bool(allocator.malloc(4 * GiB)) for _ in range(RAM // GiB + 16))
    assert 16 * GiB <= (granted + 1) * 4 * GiB <= RAM + 20 * GiB


def managed_has_a_ceiling_for_each_gpu(allocator):
    def fill(device):
        blocks = iter(lambda: allocator.malloc(GiB, device), 0)
        return sum(GiB for _ in blocks)

    allocator.sim.set_capacity(4 * GiB, gpu=1)
    assert 15 * GiB <= fill(0) <= 16 * GiB + RAM
    assert 3 * GiB <= fill(1) <= 5 * GiB, "its own VRAM, and none of the RAM that GPU 0 may need"
