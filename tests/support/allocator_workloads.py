"""Work for a real GPU. ``test_allocators_gpu.py`` runs each function in a process of its own."""

import pytest
import torch
from torch import nn

import reclaim

MiB = 1 << 20


def install(way, name):
    """Selects a variant by one of the ways in."""
    if way == "use_allocator":
        reclaim.use_allocator(name, **({"vram_limit": "48MiB"} if name == "spill" else {}))
        return
    if way == "hooked":
        allocator = reclaim.pluggable_allocator(name)
    else:
        path = reclaim.allocator_path(name)
        allocator = torch.cuda.memory.CUDAPluggableAllocator(path, "custom_malloc", "custom_free")
    torch.cuda.memory.change_current_allocator(allocator)


def train():
    """The losses of a small transformer."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(8000, 256), nn.TransformerEncoder(layer, 4), nn.Linear(256, 8000)
    ).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    tokens, losses = torch.randint(8000, (8, 64)).cuda(), []
    for _ in range(12):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    torch.use_deterministic_algorithms(False)
    return losses


def check_streams(reports_streams):
    """A slow side stream reads a tensor after it was deleted, while new ones are written."""
    side, sums = torch.cuda.Stream(), []
    for value in range(12):
        data = torch.full((4 * MiB,), value, dtype=torch.int32, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            sums.append(data.sum())
        if reports_streams:
            data.record_stream(side)
        else:
            torch.cuda.current_stream().wait_stream(side)
        del data
        torch.full((4 * MiB,), -1, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    assert [total.item() for total in sums] == [value * 4 * MiB for value in range(12)]


def check_graphs():
    """A replay neither reads nor overwrites tensors that were made after its capture."""
    model = nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 1024)).cuda()
    batch, graph = torch.randn(512, 1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(batch)
        with torch.cuda.graph(graph):
            output = model(model(batch))
        for _ in range(3):
            torch.cuda.empty_cache()
            bystanders = [torch.full((512, 4096), 3.0, device="cuda") for _ in range(8)]
            batch.normal_()
            graph.replay()
            torch.testing.assert_close(output, model(model(batch)))
            assert all((tensor == 3).all() for tensor in bystanders)


def check_copies():
    """Copies and fills of a tensor that, under a limit, is part VRAM and part host memory."""
    values = torch.arange(32 * MiB, dtype=torch.int32)
    on_device = values.cuda()
    assert torch.equal(on_device.clone().cpu(), values)
    on_device.zero_().copy_(values.pin_memory(), non_blocking=True)
    assert torch.equal((on_device + 1).cpu(), values + 1)
    assert torch.equal(on_device.cpu(), values)


def check_exhaustion():
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory"):
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
    assert torch.ones(8, device="cuda").sum().item() == 8


def check_statistics():
    before = torch.cuda.memory_allocated()
    tensor = torch.empty(64 * MiB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() - before == tensor.nbytes
    assert torch.cuda.memory_reserved() >= torch.cuda.memory_allocated()


def check_cudnn_benchmark():
    convolution, images = nn.Conv2d(16, 32, 3), torch.randn(8, 16, 64, 64)
    expected = convolution(images)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        result = convolution.cuda()(images.cuda())
    torch.testing.assert_close(result.cpu(), expected, atol=1e-3, rtol=1e-3)


def check_compile():
    def function(x):
        return (x.sin() + 1).relu() * x

    compiled = torch.compile(function, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(4 * MiB, device="cuda")
        torch.testing.assert_close(compiled(x), function(x))


def check_from_pretrained(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    saved = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=512))
    saved.save_pretrained(folder)
    loaded = GPT2LMHeadModel.from_pretrained(folder, device_map="cuda")
    assert loaded.lm_head.weight.is_cuda
    assert torch.equal(loaded.lm_head.weight.cpu(), saved.lm_head.weight)


def check_free_all_empties_the_cache():
    def cached():
        status = reclaim.status()
        return sum(use.cache_bytes for use in status.gpus[0].frameworks + status.host.frameworks)

    reclaim.free_all()
    torch.empty(512 * MiB, dtype=torch.uint8, device="cuda")
    before = cached()
    reclaim.free_all()
    assert before - cached() >= 512 * MiB
