"""The life of a rank other than 0: it joins its leader, and does as it is told."""

import logging
import pickle
import sys

from .gc_tuning import calm_collector
from .parallel.group import Follower
from .parallel.launching import Launcher, Ticket

logger = logging.getLogger(__name__)


def follow(ticket: Ticket, machine: str = Launcher.machine) -> None:
    group = Follower(ticket, machine)
    try:
        group.seat.pin()
        _obey(group)
    except Exception as error:
        logger.exception("Rank %d has failed", group.index)
        group.fail(error)


def _obey(group: Follower) -> None:
    # Not at the top: torch must find the GPU that the rank's seat gives it.
    from .assembly import describe_models, load_runners
    from .parallel.runners import Call, FollowingRunner

    runners: list[FollowingRunner] = []
    while True:
        order = group.receive()
        if isinstance(order, Call):
            getattr(runners[order.runner], order.method)(*order.arguments)
        else:
            settings, gpu_share = order
            loaded = load_runners(settings, describe_models(settings), gpu_share, group)
            runners = [*map(FollowingRunner, loaded)]
            calm_collector()


if __name__ == "__main__":
    follow(pickle.load(sys.stdin.buffer))
