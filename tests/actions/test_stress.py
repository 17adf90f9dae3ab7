"""Calls made at awkward moments, and on awkward heaps."""

import gc
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from shells import MiB
from simulated import SUPPORT

import reclaim


def script(code):
    command = [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    # A busy machine is slow enough for a progress bar.
    errors = [line for line in result.stderr.splitlines() if not line.startswith("Looking for")]
    assert (result.returncode, "".join(errors).strip()) == (0, "")
    return result.stdout


def test_a_thread_that_trains_is_left_undisturbed(book, device):
    book.run("""
        import threading
        def build():
            torch.manual_seed(0)
            net = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)).to(DEVICE)
            return net, torch.optim.Adam(net.parameters())
        def step(net, opt):
            opt.zero_grad()
            loss = net(torch.ones(len(tuple(n for n in range(32))), 256, device=DEVICE)).sin().sum()
            loss.backward()
            opt.step()
            return loss.item()
        def fit():
            while not stop.is_set():
                losses.append(step(model, opt))
        (model, opt), losses, stop = build(), [], threading.Event()
        worker = threading.Thread(target=fit, name="trainer")
        worker.start()
    """)
    try:
        for _ in range(3):
            book.run("block()")
            reclaim.free_all(compact=True), reclaim.holders(), reclaim.status()
            for report in (
                reclaim.park("model", to="disk"),
                reclaim.release("model", dry_run=True),
            ):
                assert not report.moved and "thread trainer may be using it" in str(report)
        assert book["worker.is_alive()"] and book.alive() == 0
    finally:
        book.run("stop.set()\nworker.join()")
    book.run("twin = build()\nassert losses[:500] == [step(*twin) for _ in losses[:500]]")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers_carry_on(book, device):
    book.run("""
        rows = torch.arange(1 << 20).view(16, -1)
        loader = torch.utils.data.DataLoader(
            rows, num_workers=2, multiprocessing_context="fork", pin_memory=DEVICE != "cpu"
        )
        batches = iter(loader)
        seen = [next(batches)]
        block()
    """)
    reclaim.free_all(compact=True), reclaim.holders(), reclaim.park("seen", to="disk")
    book.run("assert torch.equal(torch.cat([*seen, *batches]), rows)")
    assert book.alive() == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works_and_cannot_touch_the_parents_data(book, device):
    book.run("data = torch.zeros(999)\n%vram park data --to disk\nkept = block()")
    if (child := os.fork()) == 0:
        try:
            book["data.add_(1)"]
            reclaim.status(), reclaim.holders(), reclaim.restore(), reclaim.free_all()
            os._exit(0 if book["data.sum()"] == 999 else 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and book["data.sum() == 0 and kept[0] == 1"]


def test_calls_from_a_finalizer_and_at_exit():
    printed = script("""
        import atexit, gc, numpy, reclaim
        class Tidy:
            def __del__(self):
                reclaim.holders()
                print("finalizer", reclaim.free_all().fault)
        loop = [Tidy(), numpy.ones(1 << 20)]
        loop.append(loop)
        del loop
        reclaim.free_all()
        assert gc.get_freeze_count() < 1000 and gc.isenabled()
        data = numpy.ones(1 << 20)
        reclaim.park("data", to="disk")
        atexit.register(lambda: print("exit", reclaim.holders("data").holders[0].state))
        atexit.register(reclaim.free_all)
    """)
    assert printed.split() == ["finalizer", "None", "exit", "parked"]


def test_ctrl_c_at_any_moment_leaves_the_process_as_it_was(book):
    import torch

    book.run("model = watch(nn.Linear(512, 512))\nweight = model.weight.detach()")
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    interrupted = 0
    for attempt in range(24):
        book.run("block()")
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0002 * 1.35**attempt)
            reclaim.free_all(), reclaim.release("model", dry_run=True)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupted += 1
        assert gc.get_freeze_count() < 1000 and torch._C._is_torch_function_enabled()
    signal.signal(signal.SIGALRM, previous)
    reclaim.free_all()
    assert interrupted and book.alive() == 2 and book["torch.equal(weight, model.weight)"]


HEAPS = {
    "a deep chain": "it = [block()]\nfor _ in range(1_000_000):\n    it = [it]",
    "a doubly linked list": """
class Link:
    def __init__(self, before):
        self.before, self.value = before, torch.ones(64)
        if before:
            before.after = self
it = None
for _ in range(16384):
    it = Link(it)""",
    "many tensors": "it = {str(n): torch.ones(64) for n in range(16384)}",
    "a long autograd graph": """
it = block().requires_grad_().sum()
for _ in range(20_000):
    it = it.neg()""",
}


@pytest.mark.parametrize("heap", HEAPS)
def test_large_heaps_give_short_and_right_reports(book, heap):
    book.run(HEAPS[heap])
    found = reclaim.holders("it")
    assert found.holders[0].alone_bytes // MiB == 4 and len(str(found)) < 400
    assert reclaim.release("it").dropped[0].bytes // MiB == 4 and book.alive() == 0


@pytest.mark.parametrize("step", ["total + weight.sum()", "total.sin()", "Own.apply(total)"])
def test_a_deep_graph_that_was_looked_at_can_still_be_deleted(step):
    script(f"""
        import gc, threading, torch, reclaim
        from torch.multiprocessing.reductions import StorageWeakRef
        class Own(torch.autograd.Function):
            forward = backward = staticmethod(lambda context, value: value.clone())
        def grow():
            weight = torch.ones(1 << 20, requires_grad=True)
            total = weight.sum()
            with torch.no_grad():
                reclaim.holders()
            for _ in range(2):
                for _ in range(15_000):
                    total = {step}
                reclaim.holders()
            loop = [total]
            loop.append(loop)
            return StorageWeakRef(weight.untyped_storage())
        def main():
            weight = grow()
            assert reclaim.holders().holders[0].name == "garbage in reference cycles"
            reclaim.free_all()
            assert weight.expired()
        # A small stack, so that a small graph is deep enough.
        threading.stack_size(2 << 20)
        gc.disable()
        threading.Thread(target=main).start()
    """)


def test_many_variables_give_a_short_report(book):
    book.run("base = block()\nglobals().update({f'v{n}': base[n:] for n in range(5000)})")
    found = reclaim.holders()
    assert len(found.holders) > 5000 and len(str(found).splitlines()) < 20


def test_under_a_memory_cap_looking_stops_and_says_so():
    script("""
        import gc, resource, numpy, psutil, pytest, reclaim
        gc.disable()
        crowd, data = [[] for _ in range(3_000_000)], numpy.ones(1 << 20)
        for spare in (8, 30, 100, 200):
            limit = psutil.Process().memory_info().vms + (spare << 20)
            resource.setrlimit(resource.RLIMIT_AS, (limit, -1))
            with pytest.raises(reclaim.ReclaimError, match="changed nothing.*half of the free RAM"):
                reclaim.release("data")
            assert "RAM is too short" in str(reclaim.free_all()) and data.sum() == 1 << 20
        del crowd
        assert reclaim.release("data").dropped[0].name == "data"
    """)


@pytest.mark.parametrize("holder", ["raise MemoryError", "return held"])
def test_free_all_works_with_no_room_left_for_a_walk(holder):
    script(f"""
        import resource, numpy, psutil, sys
        sys.path.insert(0, {str(SUPPORT)!r})
        from shells import Book
        with Book() as book:
            book.shell.display_formatter.formatters["text/plain"].enabled = False
            book.run("import numpy\\ndef fill():\\n    held = numpy.ones(50 << 20)\\n    {holder}")
            book.run("fill()", raises="MemoryError" if "raise" in {holder!r} else None)
            limit = psutil.Process().memory_info().vms + (16 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (limit, -1))
            report = book["reclaim.free_all()"]
            assert report.freed_bytes > 390 << 20, report
    """)


def test_a_chain_of_variables_is_counted_exactly(book):
    book.run("""
        import numpy as np, random
        order, previous = random.Random(0).sample(range(3000), 3000), None
        globals().update({f"v{n}": None for n in order})
        for n in range(3000):
            previous = globals()[f"v{n}"] = (np.ones(4), previous)
        del previous
    """)
    rows = {row.name: row for row in reclaim.holders().holders}
    assert [rows[f"v{n}"].bytes for n in range(3000)] == [32 * (n + 1) for n in range(3000)]
    assert (rows["v2999"].alone_bytes, rows["v2998"].alone_bytes) == (32, 0)
    assert rows["v2999"].shared_with[0].to_dict() == {"name": "v2998", "bytes": 32 * 2999}


@pytest.mark.parametrize(
    "work",
    [
        "(weights[0][:4] * 2).sin().sin().sin().sum().backward()",
        "for w in weights * 2: w.grad = torch.ones(1 << 24) if w.grad is None else None",
    ],
)
def test_looking_again_and_again_while_a_thread_frees_tensors(work):
    script(f"""
        import threading, time, torch, reclaim
        weights, stop = [torch.ones(1 << 24, requires_grad=True) for _ in range(3)], False
        def fit():
            while not stop:
                {work}
        threading.Thread(target=fit).start()
        for attempt in range(30):
            time.sleep(attempt % 7 / 80)
            reclaim.holders()
        stop = True
    """)
