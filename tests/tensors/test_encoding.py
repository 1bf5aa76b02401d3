"""Tests how the lossy codecs encode one block of values."""

import pytest
import torch

from accel.tensors import codecs


def test_the_scale_is_the_same_from_a_division_that_is_4_ulps_off():
    steps = 1 + torch.arange(128) / 128
    nearby = (1 / steps).view(torch.int32)[:, None] + torch.arange(-4, 5)
    assert ((nearby + 0x400) >> 11).diff().count_nonzero() == 0


def test_the_widest_and_narrowest_blocks():
    values = torch.zeros(4, 64)
    values[:, 0] = torch.tensor([8e37, 3e38, 2e-38, 1e-45])
    values[:2, 1] = -values[:2, 0]
    decoded = codecs.decode(codecs.encode(values, 8), 8).view(4, 64)
    assert decoded.isnan().sum(1).tolist() == [0, 64, 0, 0]
    assert decoded[0, :2].tolist() == pytest.approx([8e37, -8e37], rel=0.01)
    assert ((decoded - values)[2:].abs() <= 2.0**-127).all()
