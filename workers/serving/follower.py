"""The life of a rank other than 0: it joins its leader, and does as it is told."""

import logging
import pickle
import sys

from ..common.gc_tuning import calm_collector
from ..parallel.group import Follower
from ..parallel.launching import JoinInfo, RankLauncher

logger = logging.getLogger(__name__)


def follow(ticket: JoinInfo, machine: str = RankLauncher.machine) -> None:
    group = Follower(ticket, machine)
    try:
        group.seat.pin()
        _obey(group)
    except Exception as error:
        logger.exception("Rank %d has failed", group.index)
        group.fail(error)


def _obey(group: Follower) -> None:
    # Not at the top: torch must find the GPU that the rank's seat gives it.
    from ..building.assembly import describe_models, load_runners
    from ..parallel.page_copier import FollowerPageCopier, Move
    from ..parallel.runners import Call, FollowerRunner

    order = group.receive()
    while True:  # a leader may load one model after another
        settings, gpu_share = order
        own = load_runners(settings, describe_models(settings), gpu_share, group)
        runners, pages = [*map(FollowerRunner, own)], FollowerPageCopier(own[0], group)
        calm_collector()
        while isinstance(order := group.receive(), Call | Move):
            if isinstance(order, Move):
                pages.move(order)
            else:
                getattr(runners[order.runner], order.method)(*order.arguments)


if __name__ == "__main__":
    follow(pickle.load(sys.stdin.buffer))
