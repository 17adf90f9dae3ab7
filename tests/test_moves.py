"""park(), spill() and restore()."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import simulated
from roundtrips import fingerprints, random_tensors
from shells import MiB

import reclaim

TRAINING = """
def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64)).to(DEVICE)
    model[2].weight = model[0].weight
    return model, torch.optim.AdamW(model.parameters(), fused=DEVICE != "cpu")
def train(model, opt):
    losses = []
    for _ in range(3):
        losses.append(model(data).square().mean())
        losses[-1].backward()
        opt.step()
    return [loss.item() for loss in losses]
data = torch.randn(8, 64, device=DEVICE)
(model, opt), twin = build(), build()
"""


@pytest.fixture(
    params=[("cpu", "disk")]
    + [pytest.param(("cuda:0", to), marks=pytest.mark.gpu) for to in ("ram", "disk", "spill")],
    ids="-".join,
)
def route(request):
    return request.param


@pytest.fixture
def device(route):
    return route[0]


@pytest.fixture
def move(route):
    to = route[1]
    return reclaim.spill if to == "spill" else lambda *targets: reclaim.park(*targets, to=to)


def moved(report):
    assert report.skipped == []
    return sum(item.bytes for item in report.moved)


def test_a_round_trip_is_bit_exact(book, device, move):
    for seed in range(8):
        book.shell.push({"tensors": random_tensors(seed, device)})
        before = fingerprints(book["tensors"])
        away = moved(move("tensors"))
        assert away > 0 and fingerprints(book["tensors"]) == before
        assert moved(reclaim.restore("tensors")) == away
        assert fingerprints(book["tensors"]) == before
        assert {str(tensor.device) for tensor in book["tensors"]} == {device}


def test_training_resumes_to_the_same_losses(book, device, move):
    book.run(TRAINING + "assert train(model, opt) == train(*twin)")
    assert move("model").affected == ["opt"]
    assert {h.state for h in reclaim.holders("opt").holders} >= {"parked"} or move is reclaim.spill
    moved(reclaim.restore())
    book.run("assert train(model, opt) == train(*twin) and model[2].weight is model[0].weight")


@pytest.mark.gpu
@pytest.mark.parametrize("route", [("cuda:0", "spill")])
def test_training_with_spilled_state_gives_the_same_losses(book, device):
    book.run(TRAINING + "train(model, opt), train(*twin);\n%vram spill opt")
    book.run("assert train(model, opt) == train(*twin)")
    assert [item.name for item in reclaim.status().host.away] == ["spilled"]


@pytest.mark.saved_tensors
def test_a_pending_backward_survives(book, device, move):
    book.run(
        TRAINING + "loss = model(data).square().sum()\ntwin[0](data).square().sum().backward()"
    )
    moved(move("model", "loss"))
    moved(reclaim.restore())
    book.run("loss.backward()\nassert torch.equal(model[0].weight.grad, twin[0][0].weight.grad)")


def test_an_optimizer_moves_without_the_model_that_a_variable_names(book, device, move):
    book.run(TRAINING + "train(model, opt);")
    address = book["model[0].weight.data_ptr()"]
    assert moved(move("opt")) >= 2 * 64 * 64 * 4
    assert book["model[0].weight.data_ptr()"] == address


def test_what_another_model_shares_stays(book, device, move):
    book.run(TRAINING + "other = nn.Sequential(model[1], nn.Linear(1, 1))")
    assert [item.name for item in move("model").skipped][0] == "other shares it; name that too"
    assert moved(move("model, other")) > 0


def test_a_parameter_whose_own_to_refuses_is_moved(book, device, move):
    book.run("""
        class Quantised(nn.Parameter):
            to = cpu = cuda = None
        layer = nn.Module()
        layer.weight = Quantised(torch.arange(1 << 20, device=DEVICE).to(torch.int8), False)
        layer.weight.scales = block()
    """)
    assert moved(move("layer")) == 5 * MiB == moved(reclaim.restore("layer"))
    assert book["type(layer.weight) is Quantised and layer.weight[5] == 5"]


def test_what_a_library_also_holds_is_moved_after_a_wider_look(book, device, move, monkeypatch):
    book.run("data = block()")
    monkeypatch.setattr(os, "a_view", book["data[:4]"], raising=False)
    assert moved(move("data")) == 4 * MiB and book.alive() == 0
    assert os.a_view.data_ptr() == book["data.data_ptr()"]


def test_host_data_leaves_ram_and_stays_usable(book):
    book.run("""
        import numpy as np, pandas as pd
        array = np.arange(8 << 20)
        view, table = array[::-2], pd.DataFrame({"x": array * 2.0, "y": array})
        tensor = torch.arange(8 << 20)
    """)
    report = reclaim.park("array", "table", "tensor", to=" Disk")
    assert moved(report) == 256 * MiB and report.affected == ["view"]
    assert report.devices[-1].confirmed and report.devices[-1].freed_bytes > 250 * MiB
    assert [(item.name, item.device, item.bytes) for item in reclaim.status().host.away] == [
        ("parked", "disk", 256 * MiB)
    ]
    book.run("""
        array[4001] = -1
        assert view[-2001] == -1 and table.x.sum() == 2 * table.y.sum() == 2 * tensor.sum()
        del table
    """)
    assert moved(reclaim.restore()) == 128 * MiB and reclaim.status().host.away == []
    assert book["array[4000:4003].tolist()"] == [4000, -1, 4002] and not parked_files()


@pytest.mark.parametrize(
    "lender",
    [
        "bytearray(1 << 20)",
        "memoryview(bytearray(1 << 20))",
        "array.array('B', bytes(1 << 20))",
        "mmap.mmap(-1, 1 << 20)",
        "io.BytesIO(bytes(1 << 20)).getbuffer()",
        "ctypes.create_string_buffer(1 << 20)",
    ],
)
def test_a_tensor_on_a_python_buffer_goes_on_sharing_it(book, lender):
    book.run(f"import array, ctypes, io, mmap\nlender = {lender}")
    book.run("data = torch.frombuffer(lender, dtype=torch.uint8, offset=8)")
    report = reclaim.park("data", to="disk")
    assert not report.moved and "would not follow the move" in report.skipped[0].name
    book.run("data[0] = 7\nassert bytes(lender)[8] == 7")


def test_a_tensor_on_a_buffer_that_no_one_else_has_is_parked(book):
    book.run("data = torch.frombuffer(bytearray(b'a' * (1 << 20)), dtype=torch.uint8)")
    assert moved(reclaim.park("data", to="disk")) == MiB and book["data[-1]"] == ord("a")


def test_a_loaded_checkpoint_is_parked(book):
    book.run("torch.save({'w': block()}, 'saved.pt')\nsaved = torch.load('saved.pt')")
    assert moved(reclaim.park("saved", to="disk")) == 4 * MiB and book["saved['w'].mean()"] == 1


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_parked_data_that_was_written_to_is_in_ram_and_can_be_parked_again(book, library):
    book.run(f"import {library}\ndata = {library}.ones(1 << 20)")
    for value in (2, 4):
        size = moved(reclaim.park("data", to="disk"))
        assert reclaim.holders("data").holders[0].device == "disk"
        book.run("data *= 2")
        assert reclaim.holders("data").holders[0].device == "cpu" and book["data.mean()"] == value
    assert moved(reclaim.restore()) == size and book["data.mean()"] == 4


def test_memory_that_a_parked_array_gives_back_is_ordinary(book):
    book.run("import numpy as np\narrays = [np.full(1 << 16, 7) for _ in range(50)]")
    moved(reclaim.park("arrays", to="disk"))
    book.run("del arrays")
    assert not parked_files() and not book["any(np.zeros(1 << 16).any() for _ in range(50))"]


def parked_files(pid="self"):
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [line for line in maps if line.endswith("(deleted)") and " rw-p " in line]


def test_files_have_no_name_so_they_vanish_even_after_kill(tmp_path):
    script = f"""if True:
        import os, numpy, reclaim
        data = numpy.ones(1 << 20)
        reclaim.park("data", to="disk", folder={str(tmp_path)!r})
        print(flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as kernel:
        kernel.stdout.readline()
        assert str(tmp_path) in parked_files(kernel.pid)[0] and not list(tmp_path.iterdir())
        kernel.kill()
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_explained(book):
    book.run("data = block()")
    with pytest.raises(ValueError, match='"ram" or "disk"'):
        reclaim.park("data", to="/tmp")
    with pytest.raises(ValueError, match="is not a folder"):
        reclaim.park("data", folder="missing")
    with pytest.raises(reclaim.ReclaimError, match="itself in RAM"):
        reclaim.park("data", to="disk", folder="/dev/shm")
    assert 'to="disk" parks host data' in str(reclaim.park("data")) and book.alive() == 1


def limited(limit, value, action):
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (value, before[1]))
    try:
        return action()
    finally:
        resource.setrlimit(limit, before)


