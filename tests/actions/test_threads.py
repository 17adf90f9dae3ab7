"""Moving and releasing while another thread works on the same memory."""

import os
import subprocess
import sys

import pytest
import simulated

import reclaim

WORKER = """
import numpy as np, threading, time, types
writes, stop = [0], threading.Event()
def start(step):
    def work():
        while not stop.is_set():
            step()
            writes[0] += 1
    worker = threading.Thread(target=work, name="worker")
    worker.start()
    return worker
"""
DATA = ["np.zeros(4 << 20) + 0", "torch.zeros(4 << 20, dtype=torch.float64, device=DEVICE)"]


@pytest.fixture
def book(book):
    book.run(WORKER)
    yield book
    book.run("stop.set()\nworker.join()")


@pytest.mark.parametrize(
    "step",
    [
        "lambda: helper()",
        "Logger().log",
        "lambda: [helper() for _ in 'a']",
        "lambda: handlers['step']()",
    ],
)
def test_a_thread_that_names_it_through_a_helper_is_a_reason_to_leave_it(book, step):
    book.run(f"""
        counts = np.ones(1 << 20)
        def helper():
            time.sleep(0.01)
            if stop.is_set():
                counts[0] += 1
        class Logger:
            def log(self):
                helper()
        handlers = {{"step": helper}}
        worker = start({step})
    """)
    assert "thread worker may be using it" in reclaim.park("counts", to="disk").skipped[0].name


@pytest.mark.parametrize("source", DATA, ids=["numpy", "torch"])
@pytest.mark.parametrize("index", ["[-1:]", "[:]"], ids=["briefly", "without the GIL"])
def test_no_write_is_lost_to_a_thread_that_no_name_gives_away(book, device, source, index):
    book.run(f"""
        data = {source}
        def step():
            view = globals()["da" + "ta"]{index}
            view += 1
            del view
            time.sleep(0.004)
        worker = start(step)
    """)
    moves = attempts = 0
    while moves < 4 and attempts < 200:
        attempts += 1
        try:
            report = reclaim.restore("data") if moves % 2 else reclaim.park("data", to="disk")
            moves += bool(report.moved)
        except reclaim.ReclaimError as error:
            assert "another thread" in str(error)
    book.run("stop.set()\nworker.join()")
    assert moves == 4 and book["float(data[-1])"] == book["writes[0]"] > 0


@pytest.mark.parametrize("source", DATA, ids=["numpy", "torch"])
def test_no_write_is_lost_when_an_audit_hook_lets_the_thread_in(source):
    # filelock, which torch.compile imports, has such a hook. A hook cannot be removed.
    simulated.run(f"""
        import contextlib, functools, reclaim, time, torch
        DEVICE = "cpu"
        exec({WORKER!r})
        data = {source}
        def step():
            globals()["da" + "ta"][-1:].__iadd__(1)
            time.sleep(0.001)
        def wait_for_a_write(event, _):
            if event == "sys._current_frames":
                goal = writes[0] + 1
                while writes[0] < goal and not stop.is_set():
                    time.sleep(0)
        worker, moves = start(step), 0
        sys.addaudithook(wait_for_a_write)
        try:
            for attempt in range(60):
                with contextlib.suppress(reclaim.ReclaimError):
                    park = functools.partial(reclaim.park, to="disk")
                    moves += bool((reclaim.restore if moves % 2 else park)("data").moved)
                if moves == 3:
                    break
        finally:
            stop.set()
            worker.join()
        assert moves == 3 and float(data[-1]) == writes[0], (moves, data[-1], writes)
    """)


def test_a_release_never_frees_memory_under_a_running_operator(book):
    book.run("""
        def build():
            model = nn.Linear(1024, 2048, bias=False).requires_grad_(False)
            globals()["regis" + "try"] = [model]
            return model
        def step():
            try:
                globals()["regis" + "try"][0].weight.sin_()
            except reclaim.ReclaimError:
                pass
            time.sleep(0.002)
        model = build()
        worker = start(step)
    """)
    released = 0
    while released < 3:
        try:
            released += bool(reclaim.release("model").affected)
        except reclaim.ReclaimError as error:
            assert "nothing was released" in str(error) and "model" in book
        book.run("model = build()")
    assert book["worker.is_alive()"]


def test_an_argument_is_moved_beside_a_thread_only_by_its_name(book):
    book.run("data = block()\nworker = start(lambda: time.sleep(0.01))")
    assert "pass its name in quotes" in book["reclaim.park(data, to='disk')"].skipped[0].name
    assert reclaim.park("data", to="disk").moved


def test_ctrl_c_stops_a_copy_that_holds_the_gil(book):
    book.run("data = np.ones(1 << 27)\nworker = start(lambda: time.sleep(0.01))")
    # No thread of this process can run during the copy, so another process watches for it.
    watch = f"""if True:
        import os, psutil, signal
        kernel = psutil.Process({os.getpid()})
        start = kernel.io_counters().write_chars
        print(flush=True)
        while kernel.io_counters().write_chars < start + (16 << 20):
            pass
        kernel.send_signal(signal.SIGINT)
    """
    with subprocess.Popen([sys.executable, "-c", watch], stdout=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        with pytest.raises(KeyboardInterrupt):
            reclaim.park("data", to="disk")
    assert reclaim.status().host.away == []
