"""The main jobs at full size on a real GPU. NVML is read through torch, not through our code."""

import os

import psutil
import pytest
import torch
from shells import GiB, MiB

import reclaim

pytestmark = pytest.mark.gpu

LLAMA = """
from transformers import LlamaConfig, LlamaForCausalLM
def llama(hidden=1024, layers=4):
    config = LlamaConfig(
        hidden_size=hidden, intermediate_size=3 * hidden, num_hidden_layers=layers,
        num_attention_heads=16, vocab_size=32000,
    )
    with torch.device("cuda"):
        return LlamaForCausalLM(config)
"""
TRAIN = """
def train(batch_size):
    model = llama()
    opt = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(32000, (batch_size, 1024), device="cuda")
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    opt.step()
    return loss.item()
"""


def used():
    torch.cuda.synchronize()
    return torch.cuda.device_memory_used(0)


@pytest.fixture
def start(book):
    """NVML's figure before the job, once the libraries have loaded their kernels."""
    book.run(LLAMA + TRAIN + "train(1);")
    reclaim.free_all()
    return used()


@pytest.mark.parametrize(
    "cells",
    [
        ["big = torch.ones(10**9, device='cuda')\nbig", "del big"],
        [
            "with torch.device('cuda'):\n"
            "    mlp = nn.Sequential(nn.Linear(20000, 20000), nn.Linear(20000, 20000))\n"
            "opt = torch.optim.SGD(mlp.parameters(), momentum=0.9)\n"
            "mlp(torch.ones(8, 20000, device='cuda')).sum().backward()\nopt.step()\nmlp.eval()",
            "del mlp, opt",
        ],
        ["train(2048)"],
    ],
    ids=["tensor", "mlp", "llama"],
)
def test_dead_memory_goes_back_by_nvmls_count(book, start, cells):
    for cell in cells:
        book.run(cell, raises="OutOfMemoryError" if cell == "train(2048)" else None)
    full = used()
    report = reclaim.free_all()
    freed = full - used()
    print(f"{freed} of {full - start} dead bytes\n{report}\n{reclaim.status()}")
    assert freed >= 0.99 * (full - start) > 3 * GiB
    assert report.confirmed and report.freed_bytes == pytest.approx(freed, rel=0.01)
    assert book["train(2)"] > 0


TRAINER = """
from transformers import Trainer, TrainingArguments
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(256))] * 8
settings = TrainingArguments("out", max_steps=2, save_strategy="no", report_to=[], bf16=True)
trainer = Trainer(model, settings, train_dataset=rows)
trainer.train()
"""
FITS = {
    "transformers": "model = llama()" + TRAINER,
    "peft": "import peft\nmodel = peft.get_peft_model(llama(), peft.LoraConfig())" + TRAINER,
    "lightning": """
import lightning
from lightning.pytorch.plugins.environments import LightningEnvironment
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = llama()
    def training_step(self, tokens):
        return self.net(tokens, labels=tokens).loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
model = Task()
trainer = lightning.Trainer(
    max_steps=2, logger=False, enable_checkpointing=False, devices=1,
    plugins=LightningEnvironment(),
)
trainer.fit(model, torch.utils.data.DataLoader([torch.arange(256)] * 8, batch_size=4))
model.cuda()
""",
}


@pytest.mark.parametrize("library", FITS)
def test_a_real_training_run_is_explained_and_released(book, start, library):
    pytest.importorskip(library)
    book.run(FITS[library])
    found = reclaim.holders()
    total, allocated = found.totals[0], torch.cuda.memory_allocated()
    predicted = reclaim.release("model", dry_run=True).freed_bytes
    full = used()
    report = reclaim.release("model")
    print(f"{found}\nexplained {total.explained_bytes} of {allocated}, predicted {predicted}")
    print(f"freed {full - used()}\n{report}")
    assert 0.99 * allocated <= total.explained_bytes <= allocated
    assert full - used() >= 0.99 * predicted > 400 * MiB and report.skipped == []


def test_two_models_that_cannot_both_fit_take_turns(book, start):
    book.run("""
        free, _ = torch.cuda.mem_get_info()
        ballast = torch.empty(free - (6 << 30), dtype=torch.uint8, device="cuda")
        tokens = torch.arange(16, device="cuda")[None]
        @torch.no_grad()
        def answer(model):
            return model(tokens).logits.sum().item()
        first = llama(2048, 16)
        answers = [answer(first)]
    """)
    book.run("llama(2048, 16)", raises="OutOfMemoryError")
    reclaim.free_all()
    full = used()
    parked = reclaim.park("first").moved[0].bytes
    print(f"parked {parked}, NVML fell {full - used()}")
    assert full - used() >= 0.99 * parked > 3 * GiB
    book.run("second = llama(2048, 16)\nanswers.append(answer(second))")
    with pytest.raises(reclaim.ReclaimError, match="no room"):
        reclaim.restore("first")
    book.run("%vram park second --to disk\n%vram restore first\nassert answer(first) == answers[0]")
    book.run("%vram park first\n%vram restore second\nassert answer(second) == answers[1]")


def test_parking_needs_no_free_vram(book, start):
    book.run("""
        data, ballast = torch.arange(1 << 26, device="cuda"), []
        for size in (1 << 30, 1 << 25, 1 << 19):
            try:
                while True:
                    ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            except torch.OutOfMemoryError:
                pass
    """)
    assert reclaim.park("data").freed_bytes >= 512 * MiB
    assert book["torch.equal(data, torch.arange(1 << 26))"]


def test_compaction_unpins_a_large_segment(book, start):
    book.run("torch.empty(8 << 30, dtype=torch.uint8, device='cuda');")
    book.run("survivor = torch.ones(1 << 20, device='cuda')")
    assert "compact=True" in str(reclaim.free_all()) and used() - start >= 8 * GiB
    reclaim.free_all(compact=True)
    print(f"pinned after compaction: {used() - start}")
    assert used() - start <= 32 * MiB and book["survivor.sum().item()"] == 1 << 20


def test_a_cuda_graph_stops_moves_and_keeps_its_workspace(book, start):
    book.run("""
        weights, graph = torch.ones(512, 512, device="cuda"), torch.cuda.CUDAGraph()
        weights @ weights
        with torch.cuda.graph(graph):
            product = weights @ weights
    """)
    assert "CUDA graph" in str(reclaim.free_all(compact=True))
    with pytest.raises(reclaim.ReclaimError, match="force=True"):
        reclaim.park("weights")
    book.run("graph.replay()\nassert product[0, 0] == 512\nother = weights + 1")
    assert reclaim.park("other", force=True).moved


def test_rounds_of_load_oom_and_free_leak_nothing(book):
    book.run("""
        def attempt():
            with torch.device("cuda"):
                model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(4)])
                loss = model(torch.ones(64, 2048)).sum()
                torch.empty(1 << 40)
    """)
    # Formatting a traceback is most of a round, and IPython keeps each as text.
    book.shell.InteractiveTB.set_mode("Minimal")
    readings = []
    for _ in range(int(os.environ.get("VRAMRECLAIM_ROUNDS", 20))):
        book.run("attempt()", raises="OutOfMemoryError")
        reclaim.free_all()
        gpu = reclaim.status().gpus[0]
        own = (
            gpu.used_bytes
            if gpu.native_bytes is None
            else gpu.tensor_bytes + gpu.cache_bytes + gpu.native_bytes
        )
        readings.append((own, psutil.Process().memory_info().rss))
    print(f"{len(readings)} rounds; VRAM and RAM went from {readings[0]} to {readings[-1]}")
    assert readings[-1] == pytest.approx(readings[0], rel=0.01)
