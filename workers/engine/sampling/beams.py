"""Beam search, with the finishing and early-stopping rules of transformers."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import merge
from itertools import islice
from operator import attrgetter, itemgetter

from msgspec.structs import replace

from ...common.protocol.errors import RequestError
from ...common.protocol.outputs import Delta, TokenLogprobs
from ...common.protocol.requests import Beams, Sampling
from ..scheduler.scheduler import Scheduler
from ..sequence import Sequence, SequenceGroup
from ..step import SamplingRequest
from .request_state import RequestState
from .stops import StopChecker
from .vocabulary import Vocabulary

_CHECKS = 4  # candidates for each beam whose text is read in one step, at most


@dataclass(slots=True)
class _Beam:
    stop_checker: StopChecker
    unsent: tuple[tuple[int, TokenLogprobs], ...] = ()
    score: float = 0.0  # summed logprobs; over a power of the length once finished
    candidates: tuple[tuple[int, float], ...] = ()  # for its next token, best first


class BeamSearch(RequestState):
    def __init__(self, seq_group: SequenceGroup, vocabulary: Vocabulary, beams: Beams) -> None:
        super().__init__(seq_group, vocabulary)
        self._beams, stops = beams, seq_group.request.stops
        self._considered = max(2, 1 + len(stops.token_ids)) * beams.width  # as in transformers
        # One beam may have to supply all that go on, after its stop tokens and some other stops.
        spare = beams.width if stops.strings or stops.token_sequences else 0
        enough = min(self._considered, beams.width + len(stops.token_ids) + spare)
        # Candidates are the model's own best tokens, so the suppressed ones may be among them.
        self._suppressed = vocabulary.suppressed
        enough += len(self._suppressed.after(0))
        asked = max(enough, self._alternatives())
        self._params = replace(
            self._draw_params(0),
            sampling=Sampling(),
            temperature=0.0,
            logprobs=min(asked, vocabulary.size),
        )
        start = StopChecker(stops, vocabulary.decoder(self.request.shown_ids), self.request.prompt)
        self._sent = start.fork()  # has seen the tokens that every candidate shares
        self._live = {seq_group.add_sequence(): _Beam(start)}
        self._finished: list[_Beam] = []  # best first

    def draw(self, sequence: Sequence, span: int, drafts: list[int]) -> SamplingRequest:
        return SamplingRequest(span, self._params)

    def commit(
        self,
        scheduler: Scheduler,
        sequence: Sequence,
        tokens: list[int],
        logprobs: list[TokenLogprobs] | None,
    ) -> None:
        if not logprobs:
            raise RequestError("The model's logits are not finite.")
        self._live[sequence].candidates = logprobs[0].top
        scheduler.advance(sequence, len(sequence.tokens))
        if any(other.computed < len(other.tokens) for other in self._live):
            return  # the step's budget ended among the beams
        chosen = self._select()
        if not chosen or self._is_decided(chosen[0][1]):
            scheduler.branch(self.seq_group, [])
            self._send_finished()
            return
        pairs = [(parent, [beam.unsent[-1][0]]) for parent, beam in chosen]
        sequences = scheduler.branch(self.seq_group, pairs)
        self._live = {child: beam for child, (_, beam) in zip(sequences, chosen, strict=True)}
        if self.request.n == 1:
            self._send_shared()

    def _select(self) -> list[tuple[Sequence, _Beam]]:
        """The beams that go on. One that ends is kept only if it ranks within the width."""
        stops, width = self.request.stops, self._beams.width
        ranked = merge(*map(self._extensions, self._live), key=itemgetter(0), reverse=True)
        hopeful = (
            (rank, *each)
            for rank, each in enumerate(islice(ranked, self._considered))
            if rank < width or each[2] not in stops.token_ids
        )
        chosen = []
        for rank, score, sequence, token, logprob in islice(hopeful, _CHECKS * width):
            parent = self._live[sequence]
            entry = token, TokenLogprobs(logprob, parent.candidates[: self.request.logprobs or 0])
            beam = _Beam(parent.stop_checker.fork(), (*parent.unsent, entry), score)
            beam.stop_checker.add(token)
            if not beam.stop_checker.finish_reason:
                chosen.append((sequence, beam))
                if len(chosen) == width:
                    break
            elif rank < width:
                beam.score /= beam.stop_checker.length**self._beams.length_penalty
                self._finished.append(beam)
        self._finished.sort(key=attrgetter("score"), reverse=True)
        del self._finished[width:]
        return chosen

    def _extensions(self, sequence: Sequence) -> Iterator[tuple[float, Sequence, int, float]]:
        """Best first."""
        beam, stops = self._live[sequence], self.request.stops
        may_stop = beam.stop_checker.length >= stops.min_tokens
        suppressed = self._suppressed.after(beam.stop_checker.length)
        for token, logprob in beam.candidates:
            if token not in suppressed and (may_stop or token not in stops.token_ids):
                yield beam.score + logprob, sequence, token, logprob

    def _is_decided(self, best: _Beam) -> bool:
        beams = self._beams
        if len(self._finished) < beams.width:
            return False
        if beams.early_stopping is True or beams.width == 1:  # one beam is greedy search
            return True
        lengthens = beams.early_stopping == "never" and beams.length_penalty > 0
        length = self.request.stops.max_tokens if lengthens else best.stop_checker.length
        return best.score / length**beams.length_penalty <= self._finished[-1].score

    def _send_shared(self) -> None:
        """Of the finished beams only the best can still win."""
        rivals = [*self._live.values(), *self._finished[:1]]
        shared = 0
        for entries in zip(*(beam.unsent for beam in rivals), strict=False):
            if any(token != entries[0][0] for token, _ in entries):
                break
            shared += 1
        if shared:
            self._send(0, self._sent, rivals[0].unsent[:shared])
            for beam in (*self._live.values(), *self._finished):
                beam.unsent = beam.unsent[shared:]

    def _send_finished(self) -> None:
        if len(self._finished) < self.request.n:
            raise RequestError(f"Beam search found only {len(self._finished)} answers.", "n")
        for index, beam in enumerate(self._finished[: self.request.n]):
            self._send(index, self._sent.fork(), beam.unsent, beam.score)

    def _send(
        self,
        index: int,
        stop_checker: StopChecker,
        entries: tuple[tuple[int, TokenLogprobs], ...],
        score: float | None = None,
    ) -> None:
        tokens = [token for token, _ in entries]
        text = "".join([stop_checker.add(token) for token in tokens])
        logprobs = None if self.request.logprobs is None else [entry for _, entry in entries]
        self.output.deltas.append(
            Delta(index, tokens, text, logprobs, stop_checker.finish_reason, score)
        )
