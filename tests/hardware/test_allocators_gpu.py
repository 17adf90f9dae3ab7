"""The variants on a real GPU, by every way in.

Managed memory can hang a GPU that others share, so it runs only with VRAMRECLAIM_TEST_MANAGED=1.
The ``full_gpu`` tests take all of the VRAM: run nothing beside them.
"""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.gpu

opt_in = pytest.mark.skipif(
    os.environ.get("VRAMRECLAIM_TEST_MANAGED") != "1", reason="set VRAMRECLAIM_TEST_MANAGED=1"
)
every_variant = pytest.mark.parametrize(
    "name", ["cpu", "async", "spill", pytest.param("managed", marks=opt_in)]
)


def run(code):
    script = f"from allocator_workloads import *\n{textwrap.dedent(code)}"
    environment = {
        **os.environ,
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def stock_losses():
    return run("print(train())")


@every_variant
@pytest.mark.parametrize("way", ["use_allocator", "hooked", "bare"])
def test_results_are_right(way, name, stock_losses):
    # Without the hook, torch drops `record_stream`, and only a waiting variant can do without it.
    reports_streams = (way, name) != ("bare", "async")
    losses = run(f"""
        install({way!r}, {name!r})
        check_copies()
        print(train())
        check_streams({reports_streams})
        check_graphs()
        check_exhaustion()
        check_free_all_empties_the_cache()
    """)
    assert losses == stock_losses


@every_variant
def test_torch_features_work_under_use_allocator(name):
    run(f"""
        install("use_allocator", {name!r})
        check_statistics()
        check_cudnn_benchmark()
        check_compile()
    """)


@every_variant
def test_from_pretrained_works_with_the_hooks(name, tmp_path):
    run(f"""
        install("hooked", {name!r})
        check_statistics()
        check_from_pretrained({str(tmp_path)!r})
    """)


def test_full_gpu_with_the_pluggable_spill(stock_losses):
    losses = run("""
        install("bare", "spill")
        size = torch.cuda.mem_get_info()[0]
        ballast = torch.empty(size, dtype=torch.uint8, device="cuda")
        print(train())
        check_graphs()
        assert reclaim.status().host.frameworks[0].tensor_bytes > 0
        del ballast
        report = reclaim.free_all()
        assert report.confirmed and report.freed_bytes > size * 0.75, report
    """)
    assert losses == stock_losses


def test_full_gpu_cell_completes_after_the_switch():
    run("""
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext vramreclaim").raise_error()
        shell.run_cell('''
        import torch
        size = torch.cuda.mem_get_info()[0] - (2 << 30)
        ballast = torch.empty(size, dtype=torch.uint8, device="cuda")
        ''').raise_error()
        cell = '''
        layers = [torch.nn.Linear(8192, 8192, device="cuda") for _ in range(8)]
        loss = torch.nn.Sequential(*layers)(torch.ones(64, 8192, device="cuda")).sum()
        loss.backward()
        assert layers[0].weight.grad.abs().sum().item() > 0
        '''
        assert isinstance(shell.run_cell(cell).error_in_exec, torch.OutOfMemoryError)
        shell.run_cell("%vram allocator spill").raise_error()
        shell.run_cell(cell).raise_error()
    """)
