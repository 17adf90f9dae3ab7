"""Random tensors for the tests of moves, and what must be the same after one."""

import random

import torch

DTYPES = [
    getattr(torch, name)
    for name in """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32
    float64 complex64 complex128 float8_e4m3fn float8_e5m2""".split()  # noqa: SIM905
]


def random_tensors(seed, device):
    """Every dtype, with views, ties, odd strides, and conjugate, negative and inference flags.
    Making them needs no kernel, so it works on the simulator too."""
    rng, tensors = random.Random(seed), []
    for dtype in DTYPES:
        rows, columns = rng.randint(2, 40), rng.choice([2, 6, 64, 9000])
        raw = torch.frombuffer(
            bytearray(rng.randbytes(rows * columns * dtype.itemsize)), dtype=torch.uint8
        )
        with torch.inference_mode(rng.random() < 0.2):
            base = raw.view(rows, -1).to(device, copy=True).view(dtype)
            views = [
                base,
                base.T,
                base[1:, ::2],
                base[0].expand(3, -1),
                base[:0],
                base[-1, -1],
                base.view(torch.uint8),
            ]
            if dtype.is_complex:
                views += [base.conj(), base.imag, torch._neg_view(base)]
            tensors += rng.sample(views, rng.choice([1, 1, rng.randint(1, len(views))]))
            tensors.append(raw.to(device, copy=True).view(dtype))
    return tensors


def fingerprints(tensors):
    storages = [tensor.untyped_storage() for tensor in tensors]
    addresses = [storage.data_ptr() for storage in storages]
    return [
        (
            (t.dtype, t.shape, t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()),
            "inference" if t.is_inference() else t._version,
            addresses.index(storage.data_ptr()),
            contents(storage),
        )
        for t, storage in zip(tensors, storages, strict=True)
    ]


def contents(storage):
    # Going through a copy, because numpy() would mark the storage as borrowed.
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return hash(whole.to("cpu", copy=True).numpy().tobytes())
