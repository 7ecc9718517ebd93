"""A model that embeds, reranks or classifies, in this process."""

from typing import Any

from ...configs.api import Limits
from ...configs.encoder import EncoderSettings
from ...router.frontend.encoders import Reranker, cosines, frontend_class
from ...router.frontend.fingerprint import encoder_settings_digest
from ...workers.building.tuning import check_encoder
from ...workers.common.protocol.encoding import EmbedRequest, Encoded, PoolingTask
from ...workers.common.protocol.errors import InvalidRequest
from ...workers.embedding.worker import EncoderWorker
from ...workers.serving.in_process import InProcessEncoder
from .inputs import content_of
from .params import PoolingParams

_LIMITS = Limits()


class LocalEncoder:
    """An encoder's front end and worker.

    Each input is its own request, and the worker packs the waiting ones into its forward passes.
    """

    def __init__(self, settings: EncoderSettings) -> None:
        self.settings = settings
        unbounded = settings.model_copy(update={"max_waiting_tokens": 2**62})
        worker = EncoderWorker(unbounded, check_encoder)
        self.version = worker.version
        self._worker = InProcessEncoder(worker)
        self.reranks = self._worker.reranks
        kind = frontend_class(worker.model.recipe.task, self.reranks)
        self.front = kind(
            settings.name,
            self._worker.encode,
            aliases=settings.aliases,
            version=self.version.id,
            settings_digest=encoder_settings_digest(settings),
        )

    def close(self) -> None:
        self._worker.close()

    async def embed(self, prompt: Any, params: PoolingParams) -> Encoded:
        return await self.pool(prompt, params, "embed")

    async def pool(self, prompt: Any, params: PoolingParams, task: PoolingTask | None) -> Encoded:
        """Run one prompt. Without a `task`, it is that of `params`, or else the model's own."""
        options = params.model_dump(exclude={"instruction", "truncate_prompt_tokens"})
        asked = options.pop("task", None)
        if task and asked and task != asked:
            raise InvalidRequest(
                f"pooling_params has the task {asked!r}, but the call is for {task!r}."
            )
        if params.instruction:
            raise InvalidRequest("instruction is for a reranker; use prompt_name.")
        request = EmbedRequest(
            [content_of(prompt)],
            params.truncate_prompt_tokens,
            task=task or asked or self.front.default_task,
            **options,
        )
        return await self.front.pool(request, _LIMITS)

    async def score(self, pair: tuple[Any, Any], params: PoolingParams) -> tuple[float, list[int]]:
        """Return the pair's score, and the token ids that were fed.

        An embedding model scores with the cosine of the two vectors.
        """
        if not self.reranks:
            first, second = [await self.embed(each, params) for each in pair]
            cosine = cosines(first.rows[0], second.rows[0])
            return float(cosine), [*first.token_ids[0], *second.token_ids[0]]
        if params.prompt_name:
            raise InvalidRequest("prompt_name is for an embedding model; use instruction.")
        if (
            params.use_activation is False
            or params.truncation_side == "left"
            or not params.add_special_tokens
        ):
            raise InvalidRequest(
                "use_activation, truncation_side and add_special_tokens do not apply to a "
                "reranker's pairs."
            )
        query, document = map(content_of, pair)
        if not (isinstance(query, str) and isinstance(document, str)):
            raise InvalidRequest("A reranker scores texts, not token ids.")
        scored = await Reranker(self.settings.name, self._worker.encode).rerank(
            query, [document], _LIMITS, params.truncate_prompt_tokens, params.instruction
        )
        return float(scored.rows[0, 0]), list(scored.token_ids[0])
