"""Float64 normal draws from AES, by the ziggurat method with layers inside the curve (McFarland, 2016).

Rectangles of equal area fill all but a sliver of the bell curve. A draw picks one and a position across it, which
takes one table look-up and no branch, so whole arrays go at once: about twice as fast as NumPy's own sampler.
"""

import math
from functools import cache

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

SHARES = 2048  # equal shares of the curve's area: a rectangle each, except the last few, which stand for the sliver

Floats = NDArray[np.float64]


class Ziggurat:
    """Draws up to `capacity` values at a time from N(0, `std`²). It reuses its arrays, so it serves one thread."""

    def __init__(self, std: float, capacity: int) -> None:
        self._std = std
        self._unit = half_widths() * std * 2.0**-63
        self._zeros = memoryview(bytes(8 * capacity))
        self._integers = np.empty((2, capacity + 2), np.int64)  # a cipher asks for a spare block of room
        self._draws = np.empty(capacity)
        self.scratch = self._integers[1].view(np.float64)  # the caller's between draws: one array less in the cache

    def draw(self, key: bytes, count: int) -> Floats:
        """`count` draws from AES-256 in counter mode under `key`. The next call overwrites them."""
        cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        cipher.update_into(self._zeros[: 8 * count], self._integers[0].data.cast("B"))
        bits, share = self._integers[:, :count]
        np.bitwise_and(bits, SHARES - 1, out=share)  # 11 of a value's 64 bits; the other 53 are its signed position
        draws: Floats = self._unit.take(share, out=self._draws[:count], mode="clip")
        draws *= bits
        rare = np.flatnonzero(share >= self._unit.size)
        draws[rare] = np.copysign(self._std * _from_sliver(cipher, rare.size), bits[rare])
        return draws


def _from_sliver(cipher: CipherContext, count: int) -> Floats:
    """Draw |x| from what the rectangles leave out: the tail, and the steps beside and above them."""
    found = np.empty(0)
    while found.size < count:
        words = np.frombuffer(cipher.update(bytes(3 * 8 * (2 * count + 32))), np.int64)
        found = np.concatenate([found, try_sliver(*((words.reshape(3, -1) & (2**63 - 1)) + 0.5) * 2.0**-63)])
    return found[:count]


def try_sliver(which: Floats, across: Floats, up: Floats) -> Floats:
    """Turn uniforms into points in the boxes around the steps, and keep those under the curve: about half."""
    x, y, ends = _boxes()
    box = ends.searchsorted(which * ends[-1])
    position = x[box] + across * (x[box - 1] - x[box])
    keep = y[box - 1] + up * (y[box] - y[box - 1]) < np.exp(-0.5 * position**2)
    tail = box == 0  # it has no box, and goes through the inverse CDF, which reaches past 10
    position[tail] = -ndtri(across[tail] * ndtr(-x[0]))
    return np.compress(keep | tail, position)


@cache
def half_widths() -> Floats:
    """Of the rectangles, from the bottom up. Each rests on the one below, with its upper corners on the curve."""
    area = math.sqrt(math.pi / 2) / SHARES
    widths: list[float] = []
    floor, width = 0.0, 10.0
    while (top := floor + area / width) < 1:
        narrower = math.sqrt(-2 * math.log(top))
        if narrower < width:  # iterating from above converges to the widest rectangle that fits
            width = narrower
        else:
            widths.append(width)
            floor = top
    return np.array(widths)


@cache
def _boxes() -> tuple[Floats, Floats, Floats]:
    """The corners on the curve up to its peak, and the running area of the tail and the boxes between corners."""
    x = np.append(half_widths(), 0.0)
    y = np.exp(-0.5 * x**2)
    return x, y, np.cumsum([math.sqrt(2 * math.pi) * ndtr(-x[0]), *(-np.diff(x) * np.diff(y))])
