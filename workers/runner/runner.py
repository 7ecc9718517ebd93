"""The model runner: computes a step's forward pass on a decoder, and samples from its logits."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.protocol.errors import InvalidRequest
from ..common.protocol.outputs import TokenLogprobs
from ..common.protocol.requests import Request
from ..common.protocol.worker_info import Capacity
from ..engine.step import (
    MAX_STEP_DRAFTS,
    Constraints,
    DecodeRows,
    HeadDrafts,
    PromptLogprobsRequest,
    Step,
    StepResult,
)
from ..models.decoder import Decoder
from ..models.lora import AdapterWeights
from .adapters import Adapters
from .head import HeadRunner, ReplaysWithHead
from .head_steps import StepWithHead
from .image_inputs import ImageInputs
from .images import HeldFeatures, ImageEncoder, RequestImages
from .inputs import Inputs
from .recurrent import copy_last_states, state_chunks
from .replay import Buckets, Replays
from .sampler import PendingSamples, Sampler

Scorer = Callable[[], list[TokenLogprobs]]  # computes one chunk's prompt logprobs


class RequestResources(NamedTuple):
    """Keeps a request's adapter and image features alive for as long as the request."""

    adapter: AdapterWeights | None
    images: RequestImages | None


class StepFuture:
    """A launched step. The thread that wants its result reads it back, with no hand-over."""

    samples: PendingSamples  # set once the step has its constraints
    drafts: Callable[[], list[list[int]]]  # set if the model has a head

    def __init__(self, step: Step, logits: Tensor, scorers: list[Scorer]) -> None:
        self.step = step
        self.logits = logits
        self.scorers = scorers  # emptied once they have run
        self._result: StepResult | None = None

    def result(self) -> StepResult:
        if self._result is None:
            self._result = self.samples.read()
            self._result.prompt_logprobs.extend(score() for score in self.scorers)
            self.scorers = []
        return self._result


