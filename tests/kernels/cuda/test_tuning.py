"""The tuner takes the fastest way that passes. The ways' times and faults are planted."""

import pytest
import torch

from prefixserve.kernels.cuda.tuning import Trial, Tuner
from prefixserve.kernels.interface import BackendUnavailable
from prefixserve.workers.building.start_cache import StartCache
from prefixserve.workers.building.tuning import remembered

X = torch.arange(1.0, 9.0)


class Card:
    """Runs ways that double `X`. A way is its seconds, and what it does to the right result."""

    def __init__(self):
        self.clock = 0.0
        self.broken = False
        self.tuner = Tuner(self.measure, self.wait)

    def measure(self, launch):
        before = self.clock
        launch()
        return self.clock - before

    def wait(self):
        if self.broken:
            raise RuntimeError("an illegal memory access was encountered")

    def choose(self, ways, shape="16 rows"):
        """Return the name of the way that is chosen."""
        out = torch.empty_like(X)

        def run(name):
            seconds, fault = ways[name]
            self.clock += seconds
            out.copy_(X + X)
            fault(out)

        names = {name: name for name in ways}
        return self.tuner.choose("doubling", shape, names, lambda: Trial(run, out, 2 * X, 1e-3))


def sound(out):
    pass


def launch_error(out):
    raise RuntimeError("too many resources requested for launch")


def failing_library(out):
    raise ImportError("undefined symbol: cublasLtMatmul")


FAULTS = [
    pytest.param(lambda out: out[7].add_(1), "differs from the reference", id="wrong"),
    pytest.param(lambda out: out[2].fill_(torch.nan), "NaN", id="nan"),
    pytest.param(launch_error, "too many resources", id="launch"),
    pytest.param(failing_library, "ImportError: undefined symbol", id="library"),
]


@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_the_fastest_way_that_passes_wins_and_the_faulty_one_is_named(fault, message, caplog):
    card = Card()
    ways = {"faulty": (1, fault), "slow": (9, sound), "fast": (3, sound), "slower": (12, sound)}
    with card.tuner.trying(60):
        assert card.choose(ways) == "fast"
    assert "'faulty' to run doubling (16 rows)" in caplog.text and message in caplog.text
    # A shape that only a request brings is not tried, and gets no way that failed elsewhere.
    card.clock = 0
    assert card.choose(ways, "512 rows") == "slow"
    assert card.clock == 0


@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_the_start_stops_if_no_way_passes(fault, message):
    card = Card()
    with card.tuner.trying(60), pytest.raises(BackendUnavailable, match=f"only: .*{message}"):
        card.choose({"only": (1, fault)})


def test_each_range_of_shapes_has_its_own_winner_and_noise_keeps_the_first():
    card = Card()
    with card.tuner.trying(60):
        assert card.choose({"ours": (100, sound), "cuBLAS": (99, sound)}, "1 row") == "ours"
        assert card.choose({"ours": (100, sound), "cuBLAS": (50, sound)}, "4096 rows") == "cuBLAS"
    assert card.choose({"ours": (1, sound), "cuBLAS": (2, sound)}, "4096 rows") == "cuBLAS"


def test_out_of_time_it_still_checks_and_a_later_round_times():
    card = Card()
    ways = {"faulty": (1, launch_error), "slow": (9, sound), "fast": (3, sound)}
    with card.tuner.trying(0):
        assert card.choose(ways) == "slow"
    with card.tuner.trying(60):
        assert card.choose(ways) == "fast"


def test_a_way_that_ran_out_of_memory_may_win_at_another_shape():
    def no_memory(out):
        raise torch.OutOfMemoryError

    card = Card()
    with card.tuner.trying(60):
        assert card.choose({"widened": (1, no_memory), "ours": (2, sound)}, "large") == "ours"
        assert card.choose({"widened": (1, sound), "ours": (2, sound)}, "small") == "widened"


def test_the_next_start_tries_nothing_and_avoids_the_way_that_broke_the_card(tmp_path):
    cache = StartCache(tmp_path, 1 << 20)
    first, second, third = Card(), Card(), Card()

    def overrun(out):
        first.broken = True
        first.wait()

    def start(card):
        with remembered(card.tuner, "ab", cache), card.tuner.trying(60):
            return card.choose({"wild": (1, overrun), "slow": (9, sound), "fast": (3, sound)})

    with pytest.raises(BackendUnavailable, match=r"'wild' to run doubling.*illegal memory"):
        start(first)
    assert start(second) == "fast"
    assert start(third) == "fast"
    assert third.clock == 0
