"""Runs a model's drafting head: its passes, and the sampling of its drafts."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from math import exp
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.sampling import Logprobs, SamplerOutput, Strategy
from ..common.protocol.worker_info import Capacity
from ..engine.step import MAX_STEP_DRAFTS, DecodeRows, HeadDrafts, HeadLimits, Step
from ..models.decoder import Decoder
from ..models.heads.base import Head, HeadForward
from ..models.heads.chain import ChainHead
from ..models.layers.base import ForwardBatch
from .carrying import move_rows
from .inputs import Inputs, Shape
from .replay import Buckets, Replays
from .sampling_inputs import SamplingInputs
from .staging import Staging

_MAX_DRAFTS = 64  # the most that `speculation.max_drafts` allows


def head_limits(head: Head, capacity: Capacity) -> HeadLimits:
    """Return what a head can draft at once, for a worker with this capacity."""
    rows = min(capacity.sequences, MAX_STEP_DRAFTS, capacity.step_tokens // head.pass_tokens)
    return HeadLimits(head.kind, head.max_drafts or _MAX_DRAFTS, rows, head.pass_tokens)


class _Views(NamedTuple):
    """The output buffers, cut to a number of rows once, since a draft is too short to redo that."""

    rows: int
    logits: Tensor
    sampled: SamplerOutput
    logprobs: Logprobs
    no_alternatives: Tensor  # zeros

    @classmethod
    def of(cls, logits: Tensor, outputs: dict[str, Tensor], rows: int) -> "_Views":
        own = {name: buffer[:rows] for name, buffer in outputs.items()}
        top = own["top_token"][:, None], own["top_value"][:, None]
        logprobs = Logprobs(own["confidences"], *top)
        sampled = SamplerOutput(own["tokens"], own["counts"])
        return cls(rows, logits[:rows], sampled, logprobs, own["none"])


class HeadRunner:
    """Drafts for decoding rows, one depth at a time, without waiting for the device.

    The head samples with the target's noise for the same position, so that the two tend to pick the
    same token at any temperature.
    """

    def __init__(
        self,
        decoder: Decoder,
        capacity: Capacity,
        buckets: Buckets | None,
        cache: Tensor,
        logits: Tensor,
    ) -> None:
        """The head borrows the target's buffer of `logits`, which is free between its steps."""
        assert decoder.head
        head = decoder.head.module
        self._kernels = kernels = decoder.kernels
        self._cache = cache
        self._logits = logits
        self._buckets = buckets
        self.limits = head_limits(head, capacity)
        rows = self.limits.max_rows
        own = replace(capacity, sequences=rows, step_tokens=rows * head.pass_tokens, states=0)
        self._inputs = Inputs(own, kernels.device)
        self._sampling = SamplingInputs(rows, rows, logits.shape[1], kernels.device)
        ints, floats = (torch.int32, rows), (torch.float32, rows)
        indices = (torch.int64, MAX_STEP_DRAFTS)
        plan = {"depths": ints, "rows": ints, "sources": indices, "targets": indices}
        self._plan = Staging(plan, kernels.device)
        outputs = {"tokens": ints, "confidences": floats, "counts": ints, "none": ints}
        self._outputs = Staging(outputs | {"top_token": ints, "top_value": floats}, kernels.device)
        self._views_of = lru_cache(None)(partial(_Views.of, logits, self._outputs.device))
        self.use(decoder)

    def use(self, decoder: Decoder) -> None:
        """Draft with this decoder's head from now on."""
        assert decoder.head
        self._head = decoder.head
        self._passes = lru_cache(None)(self._record)

    def release(self) -> None:
        """Let go of the head's weights. Nothing can run until `use` is called."""
        for name in ("_head", "_passes", "_forward", "_run"):
            vars(self).pop(name, None)

    def record_buckets(self) -> None:
        """Record a CUDA graph for every padded number of rows, so that no request waits for one."""
        if self._buckets and self._buckets.sequences:
            self._inputs.fill((), self._shape(self.limits.max_rows), None)
            self._inputs.staging.upload()
            for rows in range(self.limits.max_rows, 0, -1):
                self._passes(self._shape(rows))

    def draft_for_host(self, rows: DecodeRows | None) -> HeadDrafts:
        """Implement `HeadRunner.draft` of the engine's interface."""
        if rows is not None:
            self._begin(rows, np.arange(len(rows)))
            self._read_tails()
        tokens, stated = self._draft()
        views, count = self._views, self._views.rows
        if stated is None:
            self._kernels.logprobs(views.logits, tokens, views.no_alternatives, views.logprobs)
        else:
            torch.log(stated.float(), out=views.logprobs.chosen)
        download = self._outputs.download("confidences", count)
        download.wait()
        logs = download["confidences"][:count].tolist()
        # Logits that are not finite give NaN, which fails the comparison.
        chances = [exp(each) if each <= 0 else 0.0 for each in logs]
        return HeadDrafts(download["tokens"][:count].tolist(), chances)

    def draft_into_step(
        self, decodes: DecodeRows, batch: ForwardBatch, accepted: Tensor | None
    ) -> None:
        """Replace the placeholders of `decodes.head_rows` among the step's tokens with drafts.

        `accepted` is how far each row lies beyond its start, if only the device knows that.
        """
        rows = np.frombuffer(decodes.head_rows, np.int32)
        query_lens = np.frombuffer(decodes.query_lens, np.int32)
        firsts, depths = (query_lens.cumsum() - query_lens)[rows], query_lens[rows] - 1
        is_wanted = np.arange(depths.max())[:, None] < depths  # [depth, row]
        depth_of, row_of = is_wanted.nonzero()
        self._plan.write("rows", rows)
        self._plan.write("sources", depth_of * len(rows) + row_of)
        self._plan.write("targets", firsts[row_of] + 1 + depth_of)
        self._begin(decodes, rows)

        plan = self._plan.device
        own_rows = plan["rows"][: len(rows)]
        self._anchors.copy_(batch.tokens[batch.pages[0].starts[own_rows]])
        if accepted is not None:
            shifts = accepted[own_rows]
            move_rows(self._forward.batch, shifts, len(rows) * self.limits.pass_tokens)
            self._metadata.positions.add_(shifts)
        self._read_tails()
        drafts = torch.stack([self._draft()[0].clamp(min=0) for _ in is_wanted])
        total = len(row_of)
        batch.tokens[plan["targets"][:total]] = drafts.flatten()[plan["sources"][:total]]

    def _begin(self, decodes: DecodeRows, rows: np.ndarray) -> None:
        """Upload the inputs for drafting after the first token of these rows."""
        head, chosen = self._head.module, rows.tolist()
        query_lens = np.frombuffer(decodes.query_lens, np.int32)
        depths = query_lens[rows] - 1
        anchors = np.frombuffer(decodes.tokens, np.int32)[(query_lens.cumsum() - query_lens)[rows]]
        starts = np.frombuffer(decodes.starts, np.int32)[rows]
        sampled = DecodeRows(
            anchors.tobytes(), starts.tobytes(), params=[decodes.params[row] for row in chosen]
        )
        # Only the host's own drafts have penalties, since a history on the device would be late.
        histories = {} if decodes.head_rows else decodes.constraints or {}
        self._sampling.fill(Step((), (), (), decodes=sampled), histories)
        self._metadata, _ = self._sampling.tensors(len(rows), len(rows))

        lag = int(isinstance(head, ChainHead) and not head.advances)
        fed = DecodeRows(
            tokens=head.pass_input(anchors).tobytes(),
            starts=(starts - lag).tobytes(),
            tables=[[tables[row] for row in chosen] for tables in decodes.tables],
            params=sampled.params,
            query_lens=np.full(len(rows), head.pass_tokens, np.int32).tobytes()
            if head.pass_tokens > 1
            else b"",
        )
        shape = self._shape(len(rows))
        self._inputs.fill((), shape, None, fed)
        if lag:
            self._inputs.staging.host["positions"][: len(rows)] += lag
        self._inputs.staging.upload()
        self._plan.write("depths", depths)
        self._plan.upload()
        self._forward, self._run = self._passes(shape)
        self._anchors = self._forward.batch.tokens[:: head.pass_tokens][: len(rows)]
        self._views = self._views_of(len(rows))
        self._depth = 0
        self._depths = int(depths.min()), int(depths.max())

    def _read_tails(self) -> None:
        """Fetch the features of the token before each row's first."""
        head, forward, rows = self._head.module, self._forward, self._anchors.shape[0]
        if isinstance(head, ChainHead):
            pages, positions = forward.batch.pages[0], forward.batch.positions
            self._kernels.read_tails(forward.tails, pages, positions, head.previous[:rows])

    def _draft(self) -> tuple[Tensor, Tensor | None]:
        """Return each row's next draft, or -1, and any chances that the head states for them."""
        head, forward, depth = self._head.module, self._forward, self._depth
        rows, logits, out, *_ = self._views
        view = self._kernels.indexable
        fewest, most = self._depths
        previous = self._anchors.contiguous()
        if depth:
            positions = view(self._metadata.positions)
            positions += 1
        if depth and isinstance(head, ChainHead):
            view(self._anchors)[:] = view(out.tokens).clip(min=0)
            if head.advances:
                # A row that has all its drafts stays where it is, since it has no further slot.
                steps = 1 if depth < fewest else self._plan.device["depths"][:rows] > depth
                move_rows(forward.batch, steps, rows, groups=1, view=view)
        elif depth:
            previous = out.tokens.clamp(min=0)
        if not depth or not head.drafts_in_one_pass:
            self._run()
        stated = head.score(depth, most, previous, forward, logits)
        self._kernels.sample(logits, self._metadata, Strategy.TARGET_MATCH, 0, out)
        self._depth += 1
        return out.tokens, stated

    def _shape(self, rows: int) -> Shape:
        if self._buckets and self._buckets.sequences:
            rows = min(1 << (rows - 1).bit_length(), self.limits.max_rows)
        return Shape(rows * self.limits.pass_tokens, rows)

    def _record(self, shape: Shape) -> tuple[HeadForward, Callable[[], None]]:
        forward = self._head.forward(self._inputs.batch(shape), self._cache)
        run = partial(self._head.module.run, forward)
        has_graphs = self._buckets is None or self._buckets.sequences
        return forward, self._kernels.record(run) if has_graphs else run


class ReplaysWithHead(Replays):
    """A decoder's recorded passes, which are made and dropped together with its head's."""

    head: HeadRunner

    def use(self, decoder: Decoder, run_layers: Callable[[ForwardBatch], None]) -> None:
        super().use(decoder, run_layers)
        self.head.release()
        self.head.use(decoder)

    def release(self) -> None:
        super().release()
        self.head.release()

    def record_buckets(self, adapters: bool) -> None:
        self.head.record_buckets()
        super().record_buckets(adapters)
