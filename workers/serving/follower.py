"""The process of a rank other than 0, which joins its leader and runs the leader's commands."""

import logging
import sys
from functools import reduce
from operator import or_

from ..common.transport.codec import unpack
from ..parallel.group import Follower
from ..parallel.launching import JoinInfo, RankLauncher

logger = logging.getLogger(__name__)


def follow(join_info: JoinInfo, machine: str = RankLauncher.machine) -> None:
    """Serve as a follower. The process exits when the leader hangs up."""
    group = Follower(join_info, machine)
    try:
        group.placement.pin()
        _follower_loop(group)
    except Exception as error:
        logger.exception("Rank %d has failed", group.index)
        group.fail(error)


def _follower_loop(group: Follower) -> None:
    # These import torch, which must wait until joining the group has chosen this rank's GPU.
    from ..building import assembly  # noqa: F401 (it defines the `LoadModel` command)
    from ..parallel.commands import FollowerState, RankCommand

    any_command = reduce(or_, RankCommand.__subclasses__())
    state = FollowerState(group)
    while True:
        group.receive(any_command).run_on_follower(state)


if __name__ == "__main__":
    follow(unpack(sys.stdin.buffer.read(), JoinInfo))
