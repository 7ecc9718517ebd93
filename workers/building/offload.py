"""Frees the GPU memory of tensors that stay in use afterwards, for sleep."""

import gc
from collections.abc import Iterator
from functools import partial
from types import MethodType

import torch
from torch import Tensor, UntypedStorage, nn

from ...kernels.exchange import Exchange
from ...kernels.interface import Kernels

_OWN_PACKAGE = __name__.partition(".")[0] + "."
_CONTAINERS = tuple, list, dict, partial, MethodType, nn.Module


class Offload:
    """Empties the storages of some tensors, and later gives them memory again.

    The tensors and all their views stay the same objects, but their addresses change. So no CUDA
    graph that uses them may be replayed afterwards.
    """

    def __init__(self, holder: object, device: torch.device, keep_contents: bool) -> None:
        """Find the tensors in `holder` and its parts. Contents that are kept go to host memory."""
        self._device = device
        self._keep_contents = keep_contents
        self._present = _storages(holder, device)
        self._empty: list[tuple[UntypedStorage, int, UntypedStorage | None]] = []
        self.nbytes = sum(storage.nbytes() for storage in self._present)

    def free(self) -> None:
        """Give the memory back to the driver, so that other processes can use it."""
        torch.get_device_module(self._device).synchronize(self._device)
        while self._present:
            storage = self._present.pop()
            size = storage.nbytes()
            on_host = UntypedStorage(size).copy_(storage) if self._keep_contents else None
            storage.resize_(0)
            self._empty.append((storage, size, on_host))
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """Allocate the memory again. If the device runs out of it, a later call continues."""
        torch.cuda.empty_cache()  # A cache must not share a segment with what was freed meanwhile.
        while self._empty:
            storage, size, on_host = self._empty[-1]
            storage.resize_(size)
            if on_host is not None:
                storage.copy_(on_host)
            self._present.append(storage)
            self._empty.pop()


def _storages(holder: object, device: torch.device) -> list[UntypedStorage]:
    with torch._C.DisableTorchFunctionSubclass():
        storages = [each.untyped_storage() for each in _tensors(holder) if each.device == device]
    distinct = {each.data_ptr(): each for each in storages}.values()
    return [each for each in distinct if each.nbytes() and each.resizable()]


def _tensors(holder: object) -> Iterator[Tensor]:
    """Search containers, modules and our own objects, except those that outlive a model."""
    seen = set()
    unvisited = [holder]
    while unvisited:
        value = unvisited.pop()
        if id(value) in seen or isinstance(value, Kernels | Exchange):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            yield value
        is_ours = type(value).__module__.startswith(_OWN_PACKAGE)
        if is_ours or isinstance(value, _CONTAINERS):
            unvisited += gc.get_referents(value)
