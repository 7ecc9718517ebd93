"""An embedding or reranking model in this process."""

from typing import Any

from ...configs.api import Limits
from ...configs.encoder import EncoderSettings
from ...router.frontend.encoders import Embedder, Reranker, cosines
from ...router.frontend.fingerprint import encoder_settings_digest
from ...workers.common.protocol.encoding import Encoded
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
        worker = EncoderWorker(unbounded)
        self.version = worker.version
        self._worker = InProcessEncoder(worker)
        self.reranks = self._worker.reranks
        kind = Reranker if self.reranks else Embedder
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
        if params.instruction:
            raise InvalidRequest("instruction is for a reranker; use prompt_name.")
        inputs: Any = [content_of(prompt)]
        return await Embedder(self.settings.name, self._worker.encode).embed(
            inputs, _LIMITS, params.truncate_prompt_tokens, params.dimensions, params.prompt_name
        )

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
        query, document = map(content_of, pair)
        if not (isinstance(query, str) and isinstance(document, str)):
            raise InvalidRequest("A reranker scores texts, not token ids.")
        scored = await Reranker(self.settings.name, self._worker.encode).rerank(
            query, [document], _LIMITS, params.truncate_prompt_tokens, params.instruction
        )
        return float(scored.rows[0, 0]), list(scored.token_ids[0])
