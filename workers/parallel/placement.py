"""Which GPU, or which of its machine's cores, a rank takes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

GPUS = "CUDA_VISIBLE_DEVICES"
_CPUS = Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class RankLocation:
    """The machine on which a rank was started, and the GPUs that it was given there."""

    machine: str
    gpus: str | None = field(default_factory=lambda: os.environ.get(GPUS))


@dataclass(frozen=True)
class RankPlacement:
    """The GPU and the cores that one rank uses."""

    local_size: int  # the ranks on this machine, this one included
    # This rank's GPU, then the other local ranks'. NCCL reaches a GPU directly only if it sees it.
    gpus: str | None
    cores: frozenset[int]
    threads: int  # this rank's share of the machine's cores

    @classmethod
    def of(
        cls, rank: int, locations: Sequence[RankLocation], sockets: Sequence[set[int]]
    ) -> "RankPlacement":
        """Place a rank, given where all ranks are and the cores of each of this machine's sockets.

        If the ranks divide evenly among the sockets, each keeps to one, so that its weights lie in
        memory near its cores.
        """
        machine = locations[rank].machine
        local_ranks = [
            other for other, location in enumerate(locations) if location.machine == machine
        ]
        index = local_ranks.index(rank)
        cores = set[int]().union(*sockets)
        gpus = _visible_gpus([locations[other].gpus for other in local_ranks], index)
        threads = max(1, len(cores) // len(local_ranks))
        if len(local_ranks) % len(sockets) == 0:
            cores = sockets[index * len(sockets) // len(local_ranks)]
        return cls(len(local_ranks), gpus, frozenset(cores), threads)

    def pin(self) -> None:
        """Confine the calling thread, and the threads that it starts, to this rank's cores."""
        os.sched_setaffinity(0, self.cores)

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Pin the calling thread for the length of a `with` block."""
        before = os.sched_getaffinity(0)
        self.pin()
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)


def _visible_gpus(visible: Sequence[str | None], index: int) -> str | None:
    """Return `CUDA_VISIBLE_DEVICES` for a local rank, its own GPU first, or None to leave it.

    `visible` has each local rank's present value. Ray gives each rank one GPU, whereas subprocesses
    all inherit the same list.
    """
    if visible[index] is None:
        gpus = [str(gpu) for gpu in range(len(visible))] if index else []
    else:
        listed = ",".join(filter(None, visible))
        gpus = list(dict.fromkeys(listed.split(",")))
    return ",".join(gpus[index:] + gpus[:index]) or None


def cores_by_socket() -> list[set[int]]:
    """Return the cores that this process may use, grouped by CPU socket."""
    sockets: dict[str, set[int]] = {}
    for core in sorted(os.sched_getaffinity(0)):
        package = _CPUS / f"cpu{core}/topology/physical_package_id"
        sockets.setdefault(package.read_text() if package.exists() else "", set()).add(core)
    return list(sockets.values())
