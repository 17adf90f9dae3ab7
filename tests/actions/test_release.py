"""release()."""

import copy
import io
import pickle

import pytest
import simulated
import torch
from shells import MiB

import reclaim

TRAINED = """
model = watch(nn.Linear(1024, 1024).to(DEVICE))
opt = torch.optim.AdamW(model.parameters())
data = torch.ones(256, 1024, device=DEVICE)
loss = model(data).square().mean()
loss.backward()
opt.step()
"""


def test_frees_a_model_whoever_holds_it(book, device):
    book.run(TRAINED + "watch(model.weight.grad), watch(opt.state[model.weight]['exp_avg']);")
    predicted = reclaim.release("model", dry_run=True)
    assert book.alive() == 4 and "model" in book
    report = reclaim.release("model")
    assert book.alive() == 0 and "model" not in book and book["data.sum().item()"] == 256 * 1024
    assert report.affected == predicted.affected == ["opt", "loss"]
    assert {(item.name, item.device): item.bytes // MiB for item in report.dropped}[
        "model", device
    ] == 16
    torch.save(book["opt.state_dict()"], io.BytesIO())


USES = {
    "sum": lambda w: w.sum(),
    "matmul": lambda w: torch.ones(1, 1024) @ w,
    "cat": lambda w: torch.cat([torch.ones(1, 1024), w]),
    "index": lambda w: w[0],
    "shape": lambda w: w.shape,
    "data": lambda w: w.data,
    "numpy": lambda w: w.numpy(),
    "iterate": list,
    "copy into": lambda w: torch.ones(1024, 1024).copy_(w),
    "tensor": torch.tensor,
    "constructor": torch.FloatTensor,
    "parameter": torch.nn.Parameter,
    "pickle": pickle.dumps,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "save": lambda w: torch.save({"w": w}, io.BytesIO()),
}


def test_every_use_of_a_released_tensor_raises_and_names_the_release(book):
    book.run(TRAINED + "registry = [model]")
    reclaim.release("model")
    for use in USES.values():
        with pytest.raises(reclaim.ReclaimError, match="releasing model"):
            use(book["registry[0].weight"])
    assert "freed by releasing model" in repr(book["opt.param_groups"])


KEPT = {
    "a state dict": ("model.state_dict()", "kept['weight']"),
    "a state dict inside an object": ("NS(best=model.state_dict())", "kept.best['weight']"),
    "the weight itself": ("model.weight", "kept"),
    "a list of the parameters": ("list(model.parameters())", "kept[0]"),
    "a slice with a graph": ("model.weight[3:]", "kept"),
    "a detached row": ("model.weight.detach()[-1]", "kept"),
    "a closure's view": ("(lambda w: lambda: w)(model.weight.data.T)", "kept()"),
    "another module's attribute": ("nn.Identity()\nkept.table = model.weight.data", "kept.table"),
    "a gradient": ("NS(grads=[model.weight.grad])", "kept.grads[0]"),
    "an optimizer's state dict": ("opt.state_dict()", "kept['state'][0]['exp_avg']"),
}


@pytest.mark.parametrize("kind", KEPT)
def test_what_another_variable_holds_as_data_is_spared(book, device, kind):
    source, tensor = KEPT[kind]
    book.run(TRAINED + f"from types import SimpleNamespace as NS\nkept = {source}")
    book.watch(book[tensor])
    expected = book[tensor].detach().cpu().clone()
    report = reclaim.release("model")
    assert torch.equal(book[tensor].detach().cpu(), expected)
    assert {item.name for item in report.skipped} == {
        "its values are kept by kept; %vram release kept frees them"
    }
    reclaim.release("kept", "opt", "loss")
    assert book.alive() == 0


