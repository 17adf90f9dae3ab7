import gc
import os
import signal

import pytest
from shells import Book

# Asking CUDA itself whether there is a GPU would start it, and break the tests that fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# A shell starts a background job with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("saved_tensors"):
        import torch

        if not hasattr(torch._C._autograd.SavedTensor, "data"):
            pytest.skip("this torch cannot show a saved tensor without running its hooks")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def book(request, tmp_path, monkeypatch):
    """A fresh IPython shell with the extension loaded. A test that asks for ``device`` too has it
    there as ``DEVICE``."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    wants_device = "device" in request.fixturenames
    with Book(request.getfixturevalue("device") if wants_device else "cpu") as book:
        # No result may depend on when an automatic collection happens to run.
        gc.disable()
        yield book
        gc.enable()
