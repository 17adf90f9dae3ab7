"""What ``allow_growth()`` costs JAX, and what it gives back. Needs a GPU with nothing else on it.

python benchmarks/jax_growth.py default
python benchmarks/jax_growth.py growth
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp

import reclaim

WIDTH, LAYERS, BATCH = 4096, 8, 4096


def loss(weights, batch):
    for matrix in weights:
        batch = jnp.tanh(batch @ matrix)
    return batch.mean()


@jax.jit
def step(weights, batch):
    gradients = jax.grad(loss)(weights, batch)
    return [matrix - gradient for matrix, gradient in zip(weights, gradients, strict=True)]


def median_step_seconds():
    weights = [jnp.full((WIDTH, WIDTH), 1 / WIDTH) for _ in range(LAYERS)]
    batch, seconds = jnp.ones((BATCH, WIDTH)), []
    for _ in range(50):
        start = time.perf_counter()
        weights = jax.block_until_ready(step(weights, batch))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["default", "growth"])
    mode = parser.parse_args().mode
    if mode == "growth":
        reclaim.allow_growth()
    seconds = median_step_seconds()
    after = reclaim.free_all().devices[0].after_bytes
    print(f"{mode}: {seconds * 1e3:.2f} ms a step; {after >> 20} MiB in use after free_all()")