def test_a_models_holders_lose_it_although_its_values_are_kept(book, device):
    book.run(TRAINED + "import types\ntrainer = types.SimpleNamespace(model=model)")
    book.run("best = model.state_dict()\nwatch(model.weight.grad);")
    report = reclaim.release("model")
    assert report.affected == ["opt", "loss", "trainer"] and book.alive() == 2
    book.run("trainer.model(data)", raises="ReclaimError")
    book.run("nn.Linear(1024, 1024).load_state_dict(best)")
    book.run(report.next)
    assert book.alive() == 0 and "trainer" in book


def test_the_tensor_given_to_an_embedding_is_spared(book, device):
    book.run("vectors = block().view(-1, 64)\nmodel = nn.Embedding.from_pretrained(vectors)")
    reclaim.release("model")
    assert book["vectors.mean()"] == 1


def test_parameter_groups_hold_the_model_and_not_its_values(book):
    book.run("model = watch(nn.Linear(999, 999))\ngroups = [{'params': [*model.parameters()]}]")
    book.run("opt = torch.optim.SGD(groups)")
    assert reclaim.release("model").skipped == [] and book.alive() == 0


def test_a_functions_own_state_dict_is_spared(book):
    book.run("""
        def fit():
            model = nn.Linear(999, 999)
            best = model.state_dict()
            reclaim.release(model)
            return best["weight"].shape
        assert fit() == (999, 999)
    """)


@pytest.mark.saved_tensors
def test_a_pending_backward_raises_and_does_not_compute_from_nothing(book, device):
    book.run(TRAINED + "x = data.clone().requires_grad_()\npending = model(x).sum()")
    reclaim.release("model")
    assert book.alive() == 0
    book.run("pending.backward()", raises="RuntimeError")
    assert book["x.grad"] is None


def test_an_unknown_name_changes_nothing(book):
    book.run("model, optimizer = block(), block()")
    with pytest.raises(NameError, match="Did you mean optimizer"):
        reclaim.release("model", "optimiser")
    assert book.alive() == 2 and "model" in book


@pytest.mark.parametrize("value", ["3", "{'a': [1]}"])
def test_says_when_the_target_holds_nothing(book, value):
    book.run(f"count = {value}")
    assert "count holds no tensors or arrays" in reclaim.release("count").notes


def test_a_value_that_variables_share_by_chance_deletes_none_of_them(book):
    book.run("model = best = None\nepoch = 0\nshape = rest = ()")
    for name in ("model", "epoch"):
        book.run(f"reclaim.release({name})", raises="TypeError")
    book.run("reclaim.release(shape)")
    assert all(name in book for name in ("model", "best", "epoch", "shape", "rest"))


@pytest.mark.parametrize(
    "cell",
    [
        "def fold():\n    model = block()\n    reclaim.release('model')\nfold()",
        "exec('reclaim.release(\"model\")', {'model': block(), 'reclaim': reclaim})",
    ],
)
def test_a_name_means_the_callers_own_variable_first(book, cell):
    book.run("model = block()")
    book.run(cell)
    assert book.alive() == 1 and book["model.sum()"] == 1 << 20


@pytest.mark.parametrize(
    "cell",
    [
        "with torch.inference_mode():\n    part, other = block().split([800_000, 248_576])",
        "other = block()\npart = other[:20_000].unfold(0, 100, 1)",
        "other = block()\npart = other[::2]",
        "other = block()\npart = nn.CrossEntropyLoss(weight=other)",
    ],
)
def test_what_the_target_only_overlaps_or_was_lent_survives(book, cell):
    book.run(cell)
    assert reclaim.release("part").affected == [] and book["other.mean()"] == 1


def test_a_wrapper_goes_with_its_model_but_does_not_take_it(book):
    book.run("model = nn.Linear(999, 999, bias=False)\nmodel.register_buffer('table', block())")
    book.run("fast, also = map(torch.compile, [watch(model)] * 2)")
    assert reclaim.release("fast").next == "%vram release model also" and book.alive() == 2
    assert reclaim.release("model").affected == ["also"] and book.alive() == 0


