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
    state = "spilled" if move is reclaim.spill else "parked"
    assert reclaim.holders("opt").holders[0].state == state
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


def test_a_tensor_on_native_memory_goes_on_sharing_it(book):
    book.run("""
        import ctypes
        libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.c_void_p
        address = libc.calloc(1 << 20, 1)
        ctypes.memset(address, 1, 1 << 20)
        data = torch.frombuffer((ctypes.c_byte * (1 << 20)).from_address(address), dtype=torch.int8)
    """)
    assert "is another object's" in reclaim.park("data", to="disk").skipped[0].name
    assert book["data.data_ptr() == address"]


@pytest.mark.parametrize(
    "grow", ["data.resize_(2 << 20)", "torch.ones(2 << 20, out=data, device=data.device)"]
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_moved_tensor_can_grow(book, device, move, grow):
    book.run("data = block()\nview = data[:5]")
    moved(move("data"))
    book.run(f"{grow}\ndata[-1] = 7\nview[0] = 3")
    assert book["data.untyped_storage().nbytes()"] == 8 * MiB and not parked_files()
    moved(reclaim.restore())
    assert book["data[[0, 1, -1]].tolist()"] == [3, 1, 7] and str(book["data.device"]) == device
    assert reclaim.status().host.away == []


@pytest.mark.filterwarnings("ignore:Named tensors")
def test_dimension_names_survive(book, device, move):
    if not book["hasattr(torch.Tensor, 'refine_names')"]:
        pytest.skip("this torch has no named tensors")
    book.run("data = [block().view(64, -1).clone().rename_('row', None) for _ in 'ab']")
    book.run("data.append(data[0].transpose(0, 1))")
    for action in (move, reclaim.restore):
        moved(action("data"))
        assert book["[t.names for t in data]"] == [("row", None)] * 2 + [(None, "row")]


def test_what_was_shared_while_parked_stays_shared(book):
    book.run("data = block()\n%vram park data --to disk\ndata.share_memory_();")
    assert not reclaim.restore().moved and book["data.is_shared()"] and not parked_files()
    assert "shared with another" in reclaim.park("data", to="disk").skipped[0].name


def test_restore_says_what_it_leaves(book):
    book.run("data = torch.ones(9)\n%vram park data --to disk\narray = data.numpy()")
    assert "shares its address" in reclaim.restore().skipped[0].name


@pytest.mark.parametrize("load", ["load_file('saved')", "torch.load('saved', mmap=True)"])
def test_what_was_written_to_a_mapped_checkpoint_leaves_ram(book, load):
    save = "save_file" if "load_file" in load else "torch.save"
    book.run(f"""
        from safetensors.torch import load_file, save_file
        {save}({{name: torch.ones(4 << 20) for name in "abcd"}} | {{"e": torch.ones(9)}}, "saved")
        weights = {load}
        for name in "bce":
            weights[name] += 1
    """)
    before = anonymous_bytes()
    assert moved(reclaim.park("weights", to="disk")) // MiB == 32
    assert before - anonymous_bytes() > 30 * MiB
    moved(reclaim.restore())
    assert anonymous_bytes() - before < 8 * MiB
    assert book["[w.mean().item() for w in weights.values()]"] == [1, 2, 2, 1, 2]


def anonymous_bytes():
    reclaim.free_all()
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def test_written_pages_are_reported_and_go_with_their_tensor(book):
    book.run("data = [block(1) for _ in range(64)]\n%vram park data --to disk")
    before = anonymous_bytes()
    book.run("torch._foreach_add_(data[:16], 1);")
    expected = [("cpu", 16 * MiB), ("disk", 48 * MiB)]
    assert [(item.device, item.bytes) for item in reclaim.status().host.away] == expected
    assert sorted((row.device, row.bytes) for row in reclaim.holders("data").holders) == expected
    book.run("del data[1:16]")
    assert anonymous_bytes() - before < 6 * MiB and book["data[0].mean()"] == 2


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


def test_parked_arrays_can_be_deleted_resized_and_refilled(book):
    book.run("""
        import numpy as np
        np.ones(1 << 20)  # Raises malloc's threshold, so that the arrays lie in its heap.
        arrays = [np.full(150_000, n, np.float32) for n in range(90)]
        addresses = [array.ctypes.data for array in arrays]
    """)
    for _ in range(2):
        moved(reclaim.park("arrays", to="disk"))
        book.run("""
            arrays[0].resize(2 * len(arrays[0]), refcheck=False)
            arrays[1].__setstate__(np.ones(9, np.float32).__reduce__()[2])
            del arrays[2::2], addresses[2::2]
            fresh = [np.zeros(150_000, np.float32) for _ in range(60)]
            assert not any(array.any() for array in fresh) and not arrays[0].any()
            assert [array.ctypes.data for array in arrays[2:]] == addresses[2:]
            assert all(array.min() == array.max() > 0 for array in arrays[1:])
        """)
    book.run("del arrays")
    assert not parked_files() and reclaim.status().host.away == []


def test_an_array_on_native_memory_is_left_alone(book):
    book.run("""
        import ctypes, numpy as np
        lender = ctypes.create_string_buffer(b"a" * (1 << 20))
        pointer = ctypes.cast(ctypes.addressof(lender), ctypes.POINTER(ctypes.c_char))
        array = np.ctypeslib.as_array(pointer, (1 << 20,))
    """)
    assert "not its own" in reclaim.park("array", to="disk").skipped[0].name


def test_many_small_arrays_get_a_line(book):
    book.run("import numpy as np\narrays = [np.ones(999) for _ in range(999)]")
    assert "under 256 KiB" in reclaim.park("arrays", to="disk").skipped[0].name


def test_arrays_that_would_use_up_the_mappings_are_refused(book):
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    if limit > 1 << 17:
        pytest.skip("filling this many mappings takes too long")
    book.run("import mmap, numpy as np\narrays = [np.ones(1 << 15) for _ in range(400)]")
    used = len(Path("/proc/self/maps").read_text().splitlines())
    book.run(f"filler = [mmap.mmap(-1, 1) for _ in range({limit - used - 4500})]")
    with pytest.raises(reclaim.ReclaimError, match="nothing was moved.*max_map_count"):
        reclaim.park("arrays", to="disk")
    book.run("del filler")
    assert moved(reclaim.park("arrays", to="disk")) == 100 * MiB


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


@pytest.mark.parametrize("parts", ["block(1), np.ones(2 << 20)", "np.ones(1 << 17), block(16)"])
def test_a_full_disk_moves_nothing(book, parts):
    book.run(f"import numpy as np\ndata = [{parts}]")
    with pytest.raises(reclaim.ReclaimError, match="nothing was moved.*Free some disk space"):
        limited(resource.RLIMIT_FSIZE, 8 * MiB, lambda: reclaim.park("data", to="disk"))
    assert book.alive() == 1 and reclaim.status().host.away == [] and not parked_files()
    assert moved(reclaim.park("data", to="disk")) == 17 * MiB


def test_too_little_ram_loses_nothing(book):
    book.run("data = block(16)\n%vram park data --to disk")
    tight = psutil.Process().memory_info().vms + 400 * MiB
    with pytest.raises(reclaim.ReclaimError, match="16.0 MiB of RAM and only 0 B"):
        limited(resource.RLIMIT_AS, tight, reclaim.restore)
    assert book["data.sum()"] == 4 << 20 and moved(reclaim.restore()) == 16 * MiB


def test_ctrl_c_at_any_moment_moves_all_or_nothing(book, device, move):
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
        # All or none: Ctrl-C may also arrive after the commit.
        rest = action("data")
        assert moved(rest) in (0, 24 * 2 * MiB)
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


WHILE_PARKED = """
import reclaim
from torch import nn
def devices(*tensors):
    return {str(tensor.device) for tensor in tensors}
model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).cuda(torch.cuda.device_count() - 1)
home = devices(model[0].weight)
opt = torch.optim.Adam(model.parameters())
for to in ("ram", "disk"):
    reclaim.park("model", to=to)
    model(torch.randn(2, 64, dtype=model[0].weight.dtype)).sum().backward()
    opt.step()
    model.double().append(nn.Linear(64, 2).double())
    values = [tensor.clone() for tensor in model.state_dict().values()]
    report = reclaim.restore("model") if to == "ram" else reclaim.restore()
    state = opt.state[model[0].weight]
    assert not report.skipped and devices(state["step"]) == {"cpu"}, report
    assert devices(*model.state_dict().values(), model[0].weight.grad, state["exp_avg"]) == home
    assert all(torch.equal(a, b.cpu()) for a, b in zip(values, model.state_dict().values()))
    opt.state.clear()
model.cpu()
assert not reclaim.restore().moved

class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        self.inner = inner
        return self
    __torch_dispatch__ = classmethod(lambda *_, **__: NotImplemented)
wrapped = Wrapper(torch.ones(4, 9).cuda())
reclaim.park("wrapped")
assert devices(wrapped, wrapped.inner) == {"cpu"} and wrapped.shape == (4, 9)
reclaim.restore("wrapped")
assert devices(wrapped, wrapped.inner) == {"cuda:0"}
"""


def test_a_simulated_model_comes_back_whole_whatever_was_done_while_it_was_parked():
    simulated.run_with_torch(WHILE_PARKED)


@pytest.mark.gpu
def test_a_model_comes_back_whole_whatever_was_done_while_it_was_parked():
    assert subprocess.run([sys.executable, "-c", f"import torch\n{WHILE_PARKED}"]).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("route", [("cuda:0", "disk")])
def test_a_pinned_tensor_comes_back_pinned(book, move):
    book.run("data = torch.ones(999).pin_memory()")
    assert moved(move("data")) == moved(reclaim.restore()) and book["data.is_pinned()"]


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
