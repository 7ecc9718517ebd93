"""What a worker sends back for a request."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import Struct

from .errors import RequestError

FinishReason = Literal["stop", "length", "abort"]


class TokenLogprobs(NamedTuple):
    """A token's logprob and its alternatives, as the request's `logprobs_mode` defines them."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (token id, logprob), best first
    rank: int = 0  # the token's place among all tokens, from 1; 0 unless it was asked for
    sampling_mask: tuple[int, ...] = ()  # the ids that it was sampled from, if asked for


class WeightSpan(Struct, frozen=True):
    """Says which weights generated the tokens `start:end` of an answer."""

    version: str  # the trainer's name for the weights, or else `model_version`
    model_version: str  # the digest of the weights, config and tokenizer
    start: int
    end: int


class Delta(Struct, gc=False):
    """The next piece of one answer.

    The text lags behind the ids while it ends in part of a character, or of a stop string.
    """

    index: int
    token_ids: list[int]
    text: str
    logprobs: list[TokenLogprobs] | None = None  # one for each id, when asked for
    finish_reason: FinishReason | None = None
    score: float | None = None  # of a finished beam
    stop_string: str | None = None  # the request's stop string that ended the answer, if one did
    weight_versions: list[WeightSpan] | None = None  # set by the router, on the last delta

    def extend(self, later: "Delta") -> None:
        """Append the next delta of the same answer to this one."""
        self.token_ids += later.token_ids
        self.text += later.text
        if self.logprobs is None:
            self.logprobs = later.logprobs and list(later.logprobs)
        else:
            self.logprobs += later.logprobs or ()
        self.finish_reason = later.finish_reason
        self.score = later.score
        self.stop_string = later.stop_string
        self.weight_versions = later.weight_versions


@dataclass(slots=True)
class Prefill:
    """Facts about the prompt. Each worker of a request sends them with its first output."""

    cached_tokens: int  # found at first admission; recomputing after a preemption adds nothing
    queue_s: float
    logprobs: list[TokenLogprobs] | None = None  # of the prompt's tokens from the second on
    load_s: float = 0.0  # waited for KV from a tier or a peer; not part of `queue_s`
    model_version: str = ""  # set by the router: the version that began the answers


class Output(Struct):
    """What one step has produced for one request."""

    request_id: str
    deltas: list[Delta] = []
    prefill: Prefill | None = None
    accepted_prediction_tokens: int = 0  # since the previous output
    rejected_prediction_tokens: int = 0
    finished: bool = False
    error: RequestError | None = None  # comes with `finished`

    def extend(self, later: "Output") -> None:
        """Merge the next output into this one, for a consumer that has fallen behind."""
        by_index = {delta.index: delta for delta in self.deltas}
        for delta in later.deltas:
            if delta.index in by_index:
                by_index[delta.index].extend(delta)
            else:
                self.deltas.append(delta)
        self.prefill = self.prefill or later.prefill
        self.accepted_prediction_tokens += later.accepted_prediction_tokens
        self.rejected_prediction_tokens += later.rejected_prediction_tokens
        self.finished = later.finished
        self.error = later.error
