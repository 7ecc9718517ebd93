"""POST /inference/v1/generate: vLLM's route for token ids in and token ids out."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....configs.api import Many, Parameters, Priority, TokenId
from ....workers.common.protocol.outputs import TokenLogprobs
from ...frontend.events import Choice
from ...frontend.generation import Generation
from ...frontend.model import GeneratingModel
from ...frontend.options.options import Options, StreamOptions
from ...frontend.options.unsupported import NO_ROUTED_EXPERTS, Unsupported
from ..generating import Envelope, given_as, read_generation
from ..openai.bodies import Bookkeeping, VllmFields
from ..openai.logprobs import MIN_LOGPROB
from ..openai.reply import ChoicesReply
from ..openapi import documented
from ..server.responses import json_fragment, unless_disconnected

router = APIRouter()

_NO_IMAGES = Unsupported("this route takes only tokens; send images to /v1/chat/completions")


class SamplingParams(VllmFields, Parameters):
    logprobs: int | None = Field(
        None, ge=-1, description="The number of alternatives for each token. -1 means all."
    )
    output_kind: Bookkeeping = None
    detokenize: Bookkeeping = None
    routed_experts_prompt_start: Annotated[Any, NO_ROUTED_EXPERTS] = None


class GenerateBody(Envelope):
    id_prefix = "generate-"

    token_ids: Many[TokenId] = Field(min_length=1)
    sampling_params: SamplingParams
    priority: Priority | None = None
    stream_options: StreamOptions | None = None
    features: Annotated[Any, _NO_IMAGES] = None
    content_parts: Annotated[Any, _NO_IMAGES] = None

    def option_names(self) -> dict[str, str]:
        return {"top_logprobs": "logprobs"}


class Generated(BaseModel):
    request_id: str
    model: str
    choices: list[dict[str, Any]]
    usage: dict[str, Any]


@router.post("/inference/v1/generate", **documented(GenerateBody, Generated, streams=True))
async def generate(http: HttpRequest) -> Response:
    """Continue a prompt of token ids, and say which weights made which tokens."""
    body, model, caller = await read_generation(http, GenerateBody)
    params = body.sampling_params
    wants_mask = model.settings.return_sampling_mask
    outer = {name: getattr(body, name) for name in ("cache_salt", "priority", "stream_options")}
    translated = {name: value for name, value in outer.items() if value is not None}
    translated["logprobs"] = params.logprobs is not None or wants_mask
    if params.logprobs == -1:
        translated["top_logprobs"] = (await model.generator.worker_info()).vocabulary
    elif translated["logprobs"]:
        translated["top_logprobs"] = params.logprobs or 0
    options = given_as(Options, params, **translated | params.constraint())
    caller = replace(caller, reports_details=True)
    generation = await unless_disconnected(http, model.complete([body.token_ids], options, caller))
    return GenerateReply(model, generation, body)


class GenerateReply(ChoicesReply):
    """The reply of /inference/v1/generate."""

    def __init__(self, model: GeneratingModel, generation: Generation, body: GenerateBody) -> None:
        super().__init__(model, generation, bool(body.stream), "generate")
        self._envelope["request_id"] = body.request_id or generation.id
        self._shows_logprobs = body.sampling_params.logprobs is not None
        self._shows_masks = model.settings.return_sampling_mask and self._options.truncates
        self._token_ids = True
        self._begun = False

    def _fields(self, choice: Choice) -> dict[str, Any]:
        if not self._begun:
            self._begun = True
            self._opening = self._of_prompt(choice.prompt)
        entries = choice.logprobs or []
        logprobs = None
        if self._shows_logprobs:
            logprobs = {"content": list(map(_entry, choice.token_ids, entries))}
        masks = [json_fragment(entry.sampling_mask) for entry in entries if self._shows_masks]
        return {
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            "sampling_mask": masks if self._shows_masks else None,
        }


def _entry(token: int, entry: TokenLogprobs) -> object:
    def fields(token_id: int, logprob: float, rank: int) -> dict[str, Any]:
        return {"token_id": token_id, "logprob": max(MIN_LOGPROB, logprob), "rank": rank}

    top = [fields(*other, rank) for rank, other in enumerate(entry.top, 1)]
    own = next((each for each in top if each["token_id"] == token), None)
    return json_fragment((own or fields(token, entry.logprob, entry.rank)) | {"top_logprobs": top})
