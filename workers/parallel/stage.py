"""Runs one rank's part of each step in a pipeline."""

from concurrent.futures import ThreadPoolExecutor

from ..engine.step import DecodeRows, Step
from ..models.stages import StageDecoder
from ..runner.runner import ModelRunner, StepFuture
from .group import Follower, RankGroup


class StageRunner:
    """Takes a step's activations from the previous stage, runs its layers, and hands them on.

    The last stage samples instead, and its first rank reports the result to rank 0.
    """

    def __init__(self, local: ModelRunner, group: RankGroup) -> None:
        assert group.links, "the ranks connect before they load"
        self._local = local
        self._group = group
        self._links = group.links
        self._reporter = ThreadPoolExecutor(1, "results")
        exchange = local.decoder.exchange
        self._is_first_rank = not (exchange and exchange.rank.index)

    def run(self, step: Step) -> None:
        """Launch a step. A GPU only queues the launches; the CPU has run them on return."""
        decoder = self._local.decoder
        assert isinstance(decoder, StageDecoder)
        tokens = step.decodes.num_tokens + sum([len(chunk.tokens) for chunk in step.chunks])
        if not decoder.stage.is_first:
            self._links.receive(decoder.received[:tokens])
        if not decoder.stage.is_last:
            self._local.forward(step)
            self._links.send(decoder.activations(tokens))
            return
        future = self._local.submit(step)
        if future.scorers:  # They launch kernels, in which all ranks of the stage take part.
            future.result()
        if self._is_first_rank:
            self._reporter.submit(self._report, future)

    def draft(self, rows: DecodeRows | None) -> None:
        """Have the head draft, in the last stage. Rank 0 has read every step's result by now."""
        assert isinstance(self._group, Follower)
        drafts = self._local.draft(rows)
        if self._is_first_rank:
            self._group.report(drafts)

    def _report(self, future: StepFuture) -> None:
        assert isinstance(self._group, Follower)
        try:
            self._group.report(future.result())
        except Exception as error:
            self._group.fail(error)
