"""Drafts by copying: from the sequence itself, the request's prediction and earlier outputs."""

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

_OWN, _PREDICTION, _HISTORY = range(3)
_LENGTH_CLASSES = (1, 2, 3, 4, 6, 9, 16, LONGEST_MATCH)
_TENANT_TOKENS = 1 << 17
_FORKED_TOKENS = 1 << 18  # the most that the samples of one request may index between them
_SPARE_TIME = 0.005  # the share of a step spent looking for matches that may not be there

_Match = tuple[int, Corpus, int, int]  # length, where, position, source


class OutputHistory:
    """Finished outputs, kept apart by cache identity, so by salt and adapter."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.nbytes = 0
        self.corpora: OrderedDict[bytes, Corpus] = OrderedDict()  # least recently added to first
        self._tenants: dict[bytes, set[str]] = {}  # of each corpus; several if they share a cache

    def add(self, root: bytes, output: "array[int]", tenant: str = "") -> None:
        self._tenants.setdefault(root, set()).add(tenant)
        corpus = self.corpora.pop(root, None)
        self.nbytes -= corpus.nbytes if corpus else 0
        output = output[-_TENANT_TOKENS // 2 :] + array("i", [SEPARATOR])
        if corpus is None or len(corpus) + len(output) > _TENANT_TOKENS:
            corpus = Corpus(corpus.tokens[-_TENANT_TOKENS // 2 :] if corpus else ())
        corpus.extend(output)
        self.corpora[root] = corpus
        self.nbytes += corpus.nbytes
        while self.nbytes > self.most_bytes:
            self._drop(next(iter(self.corpora)))

    def clear(self, tenant: str | None) -> None:
        for root, tenants in list(self._tenants.items()):
            if tenant is None or tenant in tenants:
                self._drop(root)

    def _drop(self, root: bytes) -> None:
        self.nbytes -= self.corpora.pop(root).nbytes
        del self._tenants[root]


@dataclass(slots=True)
class _LookupState:
    """Where one sequence's drafts are looked up."""

    own: Corpus
    prediction: Corpus | None
    followed: list[_Match]  # the best matches when the sequence had `len(own)` tokens
    promising: bool = True


class LookupDrafter:
    def __init__(self, history: OutputHistory | None = None) -> None:
        self._history = history
        self._states: dict[Sequence, _LookupState] = {}
        self._withheld: set[Sequence] = set()  # from the history, as they ran through a reset
        self._spare_s = 0.0
        self._turn = 0

    def propose(self, proposals: list[Proposal], token_s: float) -> None:
        """Sequences with no match to follow take turns, in time that drafts have saved."""
        step_s = token_s * len(proposals)
        self._spare_s = min(max(self._spare_s, -step_s) + _SPARE_TIME * step_s, step_s)
        first = self._turn % len(proposals)
        for proposal in proposals[first:] + proposals[:first]:
            sequence = proposal.sequence
            state = self._states.get(sequence)
            if not state and _too_many_copies(sequence):
                continue
            if not (state.promising if state else sequence.seq_group.request.prediction):
                if self._spare_s <= 0:
                    continue
                self._turn += 1
            started = perf_counter()
            state = state or self._start(sequence)
            self._fill(proposal, state)
            gain = sum([max(0.0, chance - proposal.min_chance) for chance in proposal.chances])
            saved_s = gain * token_s - (perf_counter() - started)
            self._spare_s += saved_s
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
            for state in self._states.values():  # a match refers to its corpus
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
        matches = state.followed = self._matches(proposal.sequence, state)
        ahead = 0
        while votes := _votes(matches, ahead):
            token = max(votes, key=votes.__getitem__)
            matches = [match for match in matches if _token(match, ahead) == token]
            length, _, _, source = matches[0]
            share = votes[token] / sum(votes.values())
            agreement = 3 if share == 1 and len(matches) > 1 else (share > 0.6) + (share == 1)
            kind = _kind(source, bisect_right(_LENGTH_CLASSES, length + ahead), agreement)
            if not proposal.add(token, kind, any(match[3] == _PREDICTION for match in matches)):
                break
            ahead += 1

    def _matches(self, sequence: Sequence, state: _LookupState) -> list[_Match]:
        """Longest first. A copy in progress is followed, however many look-alikes are newer."""
        tokens = sequence.tokens
        new = tokens[len(state.own) :]
        state.own.extend(new)
        matches = {
            (corpus, position + len(new)): (length + len(new), source)
            for length, corpus, position, source in state.followed
            if length >= _LENGTH_CLASSES[3] and corpus.tokens[position : position + len(new)] == new
        }
        root = sequence.seq_group.hasher.root
        history = self._history.corpora.get(root) if self._history else None
        for source, corpus in enumerate((state.own, state.prediction, history)):
            if corpus is None:
                continue
            for position, length in corpus.matches(tokens).items():
                matches.setdefault((corpus, position), (length, source))
        found = [(length, *place, source) for place, (length, source) in matches.items()]
        found.sort(key=lambda match: (-match[0], match[3] != _PREDICTION))
        return found[:16]


def _too_many_copies(sequence: Sequence) -> bool:
    request = sequence.seq_group.request
    return (request.n - 1) * (len(request.prompt) + len(request.prediction)) > _FORKED_TOKENS


def _token(match: _Match, ahead: int) -> int:
    tokens, position = match[1].tokens, match[2] + ahead
    if position < len(tokens):
        return tokens[position]
    period = len(tokens) - match[2]  # a sequence that copies its own end is in a loop
    return tokens[match[2] + ahead % period] if match[3] == _OWN and period > 0 else SEPARATOR


def _votes(matches: list[_Match], ahead: int) -> dict[int, float]:
    votes: dict[int, float] = {}
    for match in matches:
        if (token := _token(match, ahead)) != SEPARATOR:
            votes[token] = votes.get(token, 0.0) + min(match[0] + ahead, 4 * LONGEST_MATCH) ** 2
    return votes


@cache
def _kind(source: int, length_class: int, agreement: int) -> DraftKind:
    length = _LENGTH_CLASSES[length_class - 1]
    return DraftKind((source, length_class, agreement), length / (length + 5 - agreement))
