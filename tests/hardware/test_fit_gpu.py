"""`fit` with real kernels. Each test has a process of its own, and a tight limit."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.gpu

SETUP = """
import threading, torch, reclaim
from shells import Book, MiB
book = Book("cuda").__enter__()
book.run('''
    import threading
    def network(seed):
        torch.manual_seed(seed)
        layers = [part for _ in range(8) for part in (nn.Linear(4096, 4096), nn.Tanh())]
        return nn.Sequential(*layers).cuda()
    def train(model, batches):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for batch in batches:
            loss = (model(batch.cuda(non_blocking=True)) - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses
    torch.manual_seed(0)
    data = torch.randn(8, 512, 4096)
    expected = train(network(1), data)
    %vram fit --vram-limit 1500MiB
    idle = [torch.arange(32 << 20, device="cuda") + n for n in range(4)]
''')
def on_host(name):
    rows = reclaim.holders().holders
    return sum(row.bytes for row in rows if (row.name, row.device) == (name, "cpu")) // MiB
"""
CHECK = """
for n, tensor in enumerate(book["idle"]):
    assert torch.equal(tensor.cpu(), torch.arange(32 << 20) + n)
"""


def run(code):
    script = SETUP + textwrap.dedent(code) + CHECK
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "cell",
    [
        "losses = train(network(1), data)",
        "losses = train(torch.compile(network(1), backend='aot_eager'), data)",
        "losses = train(torch.compile(network(1), fullgraph=True), data)",
        "with torch.cuda.stream(torch.cuda.Stream()):\n    losses = train(network(1), data)",
        "loader = torch.utils.data.DataLoader(data, None, num_workers=2, pin_memory=True)\n"
        "losses = train(network(1), loader)",
    ],
    ids=["plain", "traced", "compiled", "on a side stream", "from a loader"],
)
def test_training_beside_idle_data_gives_the_same_losses(cell):
    run(f"""
        book.run({cell!r})
        assert torch.allclose(book["torch.tensor(losses)"], book["torch.tensor(expected)"], 1e-4)
        assert on_host("idle") > 0
    """)


def test_a_second_thread_trains_too():
    run("""
        book.run('''
            models, results = [network(1), network(1)], []
            def work(model):
                results.append(train(model, data))
            thread = threading.Thread(target=work, args=[models[1]])
            thread.start()
            work(models[0])
            thread.join()
        ''')
        assert book["results == [expected, expected]"]
    """)


def test_a_graph_replays_from_either_side_and_nothing_moves_while_it_is_captured():
    run("""
        book.run('''
            layer, x = nn.Linear(4096, 4096).cuda().requires_grad_(False), data[0].cuda()
            wanted, graph = layer(x), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                scratch = torch.ones(600 << 20, dtype=torch.uint8, device="cuda")
                y = layer(x)
        ''')
        assert on_host("idle") == 0 and on_host("scratch") > 0
        for move in (reclaim.spill, reclaim.restore):
            assert move("layer").moved
            assert book["y.zero_(), graph.replay(), torch.allclose(y, wanted)"][2]
    """)


@pytest.mark.parametrize("device_map", ["cuda", "auto"])
def test_loading_a_model_makes_room(device_map, tmp_path):
    run(f"""
        from transformers import GPT2Config, GPT2LMHeadModel
        GPT2LMHeadModel(GPT2Config(n_layer=20)).save_pretrained({str(tmp_path)!r})
        book.shell.push({{"GPT2": GPT2LMHeadModel}})
        book.run("model = GPT2.from_pretrained({str(tmp_path)!r}, device_map={device_map!r})")
        assert book["all(it.is_cuda for it in model.parameters())"]
        book.run("model(torch.ones(1, 9, dtype=torch.long, device='cuda'));")
        assert on_host("idle") > 0 and on_host("model") == 0
    """)


def test_cupys_arrays_make_room_and_make_way():
    pytest.importorskip("cupy")
    run("""
        book.run("import cupy\\n%vram fit --vram-limit 1500MiB")
        book.run("array = cupy.arange(128 << 20)")
        assert on_host("idle") >= 512 and on_host("array") == 0
        book.run("len(idle);")
        assert on_host("idle") == 0 and on_host("array") >= 512
        assert book["bool((array[-9:].get() == range((128 << 20) - 9, 128 << 20)).all())"]
    """)


def test_4_bit_layers_work_from_either_side():
    pytest.importorskip("bitsandbytes")
    run("""
        book.run('''
            from bitsandbytes.nn import Linear4bit
            model = nn.Sequential(*[Linear4bit(4096, 4096) for _ in range(8)]).cuda()
            x = data[0].cuda()
            wanted = model(x).detach()
        ''')
        for move in (reclaim.spill, reclaim.restore):
            assert move("model").moved and book["torch.equal(model(x), wanted)"]
        book.run("large = torch.ones(1400 << 20, dtype=torch.uint8, device='cuda')")
        assert on_host("model") > 0
        book.run("del large\\nassert torch.equal(model(x), wanted)")
    """)
