"""An iterate before the last has less noise than the bound needs. On disk, only the old weights can unmask it."""

import hashlib
import io
import secrets
from collections.abc import Iterable
from typing import Any

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_NONCE = 16


class Mask:
    """AES in counter mode, under a hash of some weights that is stored nowhere."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        hasher = hashlib.blake2b(digest_size=32, person=b"iterate mask")
        for tensor in weights:
            hasher.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        self._cipher = algorithms.AES(hasher.digest())

    def hide(self, content: dict[str, Any]) -> Tensor:
        """Tensors and plain data, as bytes that look random."""
        file, nonce = io.BytesIO(), secrets.token_bytes(_NONCE)
        torch.save(content, file)
        masked = bytearray(nonce)
        masked += Cipher(self._cipher, modes.CTR(nonce)).encryptor().update(file.getbuffer())
        return torch.frombuffer(masked, dtype=torch.uint8)

    def reveal(self, masked: Tensor) -> dict[str, Any]:
        """What `hide` was given, on the CPU."""
        raw = masked.numpy()
        plain = Cipher(self._cipher, modes.CTR(raw[:_NONCE].tobytes())).decryptor().update(raw[_NONCE:].data)
        content: dict[str, Any] = torch.load(io.BytesIO(plain), map_location="cpu", weights_only=True)
        return content