def test_a_full_disk_loses_nothing(book):
    book.run("data = [block(1), block(16)]")
    with pytest.raises(reclaim.ReclaimError, match="nothing was moved.*Free some disk space"):
        limited(resource.RLIMIT_FSIZE, 8 * MiB, lambda: reclaim.park("data", to="disk"))
    assert book.alive() == 2 and moved(reclaim.park("data", to="disk")) == 17 * MiB


def test_too_little_ram_loses_nothing(book):
    book.run("data = block(16)\n%vram park data --to disk")
    tight = psutil.Process().memory_info().vms + 400 * MiB
    with pytest.raises(reclaim.ReclaimError, match="16.0 MiB of RAM and only 0 B"):
        limited(resource.RLIMIT_AS, tight, reclaim.restore)
    assert book["data.sum()"] == 4 << 20 and moved(reclaim.restore()) == 16 * MiB


def test_ctrl_c_at_any_moment_leaves_every_tensor_whole(book, device, move):
    book.run("data = [torch.arange(1 << 18, device=DEVICE) + i for i in range(24)]")
    book.run("views = [tensor[5:] for tensor in data]")
    before = fingerprints(book["data + views"])
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    interrupted = 0
    for attempt in range(40):
        action = reclaim.restore if attempt % 2 else move
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0005 * 1.14**attempt)
            action("data")
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupted += 1
        assert book["all(v.data_ptr() == t.data_ptr() + 40 for t, v in zip(data, views))"]
        assert action("data").skipped == []
    signal.signal(signal.SIGALRM, previous)
    assert interrupted and fingerprints(book["data + views"]) == before


