"""Tests that `micro_batches` and `clip_grad_norm_` train alike on any number of ranks."""

import contextlib
import copy
import gc
import hashlib
import io
import math
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpoints
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import accel
from accel.parallel import clip_grad_norm_, micro_batches
from accel.testing.conformance import reference
from support.accelerators import NCCL, needs_gpu
from support.ranks import gathered, on
from support.tensors import draw, here

pytestmark = pytest.mark.slow

COUNT, STEPS = 24, 50 if "TESTS_FULL" in os.environ else 2
WRAPPERS = "plain", "DDP", "FSDP2"


class Transformer(nn.Module):
    """It has dropout, tied weights, a frozen parameter, and two that are seldom or never used."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(23, 16), nn.Linear(16, 23)
        self.layer = nn.TransformerEncoderLayer(16, 2, 40, dropout=0.1, batch_first=True)
        self.head.weight = self.embedding.weight
        self.seldom, self.never = nn.Parameter(torch.ones(16)), nn.Parameter(torch.ones(3))
        self.layer.norm1.bias.requires_grad_(False)

    def forward(self, tokens):
        x = self.layer(self.embedding(tokens[:, :-1]))
        logits = self.head(x * self.seldom if tokens[0, 0] < 3 else x)
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def build(wrapper, group, **options):
    torch.manual_seed(0)
    model = Transformer()
    if wrapper == "DDP":
        return DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
    if wrapper == "FSDP2":
        mesh = DeviceMesh.from_group(group, torch.get_default_device().type)
        for module in (model.layer, model):
            fully_shard(module, mesh=mesh, **options)
    return model


def batch_for(step, count=COUNT):
    generator = torch.Generator().manual_seed(step)
    return here(torch.randint(23, (count, 2, 6), generator=generator, device="cpu"))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def digest(tensors):
    return hashlib.sha256(b"".join(reference.raw(whole(t.detach())) for t in tensors)).hexdigest()


def train(model, optimizer, group, steps, casts=False):
    """Returns the bits of each step's loss and norm."""
    found = []
    for number in steps:
        optimizer.zero_grad()
        with micro_batches(model, COUNT, seed=number, group=group) as step:
            for index in step:
                with torch.autocast(torch.get_default_device().type, torch.bfloat16, casts):
                    loss = model(batch_for(number)[index])
                step.backward(loss)
        found += step.loss, clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return found


def hash_after_training(wrapper, group, casts):
    model = build(wrapper, group)
    figures = train(model, torch.optim.AdamW(model.parameters()), group, range(STEPS), casts)
    assert figures[1] > 0.5
    return digest(model.parameters()), digest(figures)


def groups_of(*sizes):
    """Returns this rank's groups. They start at alternate ends of the job, to share the work."""
    ranks = range(dist.get_world_size())
    made = [
        dist.new_group(ranks[-size:] if at % 2 else ranks[:size]) for at, size in enumerate(sizes)
    ]
    return [group for group in made if group is not dist.GroupMember.NON_GROUP_MEMBER]


def assert_one_result(mine, runs):
    results = [each for theirs in gathered(mine) for each in theirs]
    assert (len(results), len(set(results))) == (runs, 1)
    print(results[0][0])


@pytest.mark.distributed(8, timeout=1800)
@on("shm")
@pytest.mark.parametrize("casts", [False, True], ids=["float32", "autocast"])
def test_the_weights_do_not_depend_on_the_ranks_or_the_wrapper(rank, casts):
    sizes = {"plain": (2,), "DDP": (1, 2, 3, 5, 6, 8), "FSDP2": (1, 2, 3, 4, 6)}
    mine = [
        hash_after_training(w, group, casts) for w in WRAPPERS for group in groups_of(*sizes[w])
    ]
    assert_one_result(mine, sum(map(sum, sizes.values())))


