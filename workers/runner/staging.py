"""Named arrays in one buffer, so that one copy moves them all between host and device."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT_BYTES = 64


class Download:
    """A staging buffer as it is once the device has done the work that was queued before."""

    def __init__(
        self, data: Tensor | np.ndarray, layout: Mapping[str, tuple[slice, np.dtype]], on_gpu: bool
    ) -> None:
        self._data, self._layout = data, layout
        self._copied = torch.cuda.current_stream().record_event() if on_gpu else None

    def wait(self) -> None:
        if self._copied:
            self._copied.synchronize()
        self._bytes = np.asarray(self._data)

    def __getitem__(self, name: str) -> np.ndarray:
        """Call `wait` first."""
        place, dtype = self._layout[name]
        return self._bytes[place].view(dtype)


class Staging:
    """On the CPU the two sides are the same memory.

    On a GPU each copy goes through pinned memory of its own, which torch reuses only after the
    copy has run. So none waits, and either side may be written again at once. Copies cover the
    buffer from its start, so put the arrays that are often unused last.
    """

    def __init__(self, fields: Mapping[str, tuple[torch.dtype, int]], device: torch.device) -> None:
        places, size = {}, 0
        for name, (dtype, count) in fields.items():
            places[name] = slice(size, size + count * dtype.itemsize)
            size += -(-count * dtype.itemsize // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._host, self._device = _buffers(size, device)
        self._separate = self._host is not self._device
        self._bytes, self._on_gpu = self._host.numpy(), self._device.is_cuda
        self._written = 0

        def views(buffer: Tensor) -> dict[str, Tensor]:
            return {name: buffer[places[name]].view(dtype) for name, (dtype, _) in fields.items()}

        self.device = views(self._device)
        self.host = {name: view.numpy() for name, view in views(self._host).items()}
        self._layout = {name: (places[name], view.dtype) for name, view in self.host.items()}

    def write(self, name: str, values: np.ndarray | list, at: np.ndarray | None = None) -> None:
        """From the start, or at these indices, which ascend."""
        self.host[name][slice(len(values)) if at is None else at] = values
        if self._separate:
            count = len(values) if at is None else int(at[-1]) + 1
            self._written = max(self._written, self._end(name, count))

    def upload(self) -> None:
        if self._written:
            end, self._written = self._written, 0
            self._device[:end].copy_(self._pinned(self._host[:end]), non_blocking=True)

    def download(self, last: str, count: int) -> Download:
        """Start to fetch everything up to the first `count` values of `last`."""
        end = self._end(last, count)
        data = self._pinned(self._device[:end]) if self._separate else self._bytes[:end].copy()
        return Download(data, self._layout, self._on_gpu)

    def _pinned(self, data: Tensor) -> Tensor:
        copy = torch.empty(len(data), dtype=torch.uint8, pin_memory=self._on_gpu)
        return copy.copy_(data, non_blocking=True)

    def _end(self, name: str, count: int) -> int:
        return self._layout[name][0].start + count * self.host[name].itemsize


def _buffers(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    on_device = torch.zeros(size, dtype=torch.uint8, device=device)
    if device.type == "cpu":
        return on_device, on_device
    return torch.zeros(size, dtype=torch.uint8), on_device
