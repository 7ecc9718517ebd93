"""Named arrays in one buffer, so that one copy moves them all between host and device."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT_BYTES = 64


class Staging:
    """On the CPU the two sides are the same memory; on a GPU the host side is pinned.

    Copies cover the buffer from its start, so put the arrays that are often unused last.
    """

    def __init__(self, fields: Mapping[str, tuple[torch.dtype, int]], device: torch.device) -> None:
        self._offsets, size = {}, 0
        for name, (dtype, count) in fields.items():
            self._offsets[name] = size
            size += -(-count * dtype.itemsize // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._host, self._device = _buffers(size, device)
        self._separate = self._host is not self._device
        self._written = 0

        def views(buffer: Tensor) -> dict[str, Tensor]:
            return {
                name: buffer[self._offsets[name] :][: count * dtype.itemsize].view(dtype)
                for name, (dtype, count) in fields.items()
            }

        self.device = views(self._device)
        self.host = {name: view.numpy() for name, view in views(self._host).items()}

    def write(self, name: str, values: np.ndarray | list) -> None:
        self.host[name][: len(values)] = values
        if self._separate:
            self._written = max(self._written, self._end(name, len(values)))

    def upload(self) -> None:
        """Does not wait: write nothing more until a `download` has."""
        if self._written:
            end, self._written = self._written, 0
            self._device[:end].copy_(self._host[:end], non_blocking=True)

    def download(self, last: str, count: int) -> None:
        """Wait for the device, and fetch everything up to the first `count` values of `last`."""
        if self._separate:
            end = max(1, self._end(last, count))
            self._host[:end].copy_(self._device[:end])

    def _end(self, name: str, count: int) -> int:
        return self._offsets[name] + count * self.host[name].itemsize


def _buffers(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    on_device = torch.zeros(size, dtype=torch.uint8, device=device)
    if device.type == "cpu":
        return on_device, on_device
    return torch.zeros(size, dtype=torch.uint8, pin_memory=True), on_device
