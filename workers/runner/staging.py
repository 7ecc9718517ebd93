"""Named arrays in one buffer, so that one copy moves them all between host and device."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT_BYTES = 64


class Download:
    """A copy of a staging buffer, taken once the device has done all earlier work."""

    def __init__(
        self, data: Tensor | np.ndarray, layout: Mapping[str, tuple[slice, np.dtype]], on_gpu: bool
    ) -> None:
        self._data = data
        self._layout = layout
        self._copied = torch.cuda.current_stream().record_event() if on_gpu else None

    def wait(self) -> None:
        if self._copied:
            self._copied.synchronize()
        self._bytes = np.asarray(self._data)

    def __getitem__(self, name: str) -> np.ndarray:
        """Return one of the arrays. Call `wait` first."""
        byte_range, dtype = self._layout[name]
        return self._bytes[byte_range].view(dtype)


class Staging:
    """A buffer with a host side and a device side. On the CPU they are the same memory.

    On a GPU each copy goes through pinned memory of its own, which torch reuses only after the
    copy has run. So no copy waits, and either side may be written again at once. Copies cover the
    buffer from its start, so put the arrays that are often unused last.
    """

    def __init__(self, fields: Mapping[str, tuple[torch.dtype, int]], device: torch.device) -> None:
        byte_ranges = {}
        size = 0
        for name, (dtype, count) in fields.items():
            byte_ranges[name] = slice(size, size + count * dtype.itemsize)
            size += -(-count * dtype.itemsize // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._host, self._device = _buffers(size, device)
        self._separate = self._host is not self._device
        self._bytes = self._host.numpy()
        self._on_gpu = self._device.is_cuda
        self._written = 0  # how many leading bytes the next upload must cover

        def views(buffer: Tensor) -> dict[str, Tensor]:
            return {
                name: buffer[byte_ranges[name]].view(dtype) for name, (dtype, _) in fields.items()
            }

        self.device = views(self._device)
        self.host = {name: view.numpy() for name, view in views(self._host).items()}
        self._layout = {name: (byte_ranges[name], view.dtype) for name, view in self.host.items()}

    def write(self, name: str, values: np.ndarray | list, at: np.ndarray | None = None) -> None:
        """Write to an array's host side: from its start, or at ascending indices `at`."""
        self.host[name][slice(len(values)) if at is None else at] = values
        if self._separate:
            count = len(values) if at is None else int(at[-1]) + 1
            self._written = max(self._written, self._end(name, count))

    def upload(self) -> None:
        """Queue a copy of what has been written to the device."""
        if self._written:
            end = self._written
            self._written = 0
            self._device[:end].copy_(self._pinned(self._host[:end]), non_blocking=True)

    def download(self, last: str, count: int) -> Download:
        """Start to fetch everything up to the first `count` values of the array `last`."""
        end = self._end(last, count)
        data = self._pinned(self._device[:end]) if self._separate else self._bytes[:end].copy()
        return Download(data, self._layout, self._on_gpu)

    def _pinned(self, data: Tensor) -> Tensor:
        copy = torch.empty(len(data), dtype=torch.uint8, pin_memory=self._on_gpu)
        return copy.copy_(data, non_blocking=True)

    def _end(self, name: str, count: int) -> int:
        return self._layout[name][0].start + count * self.host[name].itemsize


def _buffers(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the host side and the device side."""
    on_device = torch.zeros(size, dtype=torch.uint8, device=device)
    if device.type == "cpu":
        return on_device, on_device
    return torch.zeros(size, dtype=torch.uint8), on_device
