"""Chooses and connects the exchange through which a group's activations travel."""

import socket
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from tempfile import NamedTemporaryFile
from typing import cast

import torch
import torch.distributed as dist

from ...kernels.cpu.backend import CpuKernels
from ...kernels.cpu.exchange import SharedMemoryExchange
from ...kernels.distributed import DistributedExchange
from ...kernels.exchange import Exchange, Rank
from ...kernels.interface import Kernels
from ..models.checkpoint import Checkpoint, ModelError
from ..models.identity import CODE, LIBRARIES
from .group import RankGroup
from .placement import RankPlacement

_CONNECT_TIMEOUT = timedelta(minutes=2)
_TIMEOUT = timedelta(days=1)  # the group notices a lost rank long before


def check_gpus(device: str, seat: RankPlacement) -> None:
    if seat.neighbours == 1 or device not in ("auto", "cuda"):
        return
    if 0 < (gpus := torch.cuda.device_count()) < seat.neighbours:
        raise ModelError(
            f"{seat.neighbours} ranks need a GPU each, but torch finds {gpus}; lower "
            "tensor_parallel_size or set device to 'cpu'"
        )


def open_exchange(
    group: RankGroup, kernels: Kernels, checkpoints: Sequence[Checkpoint]
) -> Exchange | None:
    if group.size == 1:
        return None
    _check_alike(group, kernels, checkpoints)
    rank = Rank(group.index, group.size)
    exchange: Exchange
    if isinstance(kernels, CpuKernels) and group.seat.neighbours == group.size:
        exchange = SharedMemoryExchange(kernels.launcher, rank, _shared_memory(group))
    elif kernels.device.type == "cuda":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        nccl = dist.ProcessGroupNCCL(_store(group), rank.index, rank.size, options)
        exchange = DistributedExchange(cast(dist.ProcessGroup, nccl), kernels)
    else:
        exchange = DistributedExchange(cast(dist.ProcessGroup, _gloo(group)), kernels)
    group.on_lost = exchange.abandon
    return exchange


def _check_alike(group: RankGroup, kernels: Kernels, checkpoints: Sequence[Checkpoint]) -> None:
    """Ranks repeat the small parts of a step, and must get the same bits from them."""
    own = {
        "model": " and ".join(checkpoint.version.id for checkpoint in checkpoints),
        "back end": f"{kernels.name} ({kernels.version})",
        "instruction set": kernels.instruction_set,
        "software": f"{CODE} ({LIBRARIES})",
    }
    for index, facts in enumerate(group.to_leader(own)):
        for name, value in facts.items():
            if value != own[name]:
                raise ModelError(
                    f"rank {index} has the {name} {value}, and rank 0 has {own[name]}; the ranks "
                    "of a worker need the same files, software and hardware"
                )


def _shared_memory(group: RankGroup) -> torch.Tensor:
    """Its file is gone as soon as all have mapped it."""
    size, path = SharedMemoryExchange.memory_bytes(group.size), ""
    with ExitStack() as stack:
        if group.index == 0:
            file = stack.enter_context(NamedTemporaryFile(prefix="prefixserve-", dir="/dev/shm"))
            file.write(bytes(size))
            file.flush()
            path = file.name
        memory = torch.from_file(group.from_leader(path), True, size, dtype=torch.uint8)
        group.from_all(None)
    return memory


def _gloo(group: RankGroup) -> dist.ProcessGroupGloo:
    """By default it would listen on the host name's address, and not on the node's."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=group.host)]
    options._timeout, options._threads = _CONNECT_TIMEOUT, 1
    gloo = dist.ProcessGroupGloo(_store(group), group.index, group.size, options)
    gloo.set_timeout(_TIMEOUT)
    return gloo


def _store(group: RankGroup) -> dist.Store:
    """On a socket of our own, since its own would listen on every interface."""
    if group.index:
        host, port = group.from_leader(("", 0))
        return dist.TCPStore(host, port, timeout=_CONNECT_TIMEOUT)
    listener = socket.socket(socket.AF_INET6 if ":" in group.host else socket.AF_INET)
    listener.bind((group.host, 0))
    host, port = listener.getsockname()[:2]
    store = dist.TCPStore(
        host, port, is_master=True, timeout=_CONNECT_TIMEOUT, master_listen_fd=listener.detach()
    )
    group.from_leader((host, port))
    return store
