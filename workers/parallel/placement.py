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
    """Where a rank found itself started."""

    machine: str
    gpus: str | None = field(default_factory=lambda: os.environ.get(GPUS))


@dataclass(frozen=True)
class RankPlacement:
    neighbours: int  # ranks on its machine, itself included
    gpus: str | None  # its own, then theirs: NCCL reaches a GPU directly only if it can see it
    cores: frozenset[int]
    threads: int  # its share of the machine's cores

    @classmethod
    def of(
        cls, rank: int, arrivals: Sequence[RankLocation], sockets: Sequence[set[int]]
    ) -> "RankPlacement":
        """Ranks keep to a socket each if they cover all evenly, so that their weights are near."""
        here = [at for at, each in enumerate(arrivals) if each.machine == arrivals[rank].machine]
        index, cores = here.index(rank), set[int]().union(*sockets)
        gpus = _own_first([arrivals[at].gpus for at in here], index)
        threads = max(1, len(cores) // len(here))
        if len(here) % len(sockets) == 0:
            cores = sockets[index * len(sockets) // len(here)]
        return cls(len(here), gpus, frozenset(cores), threads)

    def pin(self) -> None:
        """The calling thread, and those that it starts."""
        os.sched_setaffinity(0, self.cores)

    @contextmanager
    def pinned(self) -> Iterator[None]:
        before = os.sched_getaffinity(0)
        self.pin()
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)


def _own_first(visible: Sequence[str | None], index: int) -> str | None:
    """Ray gives each rank one GPU, and subprocesses all see the same. None changes nothing."""
    if visible[index] is None:
        gpus = [*map(str, range(len(visible)))] if index else []
    else:
        gpus = [*dict.fromkeys(gpu for each in visible if each for gpu in each.split(","))]
    return ",".join(gpus[index:] + gpus[:index]) or None


def cores_by_socket() -> list[set[int]]:
    """Those that this process may use."""
    sockets: dict[str, set[int]] = {}
    for core in sorted(os.sched_getaffinity(0)):
        package = _CPUS / f"cpu{core}/topology/physical_package_id"
        sockets.setdefault(package.read_text() if package.exists() else "", set()).add(core)
    return list(sockets.values())
