"""Measures the allocator variants, each beside its baseline.

    python benchmarks/allocators.py pairs tensors step llama
    python benchmarks/allocators.py traces --traces FOLDER [--simulated]

A process has one allocator for life, so every measurement runs in a new one. `pairs` and `tensors`
need nvcc. A trace is an xz-compressed CSV with the columns op (alloc or free), id and bytes.
"""

import argparse
import csv
import ctypes
import functools
import hashlib
import lzma
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from statistics import median

import torch
from timing import apart, seconds
from torch.cuda.memory import CUDAPluggableAllocator, change_current_allocator
from torch.nn.attention import SDPBackend, sdpa_kernel

import reclaim

HERE = Path(__file__).resolve().parent
MiB = 1 << 20


@functools.cache
def baseline_library(folder):
    path = str(folder / "baseline.so")
    source = HERE / "allocator_pairs.cu"
    subprocess.run(["nvcc", "-O2", "-shared", "-Xcompiler=-fPIC", source, "-o", path], check=True)
    return path


def time_pairs(baseline_path):
    baseline = ctypes.CDLL(baseline_path)
    timer = baseline.nanoseconds_per_pair
    timer.restype = ctypes.c_double
    contenders = {"cudaMallocAsync": (baseline.async_malloc, baseline.async_free)}
    for name in ("async", "spill", "cpu"):
        library = ctypes.CDLL(reclaim.allocator_path(name))
        contenders[name] = (library.custom_malloc, library.custom_free)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        handle = ctypes.c_void_p(stream.cuda_stream)
        for size in (4096, 4 * MiB):
            print(f"malloc + free, {size} bytes, {'side' if handle else 'default'} stream")
            for name, pair in contenders.items():
                times = [timer(*pair, ctypes.c_ssize_t(size), handle, 20_000) for _ in range(7)]
                print(f"  {name:16} {median(times):8.0f} ns", flush=True)


def pairs(options):
    apart(time_pairs, baseline_library(options.scratch))


def time_tensors(library, count):
    if library:
        change_current_allocator(CUDAPluggableAllocator(*library))
    device = torch.device("cuda", 0)

    def microseconds(size):
        timer = timeit.Timer(lambda: torch.empty(size, dtype=torch.uint8, device=device))
        return median(timer.repeat(7, count)) / count * 1e6

    return [microseconds(size) for size in (4096, MiB)]


def tensors(options):
    print("torch.empty + del, 4 KiB and 1 MiB")
    for label, library, count in [
        ("cudaMallocHost", (baseline_library(options.scratch), "host_malloc", "host_free"), 50),
        ("cpu", (reclaim.allocator_path("cpu"), "custom_malloc", "custom_free"), 10_000),
        ("stock", None, 10_000),
    ]:
        small, large = apart(time_tensors, library, count)
        print(f"  {label:16} {small:8.2f} us {large:8.2f} us", flush=True)


def time_steps():
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, device="cuda")
    batch = torch.randn(16, 512, 1024, device="cuda")

    def step_seconds():
        model = torch.nn.TransformerEncoder(layer, 8)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step():
            with torch.autocast("cuda", torch.bfloat16):
                model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return median([seconds(step) for _ in range(12)][3:])

    times = {name: [] for name in ("default", "spill", "async")}
    for _ in range(5):
        for name, rounds in times.items():
            reclaim.use_allocator(name)
            rounds.append(step_seconds())
    return {name: median(rounds) for name, rounds in times.items()}


def step(_options):
    print("training step, everything fits, under use_allocator")
    times = apart(time_steps)
    for name, taken in times.items():
        print(f"  {name:16} {taken * 1e3:8.2f} ms {taken / times['default'] - 1:+8.1%}", flush=True)


def save_llama(folder):
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    with torch.device("cuda"):
        config = LlamaConfig(hidden_size=4096, num_hidden_layers=16)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.get_memory_footprint()