ON_THE_SIMULATOR = """
import reclaim
from roundtrips import *
tensors = random_tensors(0, "cuda:0") + random_tensors(1, "cuda:1")
tensors.append(torch.arange(5 << 20).cuda())
before, devices = fingerprints(tensors), [tensor.device for tensor in tensors]
def is_home():
    return [tensor.device for tensor in tensors] == devices and fingerprints(tensors) == before
if True:"""


def test_two_simulated_gpus_round_trip_through_ram_and_disk():
    simulated.run_with_torch(
        ON_THE_SIMULATOR
        + """
        for route in (["ram"], ["disk"], ["auto", "disk"]):
            for to in route:
                report = reclaim.park(to=to)
                assert not report.skipped and report.confirmed, report
            assert sim.vram_bytes(0) == sim.vram_bytes(1) == sim.host_bytes() == 0
            assert fingerprints(tensors) == before and not any(t.is_cuda for t in tensors)
            reclaim.restore("tensors")
            assert is_home()
    """
    )


def test_small_tensors_share_driver_calls():
    simulated.run_with_torch("""
        import reclaim
        tensors = [torch.arange(n % 700 + 1).cuda() for n in range(3000)]
        before = sim.calls()
        reclaim.park("tensors"), reclaim.restore("tensors")
        for copy in ("cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2"):
            assert 0 < sim.calls()[copy] - before.get(copy, 0) < 30, sim.calls()
        assert all(t.cpu().tolist() == list(range(n % 700 + 1)) for n, t in enumerate(tensors))
    """)


