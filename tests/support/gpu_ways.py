"""Makes the CUDA back end take a given way, whichever its tuner would choose."""

from contextlib import contextmanager
from unittest import mock

from prefixserve.kernels.cuda.tuning import Tuner


@contextmanager
def taking(kernels, prefix):
    """Take the first way whose name starts with `prefix`. Every operation must have one."""

    def choose(operation, shape, ways, trial):
        [name, *_] = [name for name in ways if name.startswith(prefix)]
        return ways[name]

    with mock.patch.object(kernels.gpu.tuner, "choose", choose):
        yield


@contextmanager
def trying_all(kernels):
    """Check every way of whatever runs, with a new tuner. Yields its findings."""
    tuner = Tuner(lambda launches: 1.0, kernels.gpu.wait)
    with mock.patch.object(kernels.gpu, "tuner", tuner), tuner.trying(float("inf")):
        yield tuner.findings


def passed_ways(findings):
    """The names of the ways that passed, in their order of preference."""
    shapes = (ways for each in findings.seconds.values() for ways in each.values())
    return list(dict.fromkeys(name for ways in shapes for name in ways))
