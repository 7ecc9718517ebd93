"""Records a request's answers as they arrive, so that another worker can continue them."""

from dataclasses import dataclass, field, replace

from ...workers.common.protocol.errors import RequestError
from ...workers.common.protocol.outputs import Delta, Output, Prefill, WeightSpan
from ...workers.common.protocol.requests import Progress, Request
from ...workers.common.protocol.worker_info import WorkerInfo


@dataclass(slots=True)
class _Choice:
    """What has arrived of one of the request's `n` answers."""

    token_ids: list[int] = field(default_factory=list)
    characters: int = 0
    finish_reason: str | None = None
    # How much of the above a worker that has restarted a beam search has yet to repeat.
    tokens_to_skip: int = 0
    characters_to_skip: int = 0

    def skip_repeated(self, delta: Delta) -> None:
        """Cut from `delta` what the client has already, after checking that the tokens agree."""
        count = min(self.tokens_to_skip, len(delta.token_ids))
        start = len(self.token_ids) - self.tokens_to_skip
        self.tokens_to_skip -= count
        ended_early = delta.finish_reason and self.tokens_to_skip
        if ended_early or delta.token_ids[:count] != self.token_ids[start : start + count]:
            raise RequestError(
                "A worker was lost, and the search came out differently on the next."
            )
        del delta.token_ids[:count]
        if delta.logprobs:
            del delta.logprobs[:count]
        characters = min(self.characters_to_skip, len(delta.text))
        self.characters_to_skip -= characters
        delta.text = delta.text[characters:]


class Transcript:
    """A request, and the tokens that workers have generated for it so far."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.prefill: Prefill | None = None  # from the first worker to send one
        self.tokens = 0  # of all the answers together
        self._choices = [_Choice() for _ in range(request.n)]
        # Each version of the weights in turn, with the lengths of the answers when it took over.
        self._versions: list[tuple[tuple[str, str], list[int]]] = []

    @property
    def finish_reason(self) -> str:
        """The outcome that the metrics give. An answer that was cut off decides it."""
        reasons = {choice.finish_reason for choice in self._choices}
        if "abort" in reasons:
            return "cancelled"
        return "length" if "length" in reasons else "stop"

    def use_weights(self, worker_info: WorkerInfo) -> None:
        """Note which weights will have made the outputs that are recorded from now on."""
        if worker_info.version:
            names = worker_info.weight_version, worker_info.version.id
            if not self._versions or self._versions[-1][0] != names:
                self._versions.append((names, [len(each.token_ids) for each in self._choices]))

    def aborted(self) -> Output:
        """Return the output that ends every unfinished answer where it stands."""
        logprobs = self.request.logprobs is not None
        deltas = [
            Delta(index, [], "", [] if logprobs else None, "abort")
            for index, choice in enumerate(self._choices)
            if not choice.finish_reason
        ]
        for choice in self._choices:
            choice.tokens_to_skip = choice.characters_to_skip = 0
        return Output(self.request.id, deltas, Prefill(0, 0.0), finished=True)

    def record(self, output: Output) -> None:
        """Record an output, after cutting from it all that an earlier worker has sent."""
        if self.prefill:
            output.prefill = None
        else:
            self.prefill = output.prefill
            if self.prefill and self._versions:
                (_, self.prefill.model_version), _ = self._versions[-1]
        for delta in output.deltas:
            choice = self._choices[delta.index]
            if choice.tokens_to_skip or choice.characters_to_skip:
                choice.skip_repeated(delta)
            choice.token_ids += delta.token_ids
            choice.characters += len(delta.text)
            choice.finish_reason = delta.finish_reason
            self.tokens += len(delta.token_ids)
            if delta.finish_reason and self._versions:
                delta.weight_versions = self._spans(delta.index)

    def remainder(self, request_id: str) -> Request:
        """Return the request for the next worker. A beam search starts over; others resume."""
        request = replace(self.request, id=request_id)
        if not self.prefill:
            return request
        request = replace(request, prompt_logprobs=False)
        if request.beams:
            for choice in self._choices:
                choice.tokens_to_skip = len(choice.token_ids)
                choice.characters_to_skip = choice.characters
            return request
        progress = (
            Progress(tuple(choice.token_ids), bool(choice.finish_reason))
            for choice in self._choices
        )
        return replace(request, resume=tuple(progress))

    def _spans(self, index: int) -> list[WeightSpan]:
        """Return which weights made which tokens of one answer."""
        starts = [lengths[index] for _, lengths in self._versions]
        ends = [*starts[1:], len(self._choices[index].token_ids)]
        return [
            WeightSpan(*names, start, end)
            for (names, _), start, end in zip(self._versions, starts, ends, strict=True)
            if start < end
        ]