NEIGHBOURS = """
import random, reclaim
random.seed(0)
values = [torch.randint(99, (random.choice([1, 31, 64, 65, 700]),)) for _ in range(3000)]
moving, staying = [], []
for value in values:
    random.choice([moving, moving, staying]).append((value.cuda(), value))
for to in ("ram", "disk"):
    assert reclaim.park(*[tensor for tensor, _ in moving], to=to).moved
    assert not any(tensor.is_cuda for tensor, _ in moving)
    assert reclaim.restore().moved
    assert all(t.is_cuda and torch.equal(t.cpu(), value) for t, value in moving + staying)
"""
CACHES = [
    {},
    {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
]


@pytest.mark.parametrize("cache", CACHES[:2], ids=str)
def test_simulated_tensors_between_those_that_move_are_untouched(cache):
    simulated.run_with_torch(NEIGHBOURS, **cache)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", CACHES, ids=str)
def test_tensors_between_those_that_move_are_untouched(cache):
    command = [sys.executable, "-c", f"import torch\n{NEIGHBOURS}"]
    assert subprocess.run(command, env=os.environ | cache).returncode == 0


def test_simulated_faults_leave_every_tensor_where_it_was():
    simulated.run_with_torch(
        ON_THE_SIMULATOR
        + """
        import pytest
        sim.fail("cuMemcpyDtoHAsync_v2", after=9, times=1)
        with pytest.raises(reclaim.ReclaimError, match="nothing was moved"):
            reclaim.park("tensors")
        assert is_home()

        sim.add_process(1, sim.free_bytes())
        sim.fail("cuMemHostRegister_v2", OUT_OF_MEMORY)
        sim.fail("cuStreamCreate", OUT_OF_MEMORY)
        assert reclaim.park("tensors").moved and fingerprints(tensors) == before

        sim.add_process(2, sim.free_bytes() - 20 * MiB)
        with pytest.raises(reclaim.ReclaimError, match="no room for .* on GPU 0"):
            reclaim.restore()
        assert sim.vram_bytes(0) == sim.vram_bytes(1) == 0 and fingerprints(tensors) == before
        sim.add_process(1, 0)
        reclaim.restore()
        assert is_home()
    """
    )


@pytest.mark.parametrize("graph", ["CUDAGraph()", "type('Own', (CUDAGraph,), {})()"])
def test_a_cuda_graph_that_only_a_library_holds_stops_a_move(graph):
    simulated.run_with_torch(f"""
        import os, pytest, reclaim
        from torch.cuda import CUDAGraph
        weights, os.a_graph = torch.arange(9).cuda(), {graph}
        with pytest.raises(reclaim.ReclaimError, match="CUDA graph is alive"):
            reclaim.park("weights")
        del os.a_graph
        assert reclaim.park("weights").moved
    """)


def test_simulated_compaction_frees_a_pinned_segment():
    simulated.run_with_torch("""
        import reclaim
        torch.empty(2 * GiB, dtype=torch.uint8, device="cuda")
        survivor = torch.arange(1 << 19).cuda()
        view = survivor[7:]
        report = reclaim.free_all()
        assert "compact=True) would give back up to 2.0 GiB" in str(report), report
        assert sim.vram_bytes() == 2 * GiB
        report = reclaim.free_all(compact=True)
        assert sim.vram_bytes() == 20 * MiB and report.freed_bytes == 2 * GiB - 20 * MiB, report
        assert view.is_cuda and view.cpu().tolist() == list(range(7, 1 << 19))
    """)


def test_what_does_not_fit_in_ram_goes_to_disk():
    simulated.run_with_torch("""
        import psutil, pytest, reclaim, resource
        tensors = [torch.full((16 * MiB,), n).cuda() for n in range(4)]
        spare = min(max(reclaim.status().host.total_bytes // 10, 512 * MiB), 8 * GiB)
        limit = psutil.Process().memory_info().vms + spare + 350 * MiB
        resource.setrlimit(resource.RLIMIT_AS, (limit, -1))
        with pytest.raises(reclaim.ReclaimError, match="needs 512.0 MiB of RAM"):
            reclaim.park("tensors", to="ram")
        report = reclaim.park("tensors")
        assert [item.device for item in report.moved] == ["cpu", "disk"], report
        assert [tensor.min().item() for tensor in tensors] == [0, 1, 2, 3]
        assert sim.vram_bytes() == 0
    """)
