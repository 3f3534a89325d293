"""ChaCha20 (RFC 8439) in torch operations, so that a GPU can make its own cryptographic noise."""

import struct

import torch
from torch import Tensor

WORDS_PER_BLOCK = 16
_CONSTANT = b"expand 32-byte k"


def keystream(key: bytes, blocks: int, device: torch.device, *, nonce: bytes = bytes(12), first: int = 0) -> Tensor:
    """Blocks `first`, `first` + 1, ... of the stream, as a `blocks` × 16 tensor of 32-bit words."""
    start = torch.empty(WORDS_PER_BLOCK, blocks, dtype=torch.int32, device=device)
    words = struct.unpack("<16i", _CONSTANT + key + struct.pack("<I", first) + nonce)
    for row, word in zip(start, words, strict=True):
        row.fill_(word)  # a scalar is a kernel's argument, whereas copying a tensor over would wait for the device
    start[12] += torch.arange(blocks, dtype=torch.int32, device=device)

    a, b, c, d = start.clone().split(4)  # the rows of the 4 × 4 state, so one call mixes all four columns
    for turn in (1, -1) * 10:  # turning the rows lines the diagonals up as columns, and turning back undoes it
        _quarter_round_(a, b, c, d)
        b, c, d = b.roll(-turn, 0), c.roll(2, 0), d.roll(turn, 0)
    return start.add_(torch.cat([a, b, c, d])).T.contiguous()


def standard_normal(key: bytes, count: int, device: torch.device) -> Tensor:
    """`count` float64 draws from N(0, 1), each made of 64 bits of the stream."""
    per_block = WORDS_PER_BLOCK // 2
    return to_normal(keystream(key, -(-count // per_block), device).view(-1).view(torch.int64)[:count])


def to_normal(bits: Tensor) -> Tensor:
    """Map uniform int64 values to N(0, 1): one bit is the sign, and 63 pick a tail probability below ½.

    Working from the tail keeps float64's fine steps near 0, so both sides reach 9.1 standard deviations.
    """
    tail = (bits & (2**63 - 1)).double().add_(0.5).mul_(2.0**-64)
    size: Tensor = torch.special.ndtri(tail)
    return size.copysign_(bits)


def _quarter_round_(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> None:
    for total, term, mixed, shift in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
        total += term  # int32 wraps around, as the cipher's unsigned words do
        mixed ^= total
        carried = (mixed >> (32 - shift)).bitwise_and_((1 << shift) - 1)  # >> copies the sign bit; mask it off
        mixed.bitwise_left_shift_(shift).bitwise_or_(carried)
