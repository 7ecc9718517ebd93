"""Speeds up the loop of Serve's controller while replicas start.

Our configs slow that loop down, since it takes CPU time from the kernels. But a start waits for the
loop four times: to see the application built, to deploy it, and to see workers and routers ready.
"""

import asyncio

from ray.serve._private import constants, controller

_FAST_INTERVAL_S = 0.05
_FAST_FOR_S = 10


def hurry() -> None:
    """Run the loop often for a while. Call this in the controller, on its event loop."""
    usual_s = constants.CONTROL_LOOP_INTERVAL_S
    controller.CONTROL_LOOP_INTERVAL_S = min(usual_s, _FAST_INTERVAL_S)
    asyncio.get_running_loop().call_later(
        _FAST_FOR_S, setattr, controller, "CONTROL_LOOP_INTERVAL_S", usual_s
    )
