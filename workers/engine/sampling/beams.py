"""Beam search, with the finishing and early-stopping rules of transformers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from heapq import merge
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from ...common.protocol.errors import RequestError
from ...common.protocol.outputs import Delta, Output, TokenLogprobs
from ...common.protocol.requests import Beams, Sampling
from ..sequence import Sequence, SequenceGroup
from ..step import SamplingRequest
from .request_state import Branch, RequestState
from .stops import StopChecker
from .vocabulary import Vocabulary

_STOP_CHECKS_PER_BEAM = 4  # bounds the candidates that are detokenized in one step

_Entries = tuple[tuple[int, TokenLogprobs], ...]  # tokens with their logprobs


@dataclass(slots=True)
class _Beam:
    stop_checker: StopChecker
    unsent: _Entries = ()
    score: float = 0.0  # the sum of its logprobs; once finished, with the length penalty applied
    candidates: tuple[tuple[int, float], ...] = ()  # (token, logprob) to go on with, best first


class _Extension(NamedTuple):
    """A beam with one more token."""

    score: float
    sequence: Sequence
    token: int
    logprob: float


class BeamSearch(RequestState):
    """Asks each step for every beam's top logprobs, and keeps the best extensions."""

    def __init__(self, seq_group: SequenceGroup, vocabulary: Vocabulary, beams: Beams) -> None:
        super().__init__(seq_group, vocabulary)
        stops = self.request.stops
        self._beams = beams
        self._suppressed = vocabulary.suppressed
        self._max_extensions = max(2, 1 + len(stops.token_ids)) * beams.width  # as in transformers
        # One beam may have to supply all that go on, after its stop tokens and some other stops.
        spare = beams.width if stops.strings or stops.token_sequences else 0
        candidates = min(self._max_extensions, beams.width + len(stops.token_ids) + spare)
        # Candidates are the model's own best tokens, so the suppressed ones may be among them.
        candidates += len(self._suppressed.after(0))
        self._params = replace(
            self._sampler_params(0),
            sampling=Sampling(),
            temperature=0.0,
            logprobs=min(max(candidates, self._num_alternatives()), vocabulary.size),
        )
        start = StopChecker(stops, vocabulary.decoder(self.request.shown_ids), self.request.prompt)
        self._sent = start.fork()  # has seen the tokens that were streamed
        self._live = {seq_group.add_sequence(): _Beam(start)}
        self._finished: list[_Beam] = []  # best first
        self._unanswered = 0  # sampling requests in steps that have not been committed

    def sampling_request(
        self, sequence: Sequence, chunk_index: int, drafts: list[int]
    ) -> SamplingRequest:
        self._unanswered += 1
        return SamplingRequest(chunk_index, self._params)

    def extend_beams(
        self,
        logprobs: Mapping[Sequence, list[TokenLogprobs] | None],
        output: Output,
        branch: Branch,
    ) -> None:
        """Take a step's logprobs. Once every beam has them, choose the beams that go on."""
        for sequence, entries in logprobs.items():
            if not entries:
                raise RequestError("The model's logits are not finite.")
            self._live[sequence].candidates = entries[0].top
        self._unanswered -= len(logprobs)
        if self._unanswered or any(each.computed < len(each.tokens) for each in self._live):
            return  # the step's token budget did not cover all beams
        chosen = self._select()
        if not chosen or self._is_decided(chosen[0][1]):
            branch(self.seq_group, [])
            output.deltas += self._final_deltas()
            return
        pairs = [(parent, [beam.unsent[-1][0]]) for parent, beam in chosen]
        sequences = branch(self.seq_group, pairs)
        self._live = {child: beam for child, (_, beam) in zip(sequences, chosen, strict=True)}
        if self.request.n == 1:
            self._stream_common_prefix(output)

    def _select(self) -> list[tuple[Sequence, _Beam]]:
        """Return the beams that go on, each with its parent's sequence, best first.

        An extension that ends the answer is kept only if it ranks within the beam width.
        """
        stops, width = self.request.stops, self._beams.width
        ranked = merge(*map(self._extensions, self._live), key=attrgetter("score"), reverse=True)
        eligible = (
            (rank, extension)
            for rank, extension in enumerate(islice(ranked, self._max_extensions))
            if rank < width or extension.token not in stops.token_ids
        )
        chosen = []
        for rank, extension in islice(eligible, _STOP_CHECKS_PER_BEAM * width):
            beam = self._extended(extension)
            if not beam.stop_checker.finish_reason:
                chosen.append((extension.sequence, beam))
                if len(chosen) == width:
                    break
            elif rank < width:
                beam.score /= beam.stop_checker.length**self._beams.length_penalty
                self._finished.append(beam)
        self._finished.sort(key=attrgetter("score"), reverse=True)
        del self._finished[width:]
        return chosen

    def _extensions(self, sequence: Sequence) -> Iterator[_Extension]:
        """Yield a beam's allowed extensions, best first."""
        beam, stops = self._live[sequence], self.request.stops
        may_stop = beam.stop_checker.length >= stops.min_tokens
        suppressed = self._suppressed.after(beam.stop_checker.length)
        for token, logprob in beam.candidates:
            if token not in suppressed and (may_stop or token not in stops.token_ids):
                yield _Extension(beam.score + logprob, sequence, token, logprob)

    def _extended(self, extension: _Extension) -> _Beam:
        parent = self._live[extension.sequence]
        alternatives = parent.candidates[: self.request.logprobs or 0]
        rank = 1 + parent.candidates.index((extension.token, extension.logprob))
        entry = extension.token, TokenLogprobs(extension.logprob, alternatives, rank)
        beam = _Beam(parent.stop_checker.fork(), (*parent.unsent, entry), extension.score)
        beam.stop_checker.add(extension.token)
        return beam

    def _is_decided(self, best: _Beam) -> bool:
        """Return whether the search can stop, given the best beam that has not finished."""
        beams = self._beams
        if len(self._finished) < beams.width:
            return False
        if beams.early_stopping is True or beams.width == 1:  # one beam is greedy search
            return True
        longer_may_win = beams.early_stopping == "never" and beams.length_penalty > 0
        length = self.request.stops.max_tokens if longer_may_win else best.stop_checker.length
        return best.score / length**beams.length_penalty <= self._finished[-1].score

    def _stream_common_prefix(self, output: Output) -> None:
        """Send the tokens shared by all beams that can still win: live, or the best finished."""
        rivals = [*self._live.values(), *self._finished[:1]]
        shared = 0
        for entries in zip(*(beam.unsent for beam in rivals), strict=False):
            if any(token != entries[0][0] for token, _ in entries):
                break
            shared += 1
        if shared:
            output.deltas.append(self._delta(0, self._sent, rivals[0].unsent[:shared]))
            for beam in (*self._live.values(), *self._finished):
                beam.unsent = beam.unsent[shared:]

    def _final_deltas(self) -> list[Delta]:
        if len(self._finished) < self.request.n:
            raise RequestError(f"Beam search found only {len(self._finished)} answers.", "n")
        return [
            self._delta(index, self._sent.fork(), beam.unsent, beam.score)
            for index, beam in enumerate(self._finished[: self.request.n])
        ]

    def _delta(
        self, index: int, stop_checker: StopChecker, entries: _Entries, score: float | None = None
    ) -> Delta:
        tokens = [token for token, _ in entries]
        text = "".join([stop_checker.add(token) for token in tokens])
        logprobs = None if self.request.logprobs is None else [entry for _, entry in entries]
        reason, stop_string = stop_checker.finish_reason, stop_checker.stop_string
        return Delta(index, tokens, text, logprobs, reason, score, stop_string)
