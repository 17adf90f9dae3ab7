"""Measures freeing, looking and moving, each beside its baseline.

    python tests/benchmarks/core.py [free] [heaps] [moves] [spill] [pretrained]

`moves` and `spill` need a GPU. `pretrained` downloads three models. Each part runs in an IPython
shell in a process of its own.
"""

import gc
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch

import reclaim

sys.path.insert(0, str(Path(__file__).parents[1]))
from shells import Book  # noqa: E402

HAS_GPU = torch.cuda.is_available()
IMPORTS = "import torch; from transformers import LlamaConfig, LlamaForCausalLM, Trainer"
LLAMA = """
def llama(hidden, layers, dtype=torch.float32):
    config = LlamaConfig(
        hidden_size=hidden, intermediate_size=hidden * 43 // 16, num_hidden_layers=layers,
        num_attention_heads=8,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(dtype)
    return model.to_empty(device=DEVICE).apply(
        lambda layer: [p.data.normal_(std=0.02) for p in layer.parameters(recurse=False)]
    )
"""


def seconds(work):
    if HAS_GPU:
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(contenders, rounds=5, prepare=lambda: None):
    """The median time of each, taking turns so that all meet the same noise."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            prepare()
            times[name].append(seconds(work))
    return {name: median(taken) for name, taken in times.items()}


def show(title, times, *comparisons):
    print(f"{title}: " + ", ".join(f"{name} {taken * 1e3:.1f} ms" for name, taken in times.items()))
    for ours, baseline in comparisons:
        print(f"    {ours} is {times[baseline] / times[ours]:.2f} times as fast as {baseline}")


def folk_remedy():
    gc.collect()
    torch.cuda.empty_cache()


def free(book):
    import objgraph

    book.run(f"{IMPORTS}\n{LLAMA}")
    book.run("""
        model = llama(256, 12)
        opt = torch.optim.AdamW(model.parameters())
        tokens = torch.randint(32000, (2, 64), device=DEVICE)
        model(tokens, labels=tokens).loss.backward()
        opt.step()
        losses = [model(tokens, labels=tokens).loss for _ in range(3)]
    """)
    print(f"{len(gc.get_objects())} objects")
    print(f"first free_all(): {seconds(reclaim.free_all) * 1e3:.1f} ms")
    restart = f"{IMPORTS}; torch.ones(1, device={book.device!r})"
    times = race(
        {
            "gc.collect() + empty_cache()": folk_remedy,
            "free_all()": reclaim.free_all,
            "%vram free": lambda: book.run("%vram free"),
        },
        rounds=9,
        prepare=lambda: book.run("loop = [block(256)]\nloop.append(loop)\ndel loop"),
    )
    times |= race(
        {"restart": lambda: subprocess.run([sys.executable, "-c", restart], check=True)}, 1
    )
    show(
        "freeing 256 MiB",
        times,
        ("free_all()", "gc.collect() + empty_cache()"),
        ("free_all()", "restart"),
    )

    def one_chain():
        chain = objgraph.find_backref_chain(book["model.lm_head.weight"], objgraph.is_proper_module)
        assert len(chain) > 1

    looks = {"gc.collect()": gc.collect, "objgraph": one_chain, "holders()": reclaim.holders}
    looks["%vram who"] = lambda: book.run("%vram who")
    looks["release(dry_run=True)"] = lambda: reclaim.release("model", dry_run=True)
    show("looking", race(looks), ("holders()", "gc.collect()"), ("holders()", "objgraph"))
    show("status", race({"status()": reclaim.status, "%vram": lambda: book.run("%vram")}, 21))
    small = {
        "del + gc.collect() + empty_cache()": lambda: (book.run("del it"), folk_remedy()),
        "release()": lambda: reclaim.release("it"),
        "%vram release": lambda: book.run("%vram release it"),
        "scope()": lambda: book.run("with reclaim.scope():\n    new = it.lm_head"),
        "%%vram scope": lambda: book.run("%%vram scope\nnew = it.lm_head"),
    }
    times = race(small, prepare=lambda: book.run("it = llama(128, 4)"))
    show("deleting a model", times, ("release()", "del + gc.collect() + empty_cache()"))


HEAPS = {
    "objects": (1_000_000, "it = [[n] for n in range(N)] + [block()]"),
    "objects ": (10_000_000, "it = [[n] for n in range(N)] + [block()]"),
    "lists in a chain": (1_000_000, "it = [block()]\nfor _ in range(N):\n    it = [it]"),
    "tensors in a doubly linked list": (
        100_000,
        "it = [0, 0, 0]\nfor _ in range(N):\n    it = [it, torch.ones(1), 0]\n    it[0][2] = it",
    ),
    "tensors": (100_000, "it = [torch.ones(1) for _ in range(N)]"),
    "autograd nodes": (
        100_000,
        "it = torch.ones(1, requires_grad=True)\nfor _ in range(N):\n    it = it.sin()",
    ),
}


def walk_bytes():
    reclaim.free_all()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = psutil.Process().memory_info().rss
    reclaim.holders()
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 - before


def heaps(book):
    book.run(IMPORTS)
    for_libraries = walk_bytes()
    print(f"the walk takes {for_libraries / 2**20:.0f} MiB for the libraries alone")
    for name, (count, cell) in HEAPS.items():
        book.run(f"N = {count}\n{cell}")
        each = (walk_bytes() - for_libraries) / count
        looks = {
            "gc.collect()": gc.collect,
            "holders()": reclaim.holders,
            "free_all()": reclaim.free_all,
        }
        show(
            f"{count:,} {name.strip()}",
            race(looks, 3),
            ("holders()", "gc.collect()"),
            ("free_all()", "gc.collect()"),
        )
        print(f"    the walk takes {each:.0f} more bytes for each")
        book.run("del it")


def round_trips(book, title):
    size = book["sum(p.nbytes for p in model.parameters())"]
    steps = {
        "model.cpu()": lambda: (book["model.cpu()"], torch.cuda.empty_cache()),
        "model.cuda()": lambda: book["model.cuda()"],
        "park()": lambda: reclaim.park("model"),
        "restore()": lambda: reclaim.restore("model"),
        "%vram park": lambda: book.run("%vram park model"),
        "%vram restore": lambda: book.run("%vram restore model"),
    }
    times = race(steps, 3)
    show(
        f"{title}, {size / 1e9:.2f} GB",
        times,
        ("park()", "model.cpu()"),
        ("restore()", "model.cuda()"),
    )


def to_disk(book, title):
    def save():
        with tempfile.TemporaryFile(dir="/var/tmp") as file:
            return seconds(lambda: torch.save(book["model.state_dict()"], file))

    # The second round counts: whoever goes first pays for the page cache's first touch.
    for _ in range(2):
        times = {"torch.save": save()}
        times["park()"] = seconds(lambda: reclaim.park("model", to="disk", folder="/var/tmp"))
        times["restore()"] = seconds(lambda: reclaim.restore("model"))
    show(f"{title}, to disk", times, ("park()", "torch.save"))


def moves(book):
    book.run(f"{IMPORTS}\n{LLAMA}")
    cores = sorted(os.sched_getaffinity(0))
    models = {
        "5,000 small tensors": "nn.Sequential(*[nn.Linear(32, 32) for _ in range(2500)]).cuda()",
        "a Llama": "llama(4096, 19, torch.bfloat16)",
    }
    for title, source in models.items():
        book.run(f"model = {source}")
        for count in (len(cores), 2):
            os.sched_setaffinity(0, cores[:count])
            round_trips(book, f"{title}, {count} cores")
        os.sched_setaffinity(0, cores)
        to_disk(book, title)
        reclaim.release("model")


def spill(book):
    book.run("""
        from transformers import GPT2Config, GPT2LMHeadModel
        # Without this, two runs of the same step already differ in the fifth digit.
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
        def build():
            torch.manual_seed(0)
            with torch.device("cuda"):
                model = GPT2LMHeadModel(GPT2Config(n_embd=1024, n_layer=24, n_head=16)).eval()
            return model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        def shuttle(opt, device):
            for state in opt.state.values():
                state.update({key: value.to(device) for key, value in state.items()})
        def step(model, opt, copying=False):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            copying and shuttle(opt, "cuda")
            opt.step()
            copying and shuttle(opt, "cpu")
            opt.zero_grad()
            return loss.item()
        tokens = torch.randint(50000, (4, 512), device="cuda")
        plain, copied, (model, opt) = build(), build(), build()
        step(*plain), step(*copied, True), step(model, opt);
    """)
    print(f"spill(): {seconds(lambda: print(reclaim.spill('opt'))) * 1e3:.0f} ms")
    calls = {
        "in VRAM": "step(*plain)",
        "copied": "step(*copied, True)",
        "spilled": "step(model, opt)",
    }
    times = race({name: lambda call=call: book[call] for name, call in calls.items()}, 3)
    show("a GPT-2 medium step", times, ("spilled", "copied"))
    print("    next loss:", {name: book[call] for name, call in calls.items()})


def pretrained(book):
    book.run("from transformers import AutoModel")
    for name in ("openai-community/gpt2", "microsoft/resnet-50", "openai/whisper-small"):
        # The clone takes the weights off the checkpoint's own file mapping.
        book.run(f"model = AutoModel.from_pretrained({name!r})._apply(torch.clone).to(DEVICE)")
        looks = {
            "gc.collect()": gc.collect,
            "holders()": reclaim.holders,
            "free_all()": reclaim.free_all,
        }
        show(name, race(looks), ("holders()", "gc.collect()"), ("free_all()", "gc.collect()"))
        if HAS_GPU:
            round_trips(book, name)
        to_disk(book, name)
        print(f"    release(): {seconds(lambda: reclaim.release('model')) * 1e3:.1f} ms")


PARTS = {part.__name__: part for part in (free, heaps, moves, spill, pretrained)}

if __name__ == "__main__":
    names = sys.argv[1:] or [name for name in PARTS if HAS_GPU or name not in ("moves", "spill")]
    if unknown := set(names) - set(PARTS):
        sys.exit(f"unknown: {', '.join(unknown)}\n{__doc__}")
    if len(names) > 1:
        sys.exit(max(subprocess.call([sys.executable, __file__, name]) for name in names))
    gc.disable()
    with Book("cuda" if HAS_GPU else "cpu") as notebook:
        PARTS[names[0]](notebook)
