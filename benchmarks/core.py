"""Measures every public function, through Python and through its magic, beside its baseline.

    python benchmarks/core.py [free] [moves] [spill] [others] [pretrained] [untrained]

`moves` and `spill` need a GPU. `pretrained` downloads three models, and `untrained` builds the same
three with random weights. Each part runs in an IPython shell in a process of its own.
"""

import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from timing import race, race_the_walk, seconds, show

import reclaim

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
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


def round_trips(book, title, rounds=7):
    size = book["sum(p.nbytes for p in model.parameters())"]
    steps = {
        "model.cpu()": lambda: (book["model.cpu()"], torch.cuda.empty_cache()),
        "model.cuda()": lambda: book["model.cuda()"],
        "park()": lambda: reclaim.park("model"),
        "restore()": lambda: reclaim.restore("model"),
        "%vram park": lambda: book.run("%vram park model"),
        "%vram restore": lambda: book.run("%vram restore model"),
    }
    times = race(steps, rounds)
    show(
        f"{title}, {size / 1e9:.2f} GB",
        times,
        ("park()", "model.cpu()"),
        ("restore()", "model.cuda()"),
    )


def to_disk(book, title, count=5):
    def save():
        with tempfile.TemporaryFile(dir="/var/tmp") as file:
            return seconds(lambda: torch.save(book["model.state_dict()"], file))

    steps = {
        "torch.save": save,
        "park()": lambda: seconds(lambda: reclaim.park("model", to="disk", folder="/var/tmp")),
        "restore()": lambda: seconds(lambda: reclaim.restore("model")),
    }
    # The first round does not count: whoever goes first pays for the page cache's first touch.
    _, *rounds = ({name: timed() for name, timed in steps.items()} for _ in range(1 + count))
    times = {name: median(taken[name] for taken in rounds) for name in steps}
    show(f"{title}, to disk", times, ("park()", "torch.save"))


def moves(book):
    book.run(f"{IMPORTS}\n{LLAMA}")
    cores = sorted(os.sched_getaffinity(0))
    models = [
        (
            "5,000 small tensors",
            "nn.Sequential(*[nn.Linear(32, 32) for _ in range(2500)]).cuda()",
            7,
        ),
        ("a Llama", "llama(4096, 19, torch.bfloat16)", 3),
    ]
    for title, source, rounds in models:
        book.run(f"model = {source}")
        for count in (len(cores), 2):
            os.sched_setaffinity(0, cores[:count])
            round_trips(book, f"{title}, {count} cores", rounds)
        os.sched_setaffinity(0, cores)
        to_disk(book, title, rounds - 2)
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
    spills = {
        "spill()": lambda: reclaim.spill("opt"),
        "%vram spill": lambda: book.run("%vram spill opt"),
    }
    show("spilling AdamW's state", race(spills, 1, prepare=reclaim.restore))
    calls = {
        "in VRAM": "step(*plain)",
        "copied": "step(*copied, True)",
        "spilled": "step(model, opt)",
    }
    times = race({name: lambda call=call: book[call] for name, call in calls.items()}, 3)
    show("a GPT-2 medium step", times, ("spilled", "copied"))
    print("    next loss:", {name: book[call] for name, call in calls.items()})


def others(book):
    book.run(f"{IMPORTS}\ndata = block()")

    def step(batch_size=8):
        return batch_size

    def fails_once(batch_size):
        if batch_size > 1:
            raise torch.OutOfMemoryError("out of memory")

    quick = {
        "a plain call": step,
        "through retry_on_oom": reclaim.retry_on_oom()(step),
        "track()": lambda: reclaim.track("data"),
        "allocator_path()": lambda: reclaim.allocator_path("spill"),
        "allow_growth()": reclaim.allow_growth,
        "%vram allocator": lambda: book.run("%vram allocator"),
    }
    show("quick calls", race(quick, 101))
    for cells in (10, 5000):
        for _ in range(cells):
            book.run("x = 1")
        plots = {"history()": reclaim.history, "%vram plot": lambda: book.run("%vram plot")}
        show(f"after {len(reclaim.history().cells)} cells", race(plots))
    slow = {
        "gc.collect() + empty_cache()": folk_remedy,
        "one retry": lambda: reclaim.retry_on_oom(batch_size=2)(fails_once)(),
        "free_all(compact=True)": lambda: reclaim.free_all(compact=True),
        "%vram free --compact": lambda: book.run("%vram free --compact"),
    }
    pin = "survivor = None\ntorch.cuda.empty_cache()\nblock(1024);\nsurvivor = block()"
    show("with a pinned segment", race(slow, 3, prepare=lambda: book.run(pin)))
    if HAS_GPU:
        switches = {
            "use_allocator()": lambda: reclaim.use_allocator("spill"),
            "%vram allocator default": lambda: book.run("%vram allocator default"),
            "pluggable_allocator()": lambda: reclaim.pluggable_allocator("async"),
        }
        show("switching", race(switches))


MODELS = {
    "openai-community/gpt2": "GPT2Config()",
    "microsoft/resnet-50": "ResNetConfig()",
    "openai/whisper-small": """WhisperConfig(
        d_model=768, encoder_layers=12, decoder_layers=12, encoder_ffn_dim=3072,
        decoder_ffn_dim=3072, encoder_attention_heads=12, decoder_attention_heads=12,
    )""",
}


def real_model(book, name, source):
    book.run("from transformers import AutoModel, GPT2Config, ResNetConfig, WhisperConfig")
    # The clone takes the weights off a checkpoint's own file mapping.
    book.run(f"model = AutoModel.{source}._apply(torch.clone).to(DEVICE)")
    race_the_walk(name)
    if HAS_GPU:
        round_trips(book, name)
    to_disk(book, name)
    print(f"    release(): {seconds(lambda: reclaim.release('model')) * 1e3:.1f} ms")


def pretrained(book):
    for name in MODELS:
        real_model(book, name, f"from_pretrained({name!r})")


def untrained(book):
    for name, config in MODELS.items():
        real_model(book, name, f"from_config({config})")


PARTS = {part.__name__: part for part in (free, moves, spill, others, pretrained, untrained)}
USUAL = ["free", "others", "pretrained", *(["moves", "spill"] if HAS_GPU else [])]

if __name__ == "__main__":
    names = sys.argv[1:] or USUAL
    if unknown := set(names) - set(PARTS):
        sys.exit(f"unknown: {', '.join(unknown)}\n{__doc__}")
    if len(names) > 1:
        sys.exit(max(subprocess.call([sys.executable, __file__, name]) for name in names))
    gc.disable()
    with Book("cuda" if HAS_GPU else "cpu") as notebook:
        PARTS[names[0]](notebook)
