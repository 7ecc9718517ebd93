"""The engine of a worker whose runner is a pipeline of stages."""

from typing import Any

import numpy as np

from ..common.protocol.outputs import Output
from .engine import Engine
from .in_flight import InFlightBatch
from .scheduler.admission import AdmissionPolicy
from .scheduler.pipeline import PipelineScheduler
from .step import Step


class PipelinedEngine(Engine):
    """Keeps a step in flight for each stage.

    No step depends on the result of another in flight, so drafts, beams and grammars all work as
    they do with one step at a time.
    """

    scheduler: PipelineScheduler

    def __init__(self, *arguments: Any, stages: int, **options: Any) -> None:
        self._stages = stages
        super().__init__(*arguments, **options)

    def _make_scheduler(self, max_adapters: int, admission: AdmissionPolicy) -> PipelineScheduler:
        return PipelineScheduler(self.worker_info.capacity, max_adapters, admission, self._stages)

    def _input_tokens(self) -> np.ndarray:
        return self.scheduler.row_tokens

    def _can_schedule(self) -> bool:
        return len(self._in_flight) < self._stages

    def _head_drafts_in_step(self) -> bool:
        return False  # The first stage needs the drafts, and the last one has the head.

    def _should_draft(self) -> bool:
        return self.speculator.enabled

    def _commit_ready(self, submitted: InFlightBatch | None) -> list[Output]:
        """Wait for the oldest step only if the pipeline is full, or nothing else could be run."""
        if submitted:
            self._advance(submitted)
            if self._can_schedule():
                return []
        self.scheduler.retire_step()
        return self._commit_oldest()

    def _record_step(self, step: Step, seconds: float) -> None:
        """Learn from a step's time through all stages. `seconds` is that since the last result."""
        through_s = self._last_result_at_s - self._in_flight[0].submitted_at_s
        super()._record_step(step, through_s)
        self._busy_s -= through_s - seconds  # The rest has been counted for earlier steps.
