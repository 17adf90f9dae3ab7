"""Plays a short notebook that runs out of memory, and gets the memory back without a restart.

It uses the GPU if there is one, and host RAM otherwise.
"""

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

CELLS = [
    """\
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
scores = {"baseline": 0.91}
data = torch.randn(4096, 4096, device=device)""",
    """\
def train():
    layers = [torch.nn.Linear(4096, 4096, device=device) for _ in range(16)]
    model = torch.nn.Sequential(*layers)
    model(data[:8]).sum().backward()
    torch.empty(1 << 50, device=device)  # the batch that does not fit
train()""",
    """\
import gc
gc.collect()
torch.cuda.empty_cache()  # the usual cure, which frees nothing here""",
    "%load_ext vramreclaim\n%vram",
    "reclaim.free_all()",
    "%vram\nscores, data.shape",
]


def main() -> None:
    config = Config(
        {"HistoryManager": {"enabled": False}, "InteractiveShell": {"xmode": "Minimal"}}
    )
    shell = InteractiveShell.instance(config=config)
    for number, cell in enumerate(CELLS, 1):
        prompt = f"In [{number}]: "
        print("\n" + prompt + cell.replace("\n", "\n" + " " * len(prompt)))
        if not shell.run_cell(cell, store_history=True).success and "train()" not in cell:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
