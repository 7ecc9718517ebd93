"""A generating model in this process, with its front end connected directly to its engine."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random
from typing import Any

from ...configs.api import Parameters
from ...configs.settings import ModelSettings
from ...router.frontend.conversation import Conversation
from ...router.frontend.generation import Generation
from ...router.frontend.model import GeneratingModel
from ...router.frontend.options.options import Caller, Options
from ...router.frontend.options.validation import shown, validated
from ...workers.building.assembly import build_engine, describe_models
from ...workers.common.adapter_files import AdapterError, AdapterFiles
from ...workers.common.protocol.errors import InvalidRequest
from ...workers.common.protocol.requests import Adapter
from ...workers.common.protocol.version import ModelVersion
from ...workers.parallel.group import Leader
from ...workers.serving.commands import ResetCache
from ...workers.serving.in_process import InProcessGenerator
from .images import image_urls_of
from .inputs import content_of, salt_of
from .params import LoRARequest, SamplingParams
from .weights import LocalWeights

# Prepares a generation from a model's front end, a prompt and the fields of its options.
Starter = Callable[[GeneratingModel, Any, dict[str, Any]], Awaitable[Generation]]

_OPTION_NAMES = {"top_logprobs": "logprobs"}


class LocalModel:
    """Owns one model's engine, its other ranks and its front end, until `close`."""

    def __init__(self, settings: ModelSettings, seed: int | None) -> None:
        self.settings = settings
        self._seeds = None if seed is None else Random(seed)
        if settings.ranks > 1:
            describe_models(settings)  # refuses a size before its processes start
        self._templated: GeneratingModel | None = None  # for the latest `chat_template`
        with ExitStack() as owned:
            leader = owned.enter_context(closing(Leader(settings.ranks)))
            engine = build_engine(settings, gpu_share=settings.gpus_per_worker or 1, leader=leader)
            self.vocabulary = engine.worker_info.vocabulary
            self.generator = owned.enter_context(InProcessGenerator(engine))
            weights = LocalWeights(self.generator.loop, settings.weight_updates)
            self.weights = owned.enter_context(closing(weights))
            self.front = GeneratingModel(settings, self.generator)
            self.generator.session(self.front.version)  # raises if the files changed meanwhile
            self._owned = owned.pop_all()

    @property
    def version(self) -> ModelVersion | None:
        return self.generator.loop.worker_info.version

    def close(self) -> None:
        self._owned.close()

    def with_seed(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Give a prompt's options a seed derived from `LLM`'s, unless they have their own."""
        if self._seeds and fields.get("seed") in (None, -1):
            return fields | {"seed": self._seeds.getrandbits(63)}
        return fields

    def default_params(self) -> SamplingParams:
        """Return the checkpoint's and the config's defaults, as parameters."""
        options = self.front.rules.for_completion(Options(), Caller())
        names = SamplingParams.model_fields.keys() & Parameters.model_fields.keys()
        return SamplingParams(**options.model_dump(include=names, exclude_none=True))

    def reset_cache(self) -> None:
        """Forget all cached KV, drafts, image features and tokenized text."""
        disk_cleared = self.generator.loop.execute(ResetCache(tenant=None)).result()
        disk_cleared.result()
        for front in filter(None, (self.front, self._templated)):
            front.forget_now(None)

    def fronts(
        self, wanted: Sequence[LoRARequest | None], chat_template: str | None = None
    ) -> list[GeneratingModel]:
        """Return a front end for each adapter, and the base model's for None.

        Each adapter's files are read once for each call, so that the call sees them as they are
        now.
        """
        base = self.front if chat_template is None else self._with_template(chat_template)

        def adapted(request: LoRARequest) -> GeneratingModel:
            adapter = self._adapter(request)
            try:
                return base.with_tokenizer_of(adapter).with_adapter(adapter)
            except InvalidRequest as error:
                raise ValueError(str(error)) from None

        fronts = {each: adapted(each) if each else base for each in set(wanted)}
        return [fronts[each] for each in wanted]

    def _with_template(self, source: str) -> GeneratingModel:
        """Return a front end that renders chats with another template, given as text."""
        if "{{" not in source and "{%" not in source:
            raise ValueError(f"chat_template is {shown(source)}; give a Jinja template's text")
        if self._templated is None or self._templated.settings.chat_template != source:
            requests = self.settings.requests.model_copy(update={"chat_template": source})
            settings = self.settings.model_copy(update={"requests": requests})
            self._templated = GeneratingModel(settings, self.generator)
        return self._templated

    def _adapter(self, request: LoRARequest) -> Adapter:
        name, lora = request.lora_name, self.settings.lora
        if not lora.enabled:
            raise ValueError(f"the adapter {name!r} needs LLM(..., enable_lora=True)")
        if not (path := request.lora_path or lora.adapters.get(name)):
            raise ValueError(f"the adapter {name!r} has no lora_path, and is not in lora.adapters")
        folder = Path(path).expanduser().resolve()
        try:
            return AdapterFiles.read(folder).adapter(name, folder)
        except AdapterError as error:
            raise ValueError(f"the adapter {name!r} in {path} {error}") from None


async def start_completion(
    front: GeneratingModel, prompt: Any, fields: dict[str, Any]
) -> Generation:
    content = content_of(prompt, takes_images=True)
    options = validated(Options, salt_of(prompt) | fields)
    caller = Caller(names=_OPTION_NAMES, reports_details=True)
    if urls := image_urls_of(prompt):
        return await front.complete_with_images(content, urls, options, caller)
    return await front.complete([content], options, caller)


async def start_chat(
    front: GeneratingModel, conversation: dict[str, Any], fields: dict[str, Any]
) -> Generation:
    checked = validated(Conversation, conversation), validated(Options, fields)
    return await front.chat(*checked, Caller(names=_OPTION_NAMES, reports_details=True))