@needs_gpu
@pytest.mark.distributed(3, timeout=600)
@on("nccl")
@pytest.mark.parametrize("casts", [False, True], ids=["float32", "autocast"])
def test_nor_do_they_on_a_gpu(rank, casts, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    groups = groups_of(1, 2, 3)
    assert_one_result([hash_after_training(w, g, casts) for w in WRAPPERS[1:] for g in groups], 12)


@pytest.mark.distributed(4, timeout=600)
@on("shm")
@pytest.mark.parametrize("wrapper", WRAPPERS[1:])
def test_a_run_that_is_saved_on_four_ranks_resumes_on_three(rank, wrapper):
    model, (fewer,) = build(wrapper, dist.group.WORLD), groups_of(3) or [None]
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, None, range(STEPS // 2))
    options = checkpoints.StateDictOptions(full_state_dict=True, strict=False)
    torch.save(checkpoints.get_state_dict(model, optimizer, options=options), file := io.BytesIO())
    train(model, optimizer, None, range(STEPS // 2, STEPS))
    right = digest(model.parameters())
    if fewer is not None:
        model, (weights, moments) = build(wrapper, fewer), torch.load(io.BytesIO(file.getvalue()))
        optimizer = torch.optim.AdamW(model.parameters())
        checkpoints.set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options
        )
        train(model, optimizer, None, range(STEPS // 2, STEPS))
        assert digest(model.parameters()) == right


@pytest.mark.distributed(3)
@on("shm")
def test_torchs_own_accumulation_does_depend_on_them(rank):
    found = []
    for group in groups_of(1, 3):
        model, indices = build("DDP", group).eval(), range(COUNT)[group.rank() :: group.size()]
        for index in indices:
            with contextlib.nullcontext() if index == indices[-1] else model.no_sync():
                (model(batch_for(0)[index]) / len(indices)).backward()
        found.append(digest(p.grad for p in model.parameters() if p.grad is not None))
    assert len({each for theirs in gathered(found) for each in theirs}) == 2


@pytest.mark.distributed(3)
@on("shm", NCCL)
@pytest.mark.parametrize(
    ("wrapper", "count", "dtype"),
    [("plain", 2, torch.bfloat16), ("DDP", 7, torch.float64), ("FSDP2", 9, torch.bfloat16)],
)
def test_gradients_are_the_references_and_nearly_torchs(rank, wrapper, count, dtype):
    torch.use_deterministic_algorithms(True, warn_only=True)
    alone, batch = build("plain", None).to(dtype).eval(), batch_for(1, count)
    weights = [weight for weight in alone.parameters() if weight.requires_grad]
    if wrapper == "FSDP2":  # its parameters stay float32, and so does the mean
        model = build(wrapper, dist.group.WORLD, mp_policy=MixedPrecisionPolicy(dtype)).eval()
    else:
        model = copy.deepcopy(alone)
        model = DistributedDataParallel(model) if wrapper == "DDP" else model
    ours = [weight for weight in model.parameters() if weight.requires_grad]
    ours[0].grad = torch.ones_like(ours[0])
    with micro_batches(model, count) as step:
        for index in step:
            step.backward(model(batch[index]).double())

    losses = [alone(tokens).double() for tokens in batch]
    reference.assert_same_bits(
        step.loss.cpu().view(1),
        reference.reduce([x.detach().cpu().view(1) for x in losses], "mean"),
    )
    each = [
        torch.autograd.grad(x, weights, retain_graph=True, materialize_grads=True) for x in losses
    ]
    (sum(losses) / count).backward()
    for place, (mine, theirs) in enumerate(zip(ours, weights, strict=True)):
        if theirs.grad is None and place:
            assert mine.grad is None
            continue
        right = reference.reduce([g[place].cpu().flatten().to(mine.dtype) for g in each], "mean")
        found = whole(mine.grad).cpu().flatten()
        reference.assert_same_bits(found, right + 1 if place == 0 else right)
        if place:
            error = (found - theirs.grad.cpu().flatten()).norm() / found.norm()
            assert error < 4 * torch.finfo(dtype).eps


@pytest.mark.distributed(2)
@on("shm", "gpu-double")
def test_draws_follow_the_seed_and_the_index_and_leave_no_trace(rank):
    def draws(seed, group=None):
        found, model = {}, nn.Linear(1, 1)
        torch.manual_seed(0 if group else rank)
        random.seed(0)
        with micro_batches(model, 3, seed=seed, group=group) as step:
            for index in step:
                found[index] = torch.rand((), device="cpu").item(), random.random()
                step.backward(model.bias.sum())
        assert random.random() == random.Random(0).random()
        return found

    alone = dist.new_subgroups(1)[0]
    for seed in (5, None):
        right = draws(seed, alone)
        assert draws(seed).items() <= right.items()
        assert len({*right.values(), *draws(6, alone).values()}) == 6


def test_sparse_complex_and_strided_gradients():
    model = nn.ModuleList([nn.Embedding(5, 2, sparse=True), nn.Conv2d(2, 3, 2, dtype=torch.cfloat)])
    model.to(memory_format=torch.channels_last)
    twin, (x,) = copy.deepcopy(model), draw(0, (3, 2, 2, 2))

    def loss_of(model, index):
        return model[0](torch.tensor([index])).sum() * model[1](x[index].cfloat()).abs().sum()

    with micro_batches(model, 3) as step:
        for index in step:
            step.backward(loss_of(model, index))
    (sum(loss_of(twin, index) for index in range(3)) / 3).backward()
    for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad.to_dense())
        assert mine.grad.stride() == mine.stride()


@pytest.mark.parametrize("reenters", [False, True])
def test_a_gradient_is_added_as_it_comes_unless_an_inner_pass_may_add_to_it(reenters):
    def loss_of(index):
        x = inputs[index].clone().requires_grad_()
        x.register_hook(lambda _: pending.append(model.bias.grad is not None))
        return model(checkpoint(model, x * 3, use_reentrant=reenters)).square().sum()

    model, inputs, pending = nn.Linear(40, 40), draw(0, *[(3, 40)] * 4), []
    each = []
    for index in range(4):
        loss_of(index).backward()
        each.append(model.weight.grad)
        model.zero_grad()
    pending.clear()
    with micro_batches(model, 4) as step:
        for index in step:
            step.backward(loss_of(index))
    reference.assert_same_bits(model.weight.grad, reference.reduce(each, "mean"))
    assert pending == [reenters] * 4


@pytest.mark.parametrize("source", ["autograd", "an inner pass", "a hook"])
def test_the_memory_that_is_kept_between_steps_is_bounded_and_goes_with_the_model(source):
    def loss_of(model, x):
        if source != "a hook":
            return checkpoint(model, x, use_reentrant=source == "an inner pass").sum()
        x.register_hook(lambda _: setattr(model.weight, "grad", torch.ones(37, 37)))
        return x.sum()

    def sums_alive():
        return sum(
            type(each) is torch.Tensor and each.shape == (1369,) for each in gc.get_objects()
        )

    model, found = nn.Linear(37, 37), []
    for _ in range(3):
        with micro_batches(model, 16) as step:
            for _ in step:
                step.backward(loss_of(model, torch.ones(37, requires_grad=True)))
        model.zero_grad()
        del step
        found.append(sums_alive())
    del model
    gc.collect()
    assert (found, sums_alive()) == ([3 if source == "autograd" else 4] * 3, 0)


def test_a_parameters_hook_sees_the_other_gradients_and_one_may_be_frozen_midway():
    model, seen = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), []
    hook = model[0].bias.register_post_accumulate_grad_hook(
        lambda _: seen.append(model[1].bias.grad.item())
    )
    with micro_batches(model, 4) as step:
        for index in step:
            if index == 2:
                hook.remove()
            model[1].requires_grad_(index < 3)
            step.backward(model(torch.ones(1)))
    assert (seen, model[1].bias.grad.item()) == ([1, 1], 0.75)


def test_a_second_gradient_from_a_hooks_backward_pass_is_refused():
    model, x = nn.Linear(1, 1), torch.ones(1, requires_grad=True)
    x.register_hook(torch.enable_grad()(lambda _: model.bias.sum().backward()))

    def run():
        with micro_batches(model, 2) as step:
            for _ in step:
                step.backward(model(x * 2))

    with pytest.raises(accel.AccelError, match="a second gradient"):
        run()
    assert model.bias.grad is None


def leave(how, step, model, is_mine):
    for index in step:
        is_now = is_mine and index > 3
        if is_now and how == "break":
            break
        if is_now and how == "continue":
            continue
        loss = model(None if is_now and how == "forward" else batch_for(0)[index])
        if is_now and how == "raise":
            raise KeyError("no data")
        step.backward(loss)


@pytest.mark.distributed(3)
@on("shm")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_leaving_early_raises_on_all_and_changes_no_gradient(rank, wrapper):
    def gradients_of(model):
        model.zero_grad()
        with micro_batches(model, 9, seed=0) as step:
            leave(None, step, model, False)
        return digest(p.grad for p in model.parameters() if p.grad is not None)

    right = gradients_of(build("plain", None))
    for how, kind in {
        "break": accel.AccelError,
        "continue": accel.AccelError,
        "forward": TypeError,
        "raise": KeyError,
    }.items():
        model = build(wrapper, dist.group.WORLD)
        first, *others = model.parameters()
        first.grad = torch.ones_like(first)
        kind = kind if rank == 1 else accel.CollectiveMismatchError
        with pytest.raises(kind) as caught, micro_batches(model, 9) as step:
            leave(how, step, model, rank == 1)
        assert rank == 1 or caught.value.ranks == (1,)
        assert whole(first.grad).unique().tolist() == [1]
        assert [other.grad for other in others] == [None] * len(others)
        with pytest.raises(accel.AccelError, match="only once the block has ended"):
            step.loss  # noqa: B018
        if (
            wrapper == "FSDP2"
            and not hasattr(model, "reset_iter_state")
            and how in ("forward", "raise")
        ):
            with pytest.raises(accel.AccelError, match="build the model again"):
                gradients_of(model)
        else:
            assert gradients_of(model) == right


class Skippable(nn.Linear):
    def forward(self, x, skips=False):
        return x * 2 if skips else super().forward(x)


class Chain(nn.Sequential):
    def forward(self, x, index):
        return self[2](self[1](self[0](x), index % 2 == 0)).square().sum()


@pytest.mark.distributed(2)
@on("shm")
def test_fsdp2_with_a_unit_that_some_ranks_skip_and_a_break_on_plain_gloo(rank):
    def gradients_of(model, leaves=False):
        with micro_batches(model, 4) as step:
            for index in step:
                if leaves:
                    break
                step.backward(model(draw(index, (3, 4))[0], index))
        return digest(p.grad for p in model.parameters())

    torch.manual_seed(0)
    model = Chain(*(Skippable(4, 4) for _ in range(3)))
    right = gradients_of(copy.deepcopy(model))
    mesh = DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    with pytest.raises(accel.AccelError, match="left micro_batches after 0"):
        gradients_of(model, rank == 1)
    assert gradients_of(model) == right


@pytest.mark.distributed(3)
@on("shm")
def test_an_error_reaches_peers_that_are_in_an_inner_call(rank):
    def run(inner):
        with micro_batches(model, 3) as step:
            for _ in step:
                step.backward(model.bias.sum())
            if rank == 1:
                raise KeyError("no data")
            if rank == 0:
                inner()

    model = nn.Linear(1, 1)
    for inner in (lambda: accel.all_pairwise_sum([]), micro_batches(model, 1).__enter__):
        with pytest.raises(
            KeyError if rank == 1 else accel.CollectiveMismatchError, match="no data"
        ):
            run(inner)
        assert (accel.all_reduce(rank), model.bias.grad) == (3, None)


@pytest.mark.needs(torch="2.10")
def test_gradients_that_share_memory_or_have_their_own_dtype():
    kinds = torch.float32, torch.float32, torch.cfloat, torch.bfloat16
    a, b, c, narrow = model = nn.ParameterList(torch.ones(3, dtype=kind) for kind in kinds)
    narrow.grad_dtype = torch.float32
    with micro_batches(model, 6) as step:
        for index in step:
            loss = ((a.view(3, 1) + b.view(3, 1)) * torch.full((3, 1), index + 1.0)).sum()
            step.backward(loss + c.conj().real.sum() + narrow.sum())
    assert [each.grad.tolist() for each in model] == [[3.5] * 3] * 2 + [[1] * 3] * 2
    assert narrow.grad.dtype is torch.float32
    c.grad = c.grad.conj()
    assert clip_grad_norm_(c, torch.tensor(9.0)) == 3**0.5


@pytest.mark.distributed(3)
@on("shm")
def test_ddp_works_before_and_after_with_buffers_and_an_idle_rank(rank):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).eval()))
    (x,) = draw(rank, (4, 2))
    for _ in range(2):
        model(x).square().sum().backward()
        with micro_batches(model, 2) as step:
            for _ in step:
                step.backward(model(x).square().sum())
        assert len(set(gathered(digest(p.grad for p in model.parameters())))) == 1