def test_weights_that_are_slices_of_one_mapped_file(book):
    book.run("""
        from safetensors.torch import load_file, save_file
        save_file({f"w{n}": torch.ones(1 << 18) for n in range(8)}, "weights.safetensors")
        model = watch(nn.ParameterDict(load_file("weights.safetensors")))
        registry = [model]
    """)
    held = reclaim.holders("model").holders[0]
    assert (held.device, held.bytes) == ("disk", 8 * MiB)
    assert reclaim.release("model").skipped == [] and book.alive() == 0


@pytest.mark.saved_tensors
def test_a_model_that_keeps_its_checkpointed_output_goes_whole(book, device):
    book.run("""
        from torch.utils.checkpoint import checkpoint
        model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()).to(DEVICE)
        model.out = watch(checkpoint(model, block().view(-1, 1024), use_reentrant=False))
    """)
    reclaim.free_all()
    report = reclaim.release("model")
    assert (
        book.alive() == 0
        and sum(item.bytes for item in report.dropped if "cache" not in item.name) // MiB == 12
    )


@pytest.mark.parametrize("target", ["block()", "{'k': [block(), watch(nn.Linear(9, 9))]}"])
def test_the_object_itself_is_freed_before_the_call_returns(target):
    # In a process of its own, as pytest-xdist has a thread that could be using the object.
    simulated.run(f"""
        from shells import Book
        with Book() as book:
            book.run("thing = alias = {target}")
            book.run("report = reclaim.release(thing)")
            assert book.alive() == 0 and book["report.skipped"] == [] and "alias" not in book
            assert book["report.dropped[0].bytes"] >= 4 * MiB
    """)


def test_a_slice_does_not_take_its_tensor_with_it(book, device):
    book.run("data = block()\nrow = data[:1000]")
    report = reclaim.release("row")
    assert book["data.sum().item()"] == 1 << 20 and report.next == "%vram release data"


@pytest.mark.parametrize(
    "other",
    [
        "other = nn.Sequential(model[0], nn.Linear(2, 2))",
        "other = model[0]",
        "other = nn.Sequential(*list(model)[:1])",
    ],
)
def test_spares_what_another_model_shares_and_says_how_to_free_it(book, device, other):
    book.run("model = watch(nn.Sequential(*[nn.Linear(999, 999, False) for _ in 'ab']).to(DEVICE))")
    book.run(other)
    report = reclaim.release("model")
    assert book.alive() == 1 and book["next(other.parameters()).shape"] == (999, 999)
    assert [item.name for item in report.skipped] == ["other shares it"]
    book.run(report.next)
    assert book.alive() == 0


def test_an_optimizer_gives_up_its_state_but_not_the_parameters(book, device):
    book.run(TRAINED + "schedule = torch.optim.lr_scheduler.StepLR(opt, 1)")
    book.run("watch(opt.state[model.weight]['exp_avg']);")
    reclaim.release("opt")
    assert book.alive() == 2 and book["model(data).shape"] == (256, 1024)


BORROWERS = {
    "borrower = weights.numpy()": "kept by borrower",
    "borrower = weights[:2].numpy()": "kept by borrower",
    "borrower = torch.utils.dlpack.to_dlpack(weights)": "native code holds",
    "borrower = torch.utils.dlpack.from_dlpack(weights)": "shares its address",
    "view = torch._neg_view(weights)\nborrower = weights.__dlpack__()": "kept by view",
    "borrower = weights.untyped_storage()": "holds the storage itself",
    "borrower = torch.futures.Future()\nborrower.set_result(weights)": "cannot be inspected",
}


@pytest.mark.parametrize("borrow", BORROWERS)
def test_a_borrowed_storage_is_skipped_with_the_reason(book, borrow):
    book.run("model = nn.Module()\nmodel.weight = nn.Parameter(block(), False)\nregistry = [model]")
    book.run(borrow.replace("weights", "model.weight"))
    report = reclaim.release("model")
    assert BORROWERS[borrow] in report.skipped[0].name
    assert book["registry[0].weight.sum().item()"] == 1 << 20
