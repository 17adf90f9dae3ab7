"""free_all(): what it drops, what it keeps, and what it says."""

import gc
import io
import json
import subprocess
import sys

import pytest
from shells import MiB

import reclaim

FAILING_STEP = """
def step():
    activations = block(8)
    raise torch.OutOfMemoryError("CUDA out of memory")
"""

LEAKS = {
    "an old output": ["block()", "1", "2", "3"],
    "an output inside a container": ["{'rows': [block()]}"],
    "an output whose name was deleted": ["block()", "del _1\nOut.clear()"],
    "a cycle": ["loop = [block()]\nloop.append(loop)\ndel loop"],
    "a cycle that an output holds": ["loop = [block()]\nloop.append(loop)\nloop", "del loop"],
    "a loss and its graph": [
        "watch(nn.Linear(1024, 1024).to(DEVICE))(block(1).view(-1, 1024)).sum()"
    ],
    "an object array": [
        "import numpy as np\ntable = np.empty(2, object)\ntable[1] = [block()]\ntable",
        "del table",
    ],
    "typing's cache": [
        "import typing\nclass Assets: table = block()\ntyping.Optional[Assets];",
        "del Assets",
    ],
    "a weight tied to its gradient": [
        "net = watch(nn.Linear(1024, 1024, bias=False).to(DEVICE))",
        "net(torch.ones(2, 1024, device=DEVICE)).square().sum().backward(create_graph=True)",
        "net",
        "del net",
    ],
    "a model that keeps its checkpointed output": [
        "from torch.utils.checkpoint import checkpoint",
        "net = watch(nn.Linear(1024, 1024).to(DEVICE))",
        "rows = block().view(-1, 1024).requires_grad_()",
        "net.out = checkpoint(net, rows, use_reentrant=True).sum()\ndel rows",
        "net",
        "del net",
    ],
    "a model that hooks its own activation": [
        "net = watch(nn.Linear(1024, 1024).to(DEVICE))",
        "net.hidden = net(torch.ones(2, 1024, device=DEVICE))\nnet.out = net.hidden + 1",
        "net.hidden.register_hook(lambda grad, net=net: setattr(net, 'seen', grad));",
        "del net",
    ],
    "an optimizer that steps in a hook": [
        "net = watch(nn.Linear(1024, 1024).to(DEVICE))\nopt = torch.optim.SGD([net.weight])",
        "net.weight.register_post_accumulate_grad_hook(lambda _, opt=opt: opt.step());",
        "net(torch.ones(1024, device=DEVICE)).sum().backward()",
        "del net, opt",
    ],
    "the compiler's cache": [
        "net = watch(nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()).to(DEVICE))",
        "net[0].register_forward_hook(lambda _, __, out, net=net: out * net.training);",
        "torch.compile(net, backend='eager')(torch.ones(2, 1024, device=DEVICE));",
        "del net",
    ],
}


@pytest.mark.parametrize("leak", LEAKS)
def test_frees_what_only_hidden_references_hold(book, device, leak):
    for cell in LEAKS[leak]:
        book.run(cell)
    assert book.alive() > 0
    reclaim.free_all()
    assert book.alive() == 0


@pytest.mark.saved_tensors
def test_frees_a_hooked_activation_that_its_own_graph_has_saved(book, device):
    book.run("""
        def forward():
            hidden = block().requires_grad_() * 2
            out = hidden.sin()
            hidden.register_hook(lambda grad: grad * out)
        forward()
    """)
    assert book.alive() == 1
    reclaim.free_all()
    assert book.alive() == 0


def test_hooks_that_a_live_graph_will_call_are_kept(book, device):
    book.run("""
        def forward():
            weight, factor = block().requires_grad_(), block() * 3
            hidden = weight * 2
            hidden.register_hook(lambda grad: grad * factor * hidden.requires_grad)
            weight.register_post_accumulate_grad_hook(lambda _: seen.append(weight.grad.mean()))
            return hidden.sum()
        seen = []
        loss = forward()
    """)
    assert reclaim.holders("loss").holders[0].alone_bytes >= 12 * MiB
    reclaim.free_all()
    book.run("loss.backward()\nassert seen == [6]")


def test_drops_the_last_traceback_and_names_its_locals(book, device):
    book.run(FAILING_STEP + "step()", raises="OutOfMemoryError")
    report = reclaim.free_all()
    item = next(item for item in report.dropped if item.name == "the last traceback")
    assert (item.device, item.bytes, item.detail) == (device, 8 * MiB, "step(): activations")
    assert book.alive() == 0 and not hasattr(sys, "last_traceback")


def test_finds_an_error_under_an_attribute_it_has_never_heard_of(book):
    book.run(FAILING_STEP + "step()", raises="OutOfMemoryError")
    book.shell.displayhook.crash_log = [(sys.last_value, "first")]
    reclaim.free_all()
    assert book.alive() == 0 and book.shell.displayhook.crash_log == []


def test_keeps_a_callback_that_was_registered_with_the_shell(book):
    book.run("get_ipython().events.register('pre_execute', lambda data=block(): None)")
    report = reclaim.free_all()
    assert book.alive() == 1 and [holder.kind for holder in report.held[:1]] == ["shell"]
    book.shell.events.callbacks["pre_execute"].pop()