@pytest.mark.distributed(2)
@on("shm")
def test_bad_calls(rank):
    def enter(model, count, **options):
        with micro_batches(model, count, **options) as step:
            for _ in step:
                step.backward(torch.ones(2))

    model = nn.Linear(2, 2)
    for given, options, words in (
        ((model, 2 + rank), {}, "count: rank 0: 2; rank 1: 3"),
        ((model, 2), {"seed": rank}, "seed"),
        ((nn.Linear(2, 2 + rank), 2), {}, "parameters"),
        ((model, rank), {}, "count must be from 1"),
        ((nn.ReLU(), 2), {}, "no parameter"),
        ((build("FSDP2", dist.group.WORLD), 3), {}, "2 ranks must divide the count"),
        ((model, 2), {}, "one floating-point value"),
    ):
        with pytest.raises((accel.CollectiveMismatchError, ValueError, TypeError), match=words):
            enter(*given, **options)


@pytest.mark.distributed(2, fresh=True)
@on("shm")
def test_what_breaks_the_promise_is_warned_of(rank):
    torch.set_num_threads(1 + rank)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    with mock.patch("accel.base.log.warn_once") as warn:
        with micro_batches(model, 2) as step:
            for _ in step:
                step.backward(model(torch.rand(3, 2)).sum())
        torch.optim.AdamW(model.parameters(), fused=True).step()
    found = [call.args[0].split(",")[0] for call in warn.mock_calls]
    assert (
        found
        == [
            "the ranks have different numbers of threads",
            "'1.num_batches_tracked' changes with this rank's micro-batches",
            "a fused optimizer rounds by the shards' sizes",
        ][rank:]
    )


