"""Tests `all_pairwise_sum`, and the subtrees from which it is made."""

import itertools
import random
from unittest import mock

import pytest
import torch

import accel
from accel.collectives import api
from accel.tensors import dtypes
from accel.tensors.subtrees import Subtrees, spans_of
from accel.testing.conformance import reference
from support.accelerators import NCCL
from support.ranks import on
from support.tensors import here


def by_levels(items):
    """Writes the canonical tree as the manual describes it."""
    while len(items) > 1:
        items = [
            tuple(items[at : at + 2]) if at + 1 < len(items) else items[at]
            for at in range(0, len(items), 2)
        ]
    return items[0]


def test_any_run_joins_into_the_canonical_tree_with_few_sums():
    for count in range(1, 27):
        for start, stop in itertools.combinations_with_replacement(range(count + 1), 2):
            whole = Subtrees(count, lambda *pair: pair)
            for run in (range(start), range(start, stop), range(stop, count)):
                own = Subtrees(count, lambda *pair: pair)
                for item in run:
                    own.add(range(item, item + 1), item)
                    assert len(own.sums) <= len(run).bit_length() * (2 if run.start else 1)
                assert own.spans == spans_of(run, count)
                for span, value in zip(own.spans, own.sums, strict=True):
                    whole.add(span, value)
            assert whole.sums == [by_levels(list(range(count)))]


@pytest.mark.distributed(3)
@on("shm", "gloo", "gpu-double", NCCL)
def test_any_spread_gives_the_sum_of_one_list(rank, monkeypatch):
    monkeypatch.setattr("accel.collectives.subtrees._PIECE_BYTES", {True: 50_000, False: 50_000})
    draws = random.Random(0)
    spreads = [(0, 0, 1), (5, 0, 0), (4, 4, 3), (3, 3, 3), (1, 2, 4), (0, 7, 6), (2, 2, 2)]
    for seed, dtype in enumerate([*[torch.float32] * 6, *dtypes.ALL]):
        lengths, shape = spreads[seed % 7], draws.choice([(), (0, 2), (3, 5), (40_001,)])
        items = reference.random_tensors(seed, sum(lengths), torch.Size(shape).numel(), dtype)
        mine = [here(item).view(shape) for item in items[sum(lengths[:rank]) :][: lengths[rank]]]
        before = [reference.raw(item) for item in mine]
        found = accel.all_pairwise_sum(iter(mine))
        assert (found.shape, found.device.type) == (shape, torch.get_default_device().type)
        reference.assert_same_bits(found.flatten(), reference.reduce(items))
        assert [reference.raw(item) for item in mine] == before


@pytest.mark.distributed(3)
@on("shm")
def test_an_even_split_by_a_power_of_two_is_one_all_reduce(rank):
    with (
        mock.patch.object(api, "all_reduce_", wraps=api.all_reduce_) as reduce,
        mock.patch("accel.collectives.subtrees._swap") as swap,
    ):
        assert accel.all_pairwise_sum([torch.full((), rank + 1.0)] * 4) == 24
    assert (reduce.call_count, swap.call_count) == (1, 0)


@pytest.mark.distributed(3)
@on("shm")
def test_what_is_wrong_on_one_rank_raises_on_all(rank):
    x = torch.ones(2, 3)
    for odd, words in (([x.double()], "dtype: .*rank 1: float64"), ([x.T], r"shape: .*\[3, 2\]")):
        with pytest.raises(accel.CollectiveMismatchError, match=words) as caught:
            accel.all_pairwise_sum(odd if rank == 1 else [x])
        assert caught.value.ranks == (1,)
    for bad, words in (([x, 1], "item 1 is int"), ([x.clone().requires_grad_()], "no gradient")):
        kind = (TypeError, ValueError) if rank == 2 else accel.CollectiveMismatchError
        with pytest.raises(kind, match=words):
            accel.all_pairwise_sum(bad if rank == 2 else [])
    with pytest.raises(ValueError, match="at least one tensor"):
        accel.all_pairwise_sum([])
    assert accel.all_pairwise_sum([x] * rank).unique().tolist() == [3]
