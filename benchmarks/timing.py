"""How every benchmark takes its times."""

import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import torch

import reclaim


def apart(function, *arguments, start="fork"):
    """Runs a function in a new process. The caller must not have started CUDA if it forks."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(function, *arguments).result()


def wait_for_the_gpu():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds(work):
    wait_for_the_gpu()
    start = time.perf_counter()
    work()
    wait_for_the_gpu()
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
    figures = (
        f"{name} {taken * 1e3:.{1 if taken > 1e-3 else 4}f} ms" for name, taken in times.items()
    )
    print(f"{title}: {', '.join(figures)}", flush=True)
    for ours, baseline in comparisons:
        print(f"    {ours} is {times[baseline] / times[ours]:.2f} times as fast as {baseline}")


def race_the_walk(title, rounds=5):
    looks = {
        "gc.collect()": gc.collect,
        "holders()": reclaim.holders,
        "free_all()": reclaim.free_all,
    }
    show(title, race(looks, rounds), ("holders()", "gc.collect()"), ("free_all()", "gc.collect()"))
