"""Receives a trainer's tensors by broadcast, in the format of vLLM's weight transfer."""

import ctypes
import math
import pickletools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...common.protocol.control import TensorInfo, TransferGroup
from ...models.checkpoint import ModelError

TIMEOUT = timedelta(minutes=5)

_NCCL_ID_KEY = "broadcast_from/0/0"
_NCCL_ID_BYTES = 128
_NCCL_UINT8 = 1
_NCCL_FLOAT32 = 7
_NCCL_SUM = 0

Receive = Callable[[int], Tensor]  # takes the next broadcast, which has this many bytes


class TensorReceiver:
    """One member of a trainer's group. Creating it waits until the trainer has joined too."""

    def __init__(self, group: TransferGroup) -> None:
        self._group = group
        store = dist.TCPStore(group.master_address, group.master_port, timeout=TIMEOUT)
        join = _join_nccl if group.backend == "nccl" else _join_gloo
        self._receive = join(store, group)

    def receive(self, tensors: Sequence[TensorInfo]) -> Iterator[tuple[str, Tensor]]:
        """Yield the announced tensors as they arrive."""
        sizes = [math.prod(each.shape) * _dtype(each).itemsize for each in tensors]
        limit = self._group.packed_bytes if self._group.packed else -1
        first = 0
        total = 0
        for last, size in enumerate(sizes):
            total += size
            if total > limit or last == len(sizes) - 1:
                parts = self._receive(total).split(sizes[first : last + 1])
                for info, part in zip(tensors[first : last + 1], parts, strict=True):
                    # A part may start at any byte, and its clone is aligned.
                    yield info.name, part.clone().view(_dtype(info)).view(info.shape)
                first = last + 1
                total = 0


def _dtype(tensor: TensorInfo) -> torch.dtype:
    dtype = vars(torch).get(tensor.dtype)
    if not isinstance(dtype, torch.dtype):
        raise ModelError(f"{tensor.name:.200} has the unknown dtype {tensor.dtype!r:.40}")
    return dtype


def _join_gloo(store: dist.Store, group: TransferGroup) -> Receive:
    gloo: Any = dist.ProcessGroupGloo(store, group.rank, group.world_size, TIMEOUT)

    def receive(size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8)
        gloo.broadcast(data, 0).wait()
        return data

    return receive


class _NcclId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * _NCCL_ID_BYTES),)


def nccl_id_in(pickled: bytes) -> bytes:
    """Return the bytes of a pickled NCCL id. The pickle is only scanned, and never run."""
    for _, argument, _ in pickletools.genops(pickled):
        if isinstance(argument, bytes) and len(argument) == _NCCL_ID_BYTES:
            return argument
    raise ModelError("the trainer's store holds no NCCL id")


def _join_nccl(store: dist.Store, group: TransferGroup) -> Receive:
    """Join a bare NCCL communicator, which is what vLLM's trainer side opens."""
    nccl = ctypes.CDLL("libnccl.so.2")  # torch has loaded it
    nccl.ncclGetErrorString.restype = ctypes.c_char_p
    communicator = ctypes.c_void_p()
    stream = torch.cuda.Stream()

    def check(status: int) -> None:
        if status:
            raise ModelError(f"NCCL failed: {nccl.ncclGetErrorString(status).decode()}")

    def in_place(collective: Callable[..., int], data: Tensor, dtype: int, option: int) -> None:
        pointer = ctypes.c_void_p(data.data_ptr())
        count = ctypes.c_size_t(data.numel())
        handle = ctypes.c_void_p(stream.cuda_stream)
        check(collective(pointer, pointer, count, dtype, option, communicator, handle))
        stream.synchronize()

    def receive(size: int) -> Tensor:
        with torch.cuda.stream(stream):
            data = torch.empty(size, dtype=torch.uint8, device="cuda")
            in_place(nccl.ncclBroadcast, data, _NCCL_UINT8, 0)
            return data.cpu()

    unique_id = _NcclId.from_buffer_copy(nccl_id_in(store.get(_NCCL_ID_KEY)))
    with torch.cuda.stream(stream):
        greeting = torch.zeros(1, device="cuda")  # The trainer starts with an all-reduce.
        address = ctypes.byref(communicator)
        check(nccl.ncclCommInitRank(address, group.world_size, unique_id, group.rank))
        in_place(nccl.ncclAllReduce, greeting, _NCCL_FLOAT32, _NCCL_SUM)
    return receive
