"""Chooses and connects the exchange through which a group's activations travel."""

import socket
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any, TypeVar, cast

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
from .stage_links import StageLinks

if TYPE_CHECKING:
    from ...kernels.cuda.backend import CudaKernels

T = TypeVar("T")

_CONNECT_TIMEOUT = timedelta(minutes=2)
_TIMEOUT = timedelta(days=1)  # The group notices a lost rank long before this.


def check_gpus(device: str, placement: RankPlacement) -> None:
    """Raise `ModelError` if this machine has GPUs, but fewer than it has ranks."""
    if placement.local_size == 1 or device not in ("auto", "cuda"):
        return
    gpus = torch.cuda.device_count()
    if 0 < gpus < placement.local_size:
        raise ModelError(
            f"{placement.local_size} ranks need a GPU each, but torch finds {gpus}; lower "
            "tensor_parallel_size or pipeline_parallel_size, or set device to 'cpu'"
        )


def open_exchange(
    group: RankGroup, kernels: Kernels, checkpoints: Sequence[Checkpoint], stages: int = 1
) -> Exchange | None:
    """Link the stages, and connect the ranks within each by shared memory, NCCL or gloo.

    All ranks call this together. A stage of one rank needs no exchange.
    """
    if group.size == 1:
        return None
    _check_ranks_match(group, kernels, checkpoints)
    size = group.size // stages
    if stages > 1:
        group.links = group.links or StageLinks(group, size, kernels.device)
    if size == 1:
        return None
    rank = Rank(group.index % size, size)
    machines = {(index // size, machine) for index, machine in enumerate(group.machines)}
    if isinstance(kernels, CpuKernels) and len(machines) == stages:  # one for each stage
        exchange = SharedMemoryExchange(kernels.launcher, rank, _shared_memory(group, rank))
        group.on_lost = exchange.abandon
        return exchange
    return open_distributed(group, rank, kernels)


def open_distributed(group: RankGroup, rank: Rank, kernels: Kernels) -> Exchange:
    """Connect the ranks of each stage by NCCL on GPUs, and otherwise by gloo."""
    connect = _nccl if kernels.device.type == "cuda" else _gloo
    process_group = cast(dist.ProcessGroup, connect(group, rank))
    exchange = DistributedExchange(process_group, kernels, _may_split_sums(kernels))
    group.on_lost = exchange.abandon
    # NCCL connects at its first collective, under the store's timeout. The ranks are in step now,
    # whereas after loading they can be minutes apart.
    exchange.merge(torch.zeros(1, 1, device=kernels.device))
    return exchange


def _may_split_sums(kernels: Kernels) -> bool:
    """Whether the back end's last bits depend on the batch anyway, so that ranks need not match."""
    return kernels.name == "cuda" and not cast("CudaKernels", kernels).batch_invariant


def _check_ranks_match(
    group: RankGroup, kernels: Kernels, checkpoints: Sequence[Checkpoint]
) -> None:
    """Raise on rank 0 if a rank has other files, software or hardware.

    Every rank repeats the small parts of a step, and all must get the same bits from them.
    """
    expected = {
        "model": " and ".join(checkpoint.version.id for checkpoint in checkpoints),
        "back end": f"{kernels.name} ({kernels.version})",
        "instruction set": kernels.instruction_set,
        "software": f"{CODE} ({LIBRARIES})",
    }
    for index, facts in enumerate(group.gather(expected, dict[str, str])):
        for name, value in facts.items():
            if value != expected[name]:
                raise ModelError(
                    f"rank {index} has the {name} {value}, and rank 0 has {expected[name]}; the "
                    "ranks of a worker need the same files, software and hardware"
                )


def _of_first_rank(group: RankGroup, rank: Rank, value: T, kind: Any) -> T:
    """Return the value that the first rank of this rank's stage gives."""
    return group.all_gather(value, kind)[group.index - rank.index]


def _shared_memory(group: RankGroup, rank: Rank) -> torch.Tensor:
    """Return memory that a stage's ranks have mapped. Its file is deleted before this returns."""
    size = SharedMemoryExchange.memory_bytes(rank.size)
    path = ""
    with ExitStack() as stack:
        if rank.index == 0:
            file = stack.enter_context(NamedTemporaryFile(prefix="prefixserve-", dir="/dev/shm"))
            file.write(bytes(size))
            file.flush()
            path = file.name
        path = _of_first_rank(group, rank, path, str)
        memory = torch.from_file(path, True, size, dtype=torch.uint8)
        group.all_gather(None, None)  # The file stays until all have mapped it.
    return memory


def _nccl(group: RankGroup, rank: Rank) -> object:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT
    return dist.ProcessGroupNCCL(_store(group, rank), rank.index, rank.size, options)


def _gloo(group: RankGroup, rank: Rank) -> dist.ProcessGroupGloo:
    """Open a gloo group on the node's address. By default it would listen on the host name's."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=group.host)]
    options._timeout = _CONNECT_TIMEOUT
    options._threads = 1
    gloo = dist.ProcessGroupGloo(_store(group, rank), rank.index, rank.size, options)
    gloo.set_timeout(_TIMEOUT)
    return gloo


def _store(group: RankGroup, rank: Rank) -> dist.Store:
    """Return the rendezvous store of this rank's stage.

    The stage's first rank binds its socket, or it would listen on every interface.
    """
    if rank.index:
        host, port = _of_first_rank(group, rank, ("", 0), tuple[str, int])
        return dist.TCPStore(host, port, timeout=_CONNECT_TIMEOUT)
    listener = socket.socket(socket.AF_INET6 if ":" in group.host else socket.AF_INET)
    listener.bind((group.host, 0))
    host, port = listener.getsockname()[:2]
    store = dist.TCPStore(
        host, port, is_master=True, timeout=_CONNECT_TIMEOUT, master_listen_fd=listener.detach()
    )
    _of_first_rank(group, rank, (host, port), tuple[str, int])
    return store
