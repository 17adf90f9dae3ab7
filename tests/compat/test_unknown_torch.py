"""A torch that lacks one of the private names in ``compat.rs`` loses a feature, and no data."""

import re
from pathlib import Path

import simulated

COMPAT = (Path(__file__).parents[2] / "reclaim/src/frameworks/torch/compat.rs").read_text()
NAMES = [
    (owner, name)
    for owner, entries in re.findall(r'^    "([\w.]*)" \{(.*?)\}', COMPAT, re.DOTALL | re.MULTILINE)
    for name in re.findall(r'= "(\w+)";', entries)
]

SETUP = """
import contextlib, ctypes, functools, gc, os, pytest, reclaim, torch.utils.checkpoint
@contextlib.contextmanager
def without(path, name):
    owner = functools.reduce(getattr, filter(None, path.split(".")), torch)
    is_class = isinstance(owner, type)
    table = gc.get_referents(vars(owner))[0] if is_class else vars(owner)
    removed = {name: table.pop(name)} if name in table else {}
    refresh = lambda: is_class and ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    refresh()
    yield
    table.update(removed)
    refresh()
"""


def test_each_private_name_can_be_missing():
    assert len(NAMES) > 30
    simulated.run_with_torch(
        SETUP
        + f"""
gc.freeze()
for path, name in {NAMES}:
    values = torch.arange(1 << 18, dtype=torch.float32)
    model = torch.nn.ParameterList([values.cuda(), values.clone()])
    registry, conjugate = [model], torch.ones(4, dtype=torch.complex64).conj()
    with without(path, name):
        for action in (
            lambda: reclaim.park("model", "conjugate", to="disk"),
            lambda: reclaim.restore("model", "conjugate"),
            lambda: reclaim.release("model"),
        ):
            try:
                report = action()
            except reclaim.ReclaimError as error:
                assert torch.__version__ in str(error), (name, error)
                report = None
    assert conjugate.is_conj() and conjugate.resolve_conj().tolist() == [1] * 4, name
    for weight in registry[0]:
        if report and report.affected:
            pytest.raises(reclaim.ReclaimError, weight.cpu)
        else:
            assert torch.equal(weight.detach().cpu(), values), name
    del weight
"""
    )


def test_a_torch_that_cannot_be_inspected_is_not_taken_to_have_no_graph():
    simulated.run_with_torch(
        SETUP
        + """
os.a_graph, weights = torch.cuda.CUDAGraph(), torch.arange(9).cuda()
with without("_C", "_FunctionBase"):
    report = reclaim.free_all(compact=True)
    assert "cuBLAS workspaces and cuFFT plans were kept" in str(report), report
    assert torch.__version__ in str(reclaim.park("weights")) and weights.is_cuda
"""
    )