class ModelRunner:
    """The engine's `Runner` for one device. It owns the KV cache's memory and all step buffers."""

    def __init__(
        self,
        decoder: Decoder,
        capacity: Capacity,
        buckets: Buckets | None = None,
        adapters: Adapters | None = None,
        images: HeldFeatures | None = None,
    ) -> None:
        self.decoder = decoder
        self.capacity = capacity
        self.adapters = adapters
        self.asynchronous = decoder.kernels.device.type != "cpu"
        self._last: StepFuture | None = None
        kernels, vocabulary = decoder.kernels, decoder.model.vocabulary
        logit_rows = min(capacity.step_tokens, capacity.sequences + MAX_STEP_DRAFTS)
        self.cache = decoder.allocate_cache(capacity.blocks, capacity.block_size)
        self.states = None
        if capacity.states:
            self.states = decoder.allocate_states(capacity.states, capacity.log_rows)
        self.logits = torch.empty(
            logit_rows, vocabulary, dtype=torch.float32, device=kernels.device
        )
        self.sampler = Sampler(kernels, capacity.sequences, logit_rows, vocabulary)
        self.inputs = Inputs(capacity, kernels.device)
        self.images = images
        run_layers = partial(decoder.run_layers, cache=self.cache, memory=self.states)
        kind = ReplaysWithHead if decoder.head else Replays
        self.replays = kind(decoder, self.inputs, run_layers, capacity, buckets)
        self.head: HeadRunner | None = None
        self._with_head: StepWithHead | None = None  # of the last step
        if isinstance(self.replays, ReplaysWithHead):
            self.head = HeadRunner(decoder, capacity, buckets, self.cache, self.logits)
            self.replays.head = self.head

    @property
    def images(self) -> HeldFeatures | None:
        """The features of images. Whoever replaces `decoder` must set this afterwards."""
        return self._images

    @images.setter
    def images(self, images: HeldFeatures | None) -> None:
        self._images = images
        self._image_inputs = None
        if images and self.decoder.model.image_use:
            self._image_inputs = ImageInputs(self.decoder, self.inputs, images)

    def prepare(self, request: Request) -> RequestResources:
        adapter = images = None
        if request.adapter:
            if not self.adapters:
                raise InvalidRequest("This model serves no LoRA adapters.", "model")
            adapter = self.adapters.load(request.adapter)
        if request.media:
            if not (self._image_inputs and isinstance(self.images, ImageEncoder)):
                raise InvalidRequest("This model takes no images.", "messages")
            images = RequestImages(self._encoder, request, self.capacity.step_tokens)
        return RequestResources(adapter, images)

    def _encoder(self) -> ImageEncoder:
        assert isinstance(self.images, ImageEncoder)
        return self.images

    def resident_adapters(self) -> frozenset[bytes]:
        return self.adapters.resident if self.adapters else frozenset()

    def forget_images(self) -> None:
        if self.images:
            self.images.clear_cache()

    def submit(self, step: Step) -> StepFuture:
        """Launch a step. A GPU only queues the launches; the CPU has run them on return."""
        if self._last and self._last.scorers:
            self._last.result()  # its scorers read hidden states that this step overwrites
        chunk_starts, sampled = self.forward(step)
        scorers: list[Scorer] = [
            partial(self._prompt_logprobs, request, chunk_starts[request.chunk_index])
            for request in step.prompt_logprobs_requests
        ]
        self._last = StepFuture(step, self._logits(sampled), scorers)
        self._sampled = sampled
        if self._with_head:
            self._last.drafts = self._with_head.drafts
        if step.decodes.constraints is not None:
            self.constrain(step.decodes.constraints)
        return self._last

    def constrain(self, constraints: Constraints) -> None:
        assert self._last
        last, with_head = self._last, self._with_head
        correct = with_head.correct if with_head else None
        last.samples = self.sampler.launch(last.logits, last.step, constraints, correct)
        if with_head and self.decoder.head:
            with_head.after_sampling(self.decoder.head, self.cache, self._sampled)

    def draft(self, rows: DecodeRows | None) -> HeadDrafts:
        assert self.head
        return self.head.draft_for_host(rows)

    def forward(self, step: Step) -> tuple[list[int], slice | Tensor]:
        """Run the model. Return where each chunk starts, and which tokens to sample from."""
        decoder, staging = self.decoder, self.inputs.staging
        decodes, query_chunks = step.decodes, step.chunks
        adapter_slots = None
        if self.adapters:
            digests = [*decodes.adapters, *[chunk.adapter for chunk in query_chunks]]
            adapter_slots = self.adapters.slots(digests)
        num_sequences = len(decodes) + len(query_chunks)
        num_tokens = decodes.num_tokens + sum([len(chunk.tokens) for chunk in query_chunks])
        shape = self.replays.fit(num_tokens, num_sequences, adapter_slots is not None)
        starts = self.inputs.fill(query_chunks, shape, adapter_slots, decodes)
        chunk_starts = starts[len(decodes) : num_sequences + 1].tolist()
        logit_rows = decodes.num_tokens + sum(
            [1 + request.drafts for request in step.sampling_requests]
        )
        if logit_rows < num_tokens:
            staging.write("rows", _sampled_rows(step, chunk_starts))
        if step.copies:
            staging.write("copies", list(chain.from_iterable(step.copies)))
        if self._image_inputs:
            self._image_inputs.stage(step, starts)
        staging.upload()

        if decodes.carried and not self.head:
            self.sampler.gather_last_tokens(staging.device["tokens"][: len(decodes)])
        if step.copies and decoder.layout.depth:
            pairs = staging.device["copies"][: 2 * len(step.copies)].view(-1, 2)
            decoder.kernels.copy_blocks(self.cache, pairs)
        batch, run_layers = self.replays.prepare(shape)
        if self.head:
            self._with_head = StepWithHead(step, batch, self.sampler)
            self._with_head.draft(self.head, staging)
        decoder.embed(batch.tokens)
        if self.adapters:
            self.adapters.adapt_embeddings(batch)
        if self._image_inputs:
            self._image_inputs.write_features()
        run_layers()
        if self.states:
            copy_last_states(state_chunks(decodes, query_chunks), starts, self.states.slots)
        if self._with_head:
            self._with_head.after_layers(self.states)
        if logit_rows < num_tokens:
            return chunk_starts, staging.device["rows"][:logit_rows]
        return chunk_starts, slice(num_tokens)

    def _logits(self, tokens: slice | Tensor) -> Tensor:
        """Return the logits that follow these tokens of the last step."""
        states = self.decoder.hidden
        hidden = states[tokens] if isinstance(tokens, slice) else states.index_select(0, tokens)
        rows = hidden.shape[0]
        logits = self.logits[:rows]
        if rows and self.adapters:
            self.adapters.logits(hidden, tokens, logits)
        elif rows:
            self.decoder.logits(hidden, logits)
        return logits

    def _prompt_logprobs(
        self, request: PromptLogprobsRequest, chunk_start: int
    ) -> list[TokenLogprobs]:
        """Score a chunk a few rows at a time, so that its logits fit the sampler's buffer."""
        first = chunk_start + request.offset
        count = len(request.targets)
        logprobs = []
        for start in range(0, count, len(self.logits)):
            rows = slice(start, min(count, start + len(self.logits)))
            logits = self._logits(slice(first + rows.start, first + rows.stop))
            logprobs += self.sampler.score(logits, request.targets[rows], request.logprobs)
        return logprobs


def _sampled_rows(step: Step, chunk_starts: Sequence[int]) -> list[int]:
    """Return the indices of the fed tokens whose logits the sampler needs."""
    rows = list(range(step.decodes.num_tokens))
    for request in step.sampling_requests:
        end = chunk_starts[request.chunk_index + 1]
        rows += range(end - request.drafts - 1, end)
    return rows
