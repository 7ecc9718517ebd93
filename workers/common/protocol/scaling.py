"""What a worker tells the autoscaler."""

from typing import NamedTuple


class ScalingStats(NamedTuple):
    """One worker's figures. Serve carries them to its controller, so each is a plain number."""

    # These are counters, since the worker started.
    arrived: float = 0  # requests
    work_s: float = 0  # the time in steps, without their fixed cost
    saved_s: float = 0  # the prefill time that cache hits have saved
    answered: float = 0  # the requests that have had a first token
    missed: float = 0  # those of them that missed a goal
    unavoidable: float = 0  # those of the misses whose own prefill takes longer than the goal

    # These describe the present.
    requests: float = 0  # running and waiting
    backlog_s: float = 0  # the time to compute the prompts that wait
    fullness: float = 0  # the fraction in use of the cache or of the batch, whichever is greater
    step_s: float = 0  # the fixed cost of a step
    decoding_s: float = 0  # the time that the decoding sequences add to each step