def test_keeps_variables_small_outputs_and_outputs_that_free_nothing(book, device):
    for cell in ["kept = block()\nkept", "{'accuracy': 0.9}", "torch.ones(9)", "block()"]:
        book.run(cell)
    report = reclaim.free_all()
    assert [item.name for item in report.dropped if item.name.startswith("Out")] == ["Out[4]"]
    assert sorted(book["Out"]) == [1, 2, 3] and book["Out[1] is kept"] and book.alive() == 1
    book.run("6 * 7")
    assert book["_"] == 42


def test_keeps_a_users_own_cache_even_around_a_librarys_function(book):
    book.run("import functools\nones = functools.cache(torch.ones)\nwatch(ones(1 << 20));")
    book.run("import copy\nsame = functools.cache(copy.copy)\nsame(block());")
    reclaim.free_all()
    assert book.alive() == 2


def test_a_dry_run_predicts_and_changes_nothing(book, device):
    book.run("block(8)")
    report = reclaim.free_all(dry_run=True)
    assert report.dry_run and not report.confirmed and book.alive() == 1
    assert next(c.freed_bytes for c in report.devices if c.device == device) >= 8 * MiB
    assert "Would free" in str(report) and "Out[1]" in str(report)


def test_collects_frozen_garbage_and_leaves_the_rest_as_frozen_as_it_was(book):
    book.run("import gc\nold = [[]]\nloop = [block()]\nloop.append(loop)\ngc.freeze()")
    book.run("del loop\nnew = [[]]")
    try:
        reclaim.free_all()
        unfrozen = {id(thing) for thing in gc.get_objects()}
        assert book.alive() == 0
        assert id(book["new"]) in unfrozen and id(book["old"]) not in unfrozen
    finally:
        gc.unfreeze()


def test_leaves_no_garbage_and_nothing_frozen(book):
    book.run("for _ in range(1000):\n    loop = {}\n    loop['self'] = (loop,)")
    reclaim.free_all()
    assert gc.get_freeze_count() < 1000 and gc.collect() < 100 and not gc.isenabled()


def test_ends_with_what_is_still_held_and_a_line_that_frees_it(book, device):
    book.run("first = [block(16)]\nsecond = first[0][:4]\nsmall = block(1)")
    report = reclaim.free_all()
    assert "Still held" in str(report) and str(report).endswith(f"Next: {report.next}")
    book.run(report.next)
    assert book.alive() == 1 and "small" in book


def test_what_native_code_also_holds_is_listed_as_held_and_not_as_dropped(book):
    book.run("import ctypes, numpy as np\nnp.ones(1 << 20)")
    book.run("address = id(_)\nctypes.pythonapi.Py_IncRef(ctypes.c_void_p(address));")
    report = reclaim.free_all()
    assert [(item.name, item.bytes) for item in report.dropped] == [("Out[1]", 0)]
    assert (report.held[0].name, report.held[0].bytes) == ("native code", 8 * MiB)
    book.run("ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address));")


def test_what_goes_as_a_side_effect_is_not_listed_as_held(book):
    book.run("import weakref\nfeatures = weakref.WeakKeyDictionary()\nnn.Linear(999, 999)")
    book.run("features[_] = torch.ones(2 << 20)")
    report = reclaim.free_all()
    assert book["len(features)"] == 0 and "features" not in [row.name for row in report.held]


@pytest.mark.parametrize(
    "source", ["np.zeros(1 << 28, 'i1')", "torch.empty(1 << 28, dtype=torch.int8)"]
)
def test_untouched_pages_are_not_counted(book, source):
    book.run(f"import numpy as np\ndata = {source}\ndata[: 1 << 24] = 1")
    assert 16 <= reclaim.holders("data").holders[0].bytes // MiB <= 20
    assert 16 <= reclaim.release("data", dry_run=True).devices[-1].freed_bytes // MiB <= 20


def test_a_report_is_plain_data(book):
    book.run("block()")
    report = reclaim.free_all()
    assert json.loads(json.dumps(report.to_dict()))["freed_bytes"] == report.freed_bytes
    assert gc.get_referents(report) in ([], [type(report)])


def test_a_framework_that_fails_costs_one_line(book, monkeypatch):
    book.run("block()")
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: 1 / 0)
    report = reclaim.free_all()
    assert book.alive() == 0 and [note.split()[0] for note in report.notes] == ["torch"]


def test_in_a_script_without_a_gpu_it_frees_ram_and_imports_no_framework():
    script = """if True:
        import sys, numpy, reclaim
        loop = [numpy.ones(200 << 17)]
        loop.append(loop)
        del loop
        kept = numpy.ones(50 << 17)
        report = reclaim.free_all()
        assert report.confirmed and 195 << 20 < report.freed_bytes < 215 << 20, report
        assert report.next == 'reclaim.release("kept")'
        assert not {"torch", "IPython"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_debugger_works_again_after_its_frames_are_dropped(book, monkeypatch):
    book.run("seen = []")
    for _ in range(2):
        book.run(FAILING_STEP + "step()", raises="OutOfMemoryError")
        monkeypatch.setattr("sys.stdin", io.StringIO("!seen.append(len(activations))\nquit\n"))
        book.run("%debug")
        reclaim.free_all()
        assert book.alive() == 0
    assert book["seen"] == [2 << 20] * 2


def test_memory_that_native_code_keeps_is_not_credited_to_the_compiler_or_reset_for_twice(book):
    book.run("capsule = block().__dlpack__()")
    book.run("double = torch.compile(lambda x: x * 2, backend='eager')")
    book.run("double(torch.ones(1));")
    assert sum(item.bytes for item in reclaim.free_all().dropped) == 0
    book.run("double(torch.ones(1));")
    assert reclaim.free_all().dropped == []