def time_llama(folder, way, limit):
    from transformers import AutoModelForCausalLM

    load = functools.partial(AutoModelForCausalLM.from_pretrained, folder, dtype=torch.bfloat16)
    torch.zeros(1, device="cuda")
    free_before = torch.cuda.mem_get_info()[0]
    if way == "accelerate":
        model = load(device_map="auto", max_memory={0: limit, "cpu": "64GiB"})
    else:
        reclaim.use_allocator("spill", vram_limit=limit)
        model = load().to("cuda") if way == "spill, .to()" else load(device_map="cuda")
    prompt = torch.randint(32000, (1, 1024), generator=torch.Generator().manual_seed(0)).cuda()

    def generate(length, count, **options):
        options |= {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(prompt[:, :length], do_sample=False, pad_token_id=0, **options)

    def answer():
        output = generate(1024, 16, output_logits=True, return_dict_in_generate=True)
        logits = torch.stack(output.logits).cpu().numpy().tobytes()
        return output.sequences[0, 1024:].tolist(), hashlib.sha256(logits).hexdigest()

    generate(1024, 8), generate(16, 9)
    first = median(seconds(lambda: generate(1024, 1)) for _ in range(3))
    following = (seconds(lambda: generate(16, 9)) - seconds(lambda: generate(16, 1))) / 8
    host = sum(use.tensor_bytes + use.cache_bytes for use in reclaim.status().host.frameworks)
    vram = free_before - torch.cuda.mem_get_info()[0]
    # The default attention kernel gives other logits from call to call, under any allocator.
    with sdpa_kernel(SDPBackend.MATH):
        return answer(), following, first, vram, host


def llama(options):
    folder = options.scratch / "llama"
    weights = apart(save_llama, folder)
    two_thirds = weights * 2 // 3
    print(f"Llama, {weights // MiB} MiB of weights")
    expected = None
    # accelerate's limit covers only weights, and ours covers activations too.
    for way, limit in [
        ("accelerate", two_thirds),
        ("spill, device_map", two_thirds + 640 * MiB),
        ("spill, .to()", two_thirds + 640 * MiB),
        ("spill, device_map", two_thirds),
    ]:
        answer, following, first, vram, host = apart(time_llama, folder, way, limit)
        expected = expected or answer
        print(
            f"  {way:18} limit {limit // MiB}, VRAM {vram // MiB}, spilled {host // MiB} MiB: "
            f"next token {following * 1e3:.1f} ms, 1,024-token prompt {first * 1e3:.1f} ms, "
            f"same tokens: {answer[0] == expected[0]}, same logits: {answer[1] == expected[1]}",
            flush=True,
        )


def replay(paths, name, is_simulated):
    if is_simulated:
        import simulated

        simulated.Simulator().set_capacity(80 << 30)
    if name != "stock":
        change_current_allocator(reclaim.pluggable_allocator(name))
    results = []
    for path in paths:
        torch.cuda.init()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        live, live_bytes, peak = {}, 0, 0
        with lzma.open(path, "rt") as lines:
            for row in csv.DictReader(lines):
                if row["op"] == "alloc":
                    live[row["id"]] = torch.UntypedStorage(int(row["bytes"]), device="cuda")
                    live_bytes += int(row["bytes"])
                    peak = max(peak, live_bytes)
                else:
                    live_bytes -= live.pop(row["id"]).nbytes()
        live.clear()
        stats = torch.cuda.memory_stats()
        results.append((stats["reserved_bytes.all.peak"] / peak, stats["segment.all.allocated"]))
    return results


def traces(options):
    paths = sorted(options.traces.glob("*.csv.xz"))
    if options.simulated:
        sys.path.append(str(HERE.parent / "tests/support"))
        import simulated

        os.environ.update(simulated.torch_environment())
    print("peak reserved over peak live (segments requested)")
    print(f"  {'':6}", *(f"{path.name.removesuffix('.csv.xz'):>18}" for path in paths))
    # `async` reuses a block at once. The other variants wait, and place blocks as `spill` does.
    for name in ("stock", "async", "spill"):
        results = apart(replay, paths, name, options.simulated, start="spawn")
        print(
            f"  {name:6}", *(f"{ratio:11.2f} ({count:4})" for ratio, count in results), flush=True
        )


def main():
    benchmarks = {function.__name__: function for function in (pairs, tensors, step, llama, traces)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks)
    parser.add_argument("--traces", type=Path, default=Path(), help="the folder of *.csv.xz")
    parser.add_argument("--simulated", action="store_true", help="replay traces without a GPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        for name in options.benchmarks:
            benchmarks[name](options)


if __name__ == "__main__":
    main()
