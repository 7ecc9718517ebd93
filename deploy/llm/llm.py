"""`LLM`: one model, in the caller's process."""

import gc
import weakref
from collections.abc import Sequence
from functools import partial
from itertools import count, cycle
from os import PathLike, fspath
from threading import Thread
from typing import Any, Self

import torch

from ...configs.encoder import EncoderSettings
from ...configs.keys import ConfigError, parse
from ...configs.settings import ModelSettings
from ...configs.vllm import from_vllm
from ...router.frontend.events import Choice
from ...router.frontend.generation import Generation
from ...workers.common.protocol.version import ModelVersion
from ...workers.models.checkpoint import Checkpoint
from ...workers.models.encoders.families import is_encoder
from .batch import BatchRunner, Progress
from .encoding import LocalEncoder
from .generating import LocalModel, Starter, start_chat, start_completion
from .inputs import as_prompts, for_each, option_fields, with_image_urls
from .outputs import (
    BeamSearchOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from .params import BeamSearchParams, LoRARequest, PoolingParams, PromptType, SamplingParams
from .results import ResultWriter

Prompts = PromptType | Sequence[PromptType]
Sampled = SamplingParams | Sequence[SamplingParams] | None
Adapted = LoRARequest | Sequence[LoRARequest | None] | None
_Closeable = BatchRunner | LocalModel | LocalEncoder

_ENCODES = {"generate": False, "pooling": True, "embed": True, "embedding": True, "score": True}


class LLM:
    """Runs one model in the caller's process, with vLLM's interface.

    `settings` are the keys of a model's or an encoder's config, or vLLM's names for them. Bad input
    raises `ValueError` before any prompt has run. Ctrl-C cancels the current call and leaves the
    object usable.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        runner: str = "auto",
        task: str = "auto",
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        settings["model"] = fspath(model)
        self._local: LocalModel | LocalEncoder | None
        if _encodes(task if runner == "auto" else runner, settings):
            for name in ("enforce_eager", "enable_prefix_caching"):  # it has no graphs or cache
                settings.pop(name, None)
            if settings.pop("tensor_parallel_size", None) not in (None, 1):
                raise ConfigError("an encoder runs on one device; leave tensor_parallel_size out")
            self._local = LocalEncoder(parse(EncoderSettings, from_vllm(settings)))
        else:
            parsed = parse(ModelSettings, from_vllm(settings))
            self._local = LocalModel(parsed, seed)
        self._runner = BatchRunner()
        self._ids = map(str, count())
        self._owned: list[_Closeable] = [self._local, self._runner]
        weakref.finalize(self, _close_later, self._owned).atexit = False

    def generate(
        self,
        prompts: Prompts | None = None,
        sampling_params: Sampled = None,
        *,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        use_tqdm: Progress = True,
        lora_request: Adapted = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt. Prompts with a lower `priority` run first."""
        given = prompt_token_ids if prompts is None else prompts
        if given is None:
            raise ValueError("generate needs prompts or prompt_token_ids")
        listed = as_prompts(given)
        priorities: list[Any] = for_each("priority", priority, len(listed))
        extras = [_given(priority=value) for value in priorities]
        outputs = self._sample(
            start_completion, listed, sampling_params, lora_request, use_tqdm, extras
        )
        for prompt, output in zip(listed, outputs, strict=True):
            text = prompt.get("prompt") if isinstance(prompt, dict) else prompt
            output.prompt = text if isinstance(text, str) else None
        return outputs

    def chat(
        self,
        messages: Sequence[dict[str, Any]] | Sequence[Sequence[dict[str, Any]]],
        sampling_params: Sampled = None,
        use_tqdm: Progress = True,
        lora_request: Adapted = None,
        *,
        add_generation_prompt: bool = True,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or several. Tool calls are not parsed out of the text."""
        chats: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        common = {"add_generation_prompt": add_generation_prompt} | _given(tools=tools)
        listed = [common | {"messages": [*map(with_image_urls, chat)]} for chat in chats]
        extra = [_given(chat_template_kwargs=chat_template_kwargs)] * len(listed)
        outputs = self._sample(start_chat, listed, sampling_params, lora_request, use_tqdm, extra)
        for output in outputs:
            output.prompt = self._model().front.tokenizer.decode(output.prompt_token_ids)
        return outputs

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        lora_request: Adapted = None,
        use_tqdm: Progress = False,
    ) -> list[BeamSearchOutput]:
        """Return the `beam_width` best continuations of each prompt."""
        listed = as_prompts(prompts)
        writer = self._writer(None, None)
        fields = vars(params) | {"n": params.beam_width, "logprobs": True}
        adapters = for_each("lora_request", lora_request, len(listed))
        answers = self._run(start_completion, listed, [fields] * len(listed), adapters, use_tqdm)
        return [BeamSearchOutput([*map(writer.beam, choices)]) for choices in answers]

    def embed(
        self,
        prompts: Prompts,
        *,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Return a vector for each prompt. The model must be an embedding model."""
        encoder = self._encoder()
        listed = as_prompts(prompts)
        if encoder.reranks:
            raise ValueError(f"{encoder.settings.name!r} is a reranker; use score")
        params = _pooling(
            pooling_params, len(listed), truncate_prompt_tokens, prompt_name=prompt_name
        )
        results = self._runner.map(
            lambda item: encoder.embed(*item),
            list(zip(listed, params, strict=True)),
            encoder.settings.max_waiting_requests,
            use_tqdm,
        )
        return [
            EmbeddingRequestOutput(
                next(self._ids),
                EmbeddingOutput(encoded.rows[0].tolist()),
                list(encoded.token_ids[0]),
            )
            for encoded in results
        ]

    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        /,
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score one query against each document, or equally many of both pair by pair."""
        encoder = self._encoder()
        queries = as_prompts(data_1)
        documents = as_prompts(data_2)
        if len(queries) not in (1, len(documents)):
            raise ValueError(f"there are {len(queries)} queries for {len(documents)} documents")
        [params] = _pooling(pooling_params, 1, truncate_prompt_tokens, instruction=instruction)
        pairs = list(zip(cycle(queries), documents))
        concurrency = encoder.settings.max_waiting_requests
        scored = self._runner.map(
            partial(encoder.score, params=params), pairs, concurrency, use_tqdm
        )
        return [ScoringRequestOutput(next(self._ids), ScoringOutput(s), ids) for s, ids in scored]

    @property
    def model_version(self) -> str:
        """The id of the weights, config and tokenizer as they were loaded."""
        return self._version().id

    def get_tokenizer(self) -> Any:
        """Return a copy of transformers' tokenizer, which the caller may change."""
        checkpoint = Checkpoint.of(self._open().settings)
        if checkpoint.frontend_version.tokenizer != self._version().frontend.tokenizer:
            raise ValueError(
                f"the tokenizer of {checkpoint.name!r} has changed since this LLM loaded it; "
                "make a new LLM"
            )
        return checkpoint.tokenizer

    def close(self) -> None:
        """Stop the engine and free its memory. Safe to call twice."""
        self._local = None
        _close(self._owned)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sample(
        self,
        start: Starter,
        prompts: list[Any],
        sampling_params: Sampled,
        lora_request: Adapted,
        progress: Progress,
        extras: list[dict[str, Any]],
    ) -> list[RequestOutput]:
        params: list[Any] = for_each("sampling_params", sampling_params, len(prompts))
        adapters: list[Any] = for_each("lora_request", lora_request, len(prompts))
        fields = [
            option_fields(each, self._model().vocabulary) | extra
            for each, extra in zip(params, extras, strict=True)
        ]
        answers = self._run(start, prompts, fields, adapters, progress)
        return [
            self._writer(prompt_params, adapter).request(next(self._ids), choices)
            for prompt_params, adapter, choices in zip(params, adapters, answers, strict=True)
        ]

    def _run(
        self,
        start: Starter,
        prompts: list[Any],
        fields: list[dict[str, Any]],
        adapters: list[Any],
        progress: Progress,
    ) -> list[list[Choice]]:
        """Prepare every prompt, so that bad input fails first, and then generate them all."""
        model = self._model()
        fronts = model.fronts(adapters)
        concurrency = model.settings.max_requests
        items = [
            (fronts[adapter], prompt, model.with_seed(prompt_fields))
            for adapter, prompt, prompt_fields in zip(adapters, prompts, fields, strict=True)
        ]
        generations = self._runner.map(lambda item: start(*item), items, concurrency)
        priorities = [generation.options.priority or 0 for generation in generations]
        return self._runner.map(Generation.gather, generations, concurrency, progress, priorities)

    def _writer(self, params: SamplingParams | None, adapter: LoRARequest | None) -> ResultWriter:
        front = self._model().front
        return ResultWriter(
            front.tokenizer, front.end_token_ids, params or SamplingParams(), adapter
        )

    def _version(self) -> ModelVersion:
        version = self._open().version
        assert version, "an engine that runs a checkpoint has a version"
        return version

    def _open(self) -> LocalModel | LocalEncoder:
        if self._local is None:
            raise RuntimeError("this LLM has been closed")
        return self._local

    def _model(self) -> LocalModel:
        if not isinstance(local := self._open(), LocalModel):
            raise ValueError(f"{local.settings.name!r} is an encoder; use embed or score")
        return local

    def _encoder(self) -> LocalEncoder:
        if not isinstance(local := self._open(), LocalEncoder):
            raise ValueError(f"{local.settings.name!r} generates; embed and score need an encoder")
        return local


def _encodes(kind: str, settings: dict[str, Any]) -> bool:
    """Return whether the model is an encoder, from `runner` or `task`, or else its files."""
    if kind == "auto":
        return is_encoder(Checkpoint.open(settings["model"], settings.get("revision")))
    if kind not in _ENCODES:
        raise ConfigError(f"runner or task is {kind!r}; use auto, {', '.join(_ENCODES)}")
    return _ENCODES[kind]


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _pooling(
    given: Any, prompts: int, truncate: int | None, **texts: str | None
) -> list[PoolingParams]:
    listed = for_each("pooling_params", given or PoolingParams(), prompts)
    changes = _given(truncate_prompt_tokens=truncate, **texts)
    return [each.model_copy(update=changes) for each in listed]


def _close(owned: list[_Closeable]) -> None:
    while owned:
        owned.pop().close()
    gc.collect()
    torch.cuda.empty_cache()


def _close_later(owned: list[_Closeable]) -> None:
    """Close a dropped `LLM`'s parts on a new thread.

    The garbage collector may be running on one of the threads that closing waits for.
    """
    if owned:  # a daemon that is freeing tensors as Python exits would abort the process
        Thread(target=_close, args=(owned,), daemon=False).start()
