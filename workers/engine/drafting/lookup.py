"""Drafts by n-gram lookup in the sequence itself, the request's prediction and earlier outputs."""

from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from time import perf_counter

from ..sequence import Sequence
from .corpus import LONGEST_MATCH, SEPARATOR, Corpus
from .drafter import DraftKind, Proposal

_OWN, _PREDICTION, _HISTORY = range(3)  # the texts that a match can come from
_LENGTH_CLASSES = (1, 2, 3, 4, 6, 9, 16, LONGEST_MATCH)  # acceptance is measured for each
_MIN_FOLLOWED_LENGTH = 4  # a shorter match is not carried from one step to the next
_MAX_MATCHES = 16
_CORPUS_TOKENS = 1 << 17  # of earlier outputs, for each cache identity
_FORKED_TOKENS = 1 << 18  # the most that the samples of one request may index between them
# This fraction of a step may be spent on sequences whose last lookup did not pay for itself.
_PROBING_FRACTION = 0.005

# (length, corpus, position of the next token in it, source). Plain tuples are quicker to make.
_Match = tuple[int, Corpus, int, int]


class OutputHistory:
    """The outputs of finished requests, kept apart by cache identity, so by salt and adapter."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self.corpora: OrderedDict[bytes, Corpus] = OrderedDict()  # least recently added to first
        self._tenants: dict[bytes, set[str]] = {}  # of each corpus; several if they share a cache

    def add(self, root: bytes, output: "array[int]", tenant: str = "") -> None:
        """Add an output under a cache identity's root hash. A full corpus loses its older part."""
        self._tenants.setdefault(root, set()).add(tenant)
        corpus = self.corpora.pop(root, None)
        self.nbytes -= corpus.nbytes if corpus else 0
        output = output[-_CORPUS_TOKENS // 2 :] + array("i", [SEPARATOR])
        if corpus is None or len(corpus) + len(output) > _CORPUS_TOKENS:
            corpus = Corpus(corpus.tokens[-_CORPUS_TOKENS // 2 :] if corpus else ())
        corpus.extend(output)
        self.corpora[root] = corpus
        self.nbytes += corpus.nbytes
        while self.nbytes > self.max_bytes:
            self._drop(next(iter(self.corpora)))

    def clear(self, tenant: str | None) -> None:
        """Drop every corpus that holds text of this tenant, or all of them."""
        for root, tenants in list(self._tenants.items()):
            if tenant is None or tenant in tenants:
                self._drop(root)

    def _drop(self, root: bytes) -> None:
        self.nbytes -= self.corpora.pop(root).nbytes
        del self._tenants[root]


@dataclass(slots=True)
class _LookupState:
    """Where one sequence's drafts are looked up."""

    own: Corpus  # the sequence's tokens
    prediction: Corpus | None
    followed: list[_Match]  # the best matches when the sequence had `len(own)` tokens
    promising: bool = True  # whether the last lookup was expected to save more time than it took


class LookupDrafter:
    """Proposes what followed the sequence's last tokens elsewhere. The matches vote on it."""

    def __init__(self, history: OutputHistory | None = None) -> None:
        self._history = history
        self._states: dict[Sequence, _LookupState] = {}
        # These sequences were running during a reset, so their outputs are not added to the
        # history.
        self._withheld: set[Sequence] = set()
        self._credit_s = 0.0
        self._turn = 0  # rotates which sequence is looked up first

    def propose(self, proposals: list[Proposal], token_s: float) -> None:
        """Look up drafts for every sequence whose last lookup saved more time than it took.

        The other sequences take turns, for as long as there is credit. Credit comes from the time
        that lookups have saved, and from a small fraction of each step.
        """
        step_s = token_s * len(proposals)
        self._credit_s = min(max(self._credit_s, -step_s) + _PROBING_FRACTION * step_s, step_s)
        first = self._turn % len(proposals)
        for proposal in proposals[first:] + proposals[:first]:
            sequence = proposal.sequence
            state = self._states.get(sequence)
            if not state and _too_many_copies(sequence):
                continue
            promising = state.promising if state else sequence.seq_group.request.prediction
            if not promising:
                if self._credit_s <= 0:
                    continue
                self._turn += 1
            started = perf_counter()
            state = state or self._start(sequence)
            self._fill(proposal, state)
            gain = sum([max(0.0, chance - proposal.min_chance) for chance in proposal.chances])
            saved_s = gain * token_s - (perf_counter() - started)
            self._credit_s += saved_s
            state.promising = saved_s > 0

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        if sequence in self._withheld:
            self._withheld.remove(sequence)
        elif self._history:
            request, root = sequence.seq_group.request, sequence.seq_group.hasher.root
            self._history.add(root, sequence.tokens[len(request.prompt) :], request.tenant.id)

    def reset(self, tenant: str | None, running: Collection[Sequence]) -> None:
        if self._history:
            self._history.clear(tenant)
            self._withheld.update(running)
            for state in self._states.values():  # a match would keep a dropped corpus alive
                state.followed = [match for match in state.followed if match[3] != _HISTORY]

    def _start(self, sequence: Sequence) -> _LookupState:
        request = sequence.seq_group.request
        prompt = Corpus(sequence.tokens[: len(request.prompt)])
        state = self._states[sequence] = _LookupState(prompt, None, [])
        if request.prediction:  # trust it from its first token
            state.prediction = Corpus(request.prediction)
            state.followed = [(LONGEST_MATCH // 2, state.prediction, state.own.first, _PREDICTION)]
        return state

    def _fill(self, proposal: Proposal, state: _LookupState) -> None:
        """Add the token with the most votes, and go on with the matches that voted for it."""
        matches = state.followed = self._matches(proposal.sequence, state)
        ahead = 0
        while votes := _votes(matches, ahead):
            token = max(votes, key=votes.__getitem__)
            matches = [match for match in matches if _token(match, ahead) == token]
            length, _, _, source = matches[0]
            agreement = _agreement(votes[token] / sum(votes.values()), len(matches))
            kind = _kind(source, bisect_right(_LENGTH_CLASSES, length + ahead), agreement)
            from_prediction = any(origin == _PREDICTION for _, _, _, origin in matches)
            if not proposal.add(token, kind, from_prediction):
                break
            ahead += 1

    def _matches(self, sequence: Sequence, state: _LookupState) -> list[_Match]:
        """Return the best matches, longest first.

        A match from the last lookup is kept if the sequence has gone on copying it. The index tries
        only the newest occurrences of an n-gram, so it might not find that match again.
        """
        tokens = sequence.tokens
        new = tokens[len(state.own) :]
        state.own.extend(new)
        by_location = {
            (corpus, position + len(new)): (length + len(new), source)
            for length, corpus, position, source in state.followed
            if length >= _MIN_FOLLOWED_LENGTH
            and corpus.tokens[position : position + len(new)] == new
        }
        root = sequence.seq_group.hasher.root
        history = self._history.corpora.get(root) if self._history else None
        for source, corpus in enumerate((state.own, state.prediction, history)):
            if corpus is None:
                continue
            for position, length in corpus.matches(tokens).items():
                by_location.setdefault((corpus, position), (length, source))
        matches = [
            (length, corpus, position, source)
            for (corpus, position), (length, source) in by_location.items()
        ]
        matches.sort(key=lambda match: (-match[0], match[3] != _PREDICTION))
        return matches[:_MAX_MATCHES]


def _too_many_copies(sequence: Sequence) -> bool:
    """Return whether indexing the prompt once for each of the request's samples costs too much."""
    request = sequence.seq_group.request
    return (request.n - 1) * (len(request.prompt) + len(request.prediction)) > _FORKED_TOKENS


def _token(match: _Match, ahead: int) -> int:
    """Return the token that a match predicts `ahead` tokens on, or the separator for none."""
    _, corpus, position, source = match
    tokens = corpus.tokens
    if position + ahead < len(tokens):
        return tokens[position + ahead]
    period = len(tokens) - position  # a sequence that copies its own end is in a loop
    return tokens[position + ahead % period] if source == _OWN and period > 0 else SEPARATOR


def _agreement(vote_fraction: float, voters: int) -> int:
    """Grade a token's support from 0, for disputed, to 3, for several matches that all agree."""
    if vote_fraction == 1:
        return 3 if voters > 1 else 2
    return 1 if vote_fraction > 0.6 else 0


def _votes(matches: list[_Match], ahead: int) -> dict[int, float]:
    """Return the votes for each token. A match's weight is the square of its length."""
    votes: dict[int, float] = {}
    for match in matches:
        if (token := _token(match, ahead)) != SEPARATOR:
            votes[token] = votes.get(token, 0.0) + min(match[0] + ahead, 4 * LONGEST_MATCH) ** 2
    return votes


@cache
def _kind(source: int, length_class: int, agreement: int) -> DraftKind:
    """Return the kind of such drafts. Its prior grows with match length and agreement."""
    length = _LENGTH_CLASSES[length_class - 1]
    return DraftKind((source, length_class, agreement), length / (length + 5 - agreement))
