"""Checksums of tensors are stored with a save, so they must stay the CRC of all the bytes."""

import mmap
import zlib

import pytest
import torch

from lightning_envs.resilience import plain


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3), (512, 512), (1000, 777)])
def test_of_all_bytes_in_order(shape):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for each in (tensor, tensor.t()):
        assert plain.checksum(each, 7) == zlib.crc32(each.numpy().tobytes(), 7)


@pytest.mark.parametrize("size", [2**31, pytest.param(2**32 + 8, marks=pytest.mark.slow)])
def test_of_more_bytes_than_a_c_int_counts(size):
    # Pages that are only read take no memory.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory[-1] = 1
    assert plain.checksum(torch.frombuffer(memory, dtype=torch.uint8)) == zlib.crc32(memory)