@pytest.mark.distributed(3)
@on("shm", NCCL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_norm_is_right_and_the_same_for_shards(rank, dtype):
    mesh = DeviceMesh.from_group(dist.group.WORLD, torch.get_default_device().type)

    def clipped(gradients, limit, shards):
        found = [
            distribute_tensor(here(g), mesh, [Shard(0)]) if shards else here(g) for g in gradients
        ]
        weights = [mock.Mock(grad=each) for each in (*found, None)]
        return clip_grad_norm_(weights, limit), [whole(each).cpu() for each in found]

    for size in (1, 1e-25, 1e25, 0):
        gradients = [(t * size).to(dtype) for t in draw(0, (300_001,), (2, 7), (5, 3), (0, 2))]
        gradients[1] *= 300
        right = math.hypot(*(g.double().norm().item() for g in gradients))
        (norm, found), (other, shards) = (clipped(gradients, 2, each) for each in (False, True))
        assert digest([norm, *found]) == digest([other, *shards])
        assert norm.item() == pytest.approx(right, rel=1e-6, abs=0)
        factor = min(1, 2 / (right + 1e-6))
        torch.testing.assert_close(
            found[0].double(), gradients[0].double() * factor, rtol=0.01, atol=0
        )
    for value in (math.inf, math.nan):
        gradients[2][4, 0] = value
        assert str(clipped(gradients, 2, True)[0].item()) == str(value)
    with pytest.raises(ValueError, match="max_norm"):
        clip_grad_norm_([], math.nan)
