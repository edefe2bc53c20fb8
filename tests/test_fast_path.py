"""What lets the step compile and stay off the host. All but the CUDA tests run without a GPU."""

from dataclasses import replace

import pytest
import torch
from functorch.compile import make_boxed_func
from helpers import learner, random_batch, spy
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import train
from rtdetr import SPECS
from rtdetr.assign import assign

SHALLOW = replace(SPECS["nano"], layers=1)
# With ssrt, these reach every line of the step.
EVERYTHING = dict.fromkeys(["mask", "aqt", "strong", "early_fake", "dense", "mal", "weak_strong"], True)
QUOTA = {"quota": 1.0}  # in place of the open gates


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def one_step(compile, device="cpu", **settings):
    """The loss and the gradients, which the update leaves in place."""
    model, optimizer = learner(device=device, spec=SHALLOW, compile=compile, clip=1e9, **settings)
    step, batch = train.make_step(model, optimizer), random_batch(device=device)
    torch.manual_seed(1)
    stats, _ = step(batch, 0)
    assert stats["loss_target"] > 0 and stats["sound"]
    return stats["loss"].item(), gradients(model)


def use_backend(monkeypatch, backend):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))


def test_one_graph_a_phase_whatever_the_boxes(monkeypatch):
    graphs = []
    use_backend(monkeypatch, lambda graph, inputs: graphs.append(graph) or graph)  # fullgraph refuses any break
    step = train.make_step(*learner(spec=SHALLOW, compile=True, burn_in=3, **EVERYTHING, **QUOTA))
    for number, counts in enumerate([(3, 1), (0, 0), (8, 8)] * 2):
        step(random_batch(counts, adapting=number >= 3, early_fake=True), number)
        assert len(graphs) == (1 if number < 3 else 2)


def test_compiled_and_eager_agree(monkeypatch):
    """Through tracing and its derived backward pass. Generated kernels take minutes: see the `slow` test."""
    use_backend(monkeypatch, aot_autograd(fw_compiler=lambda graph, inputs: make_boxed_func(graph)))
    torch.testing.assert_close(one_step(True, **EVERYTHING), one_step(False, **EVERYTHING), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("adapting", [False, True])
def test_only_the_assignment_reads_values(monkeypatch, adapting):
    """Fake tensors have no values, so any read of one on the host raises."""
    visits = []

    def visit(cost, mask):
        visits.append(cost.shape)
        return mask.long().expand(len(cost), -1, -1)

    monkeypatch.setattr(train, "assign", visit)
    model, optimizer = learner(spec=SHALLOW, **EVERYTHING, **QUOTA)
    step, batch = train.make_step(model, optimizer), random_batch(adapting=adapting, early_fake=True)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        batch = torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, batch)
        stats, _ = step(batch, 0)
        with pytest.raises(RuntimeError):
            stats["loss"].item()
    assert len(visits) == 1


def test_no_operation_reads_values_behind_our_back():
    """Some operations, one_hot for one, check their input on the host unless it is fake."""
    reads = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output} & set(function.tags) or "nonzero" in function.__name__:
                reads.append(function)
            return function(*args, **kwargs or {})

    step, batch = train.make_step(*learner(spec=SHALLOW, **EVERYTHING, **QUOTA)), random_batch()
    with Spy():
        step(batch, 0)
    assert reads == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_bfloat16_follows_float32(device, monkeypatch):
    """Rounding reorders the selected tokens of an untrained model, so the two agree only broadly."""
    results, inside = [], spy(monkeypatch, "detection_loss", "assign")
    for bfloat16 in (False, True):
        monkeypatch.setattr(train, "has_bfloat16", lambda device, answer=bfloat16: answer)
        model, optimizer = learner("source", device, batch_size=8, clip=1e9)
        stats, _ = train.make_step(model, optimizer)(random_batch((4,) * 8, False, device), 0)
        out, cost = inside["detection_loss"].args[0], inside["assign"].args[0]
        assert out.boxes.dtype == out.logits.dtype == cost.dtype == torch.float32
        results.append((stats["loss"].item(), gradients(model)))
    assert results[0][0] != results[1][0]
    assert results[0][0] == pytest.approx(results[1][0], rel=0.02)
    assert torch.cosine_similarity(results[0][1], results[1][1], 0) > 0.8


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_generated_kernels_agree_with_eager(device):
    with torch._inductor.config.patch(fallback_random=True), torch.backends.cudnn.flags(True, allow_tf32=False):
        (loss, gradient), (eager_loss, eager_gradient) = (one_step(c, device, **EVERYTHING) for c in (True, False))
    assert loss == pytest.approx(eager_loss, rel=1e-3)
    assert torch.cosine_similarity(gradient, eager_gradient, 0) > 0.999


@pytest.mark.cuda
def test_cuda_waits_only_for_the_assignment(monkeypatch):
    def allowed(cost, mask):
        torch.cuda.set_sync_debug_mode("default")
        match = assign(cost, mask)
        torch.cuda.set_sync_debug_mode(mode)
        return match

    monkeypatch.setattr(train, "assign", allowed)
    step, batch = train.make_step(*learner(device="cuda", **EVERYTHING)), random_batch(device="cuda")
    try:
        for number, mode in enumerate(["default", "error"]):
            torch.cuda.set_sync_debug_mode(mode)
            stats, _ = step(batch, number)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stats["sound"]


@pytest.mark.cuda
def test_cuda_graphs_follow_the_ordinary_step(capsys):
    losses = []
    for graphs in (False, True):
        step = train.make_step(*learner(device="cuda", spec=SHALLOW, cuda_graphs=graphs, lr=1e-5, **EVERYTHING))
        batches = ((torch.manual_seed(n), random_batch((n, 8 - n), device="cuda"))[1] for n in range(6))
        losses.append([step(batch, n)[0]["loss"].item() for n, batch in enumerate(batches)])
    assert losses[0] == pytest.approx(losses[1], rel=0.02) and "without CUDA graphs" not in capsys.readouterr().out
