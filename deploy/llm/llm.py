"""`LLM`: one model, in the caller's process."""

import gc
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from os import PathLike, fspath
from threading import Thread
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack

import torch

from ...configs.encoder import EncoderSettings
from ...configs.keys import ConfigError, parse
from ...configs.settings import ModelSettings
from ...configs.vllm.options import from_vllm
from ...router.frontend.events import Choice
from ...router.frontend.generation import Generation
from ...router.frontend.model import GeneratingModel
from ...workers.common.protocol.version import ModelVersion
from ...workers.models.checkpoint import Checkpoint
from ...workers.models.encoders.families import is_encoder
from .batch import BatchRunner, Progress
from .encoding import LocalEncoder
from .generating import LocalModel, Starter, start_chat, start_completion
from .inputs import as_prompts, for_each, input_fields, option_fields, with_image_urls, without_none
from .outputs import BeamSearchOutput, RequestOutput
from .params import BeamSearchParams, ChatOptions, LoRARequest, Prompts, SamplingParams
from .pooling import PoolingMethods
from .results import ResultWriter
from .unsupported import UNSUPPORTED_METHODS
from .weights import NewWeights

# Each of these three is one value for all prompts, or a value for each prompt.
SamplingArgument = SamplingParams | Sequence[SamplingParams] | None
LoRAArgument = LoRARequest | Sequence[LoRARequest | None] | None
Priority = int | Sequence[int] | None
Chats = Sequence[dict[str, Any]] | Sequence[Sequence[dict[str, Any]]]
_Closeable = BatchRunner | LocalModel | LocalEncoder

_ENCODES = {
    "generate": False,
    "pooling": True,
    "embed": True,
    "embedding": True,
    "score": True,
    "classify": True,
    "reward": True,
}
_CONVERSATION_OPTIONS = ("add_generation_prompt", "continue_final_message", "tools")


@dataclass
class _Job:
    """A prompt that has been checked and tokenized, and has not yet run."""

    id: str
    generation: Generation
    writer: ResultWriter
    prompt: str | None = None


class LLM(PoolingMethods):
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
            for name in ("tensor_parallel_size", "pipeline_parallel_size"):
                if settings.pop(name, None) not in (None, 1):
                    raise ConfigError(f"an encoder runs on one device; leave {name} out")
            self._local = LocalEncoder(parse(EncoderSettings, from_vllm(settings)))
        else:
            parsed = parse(ModelSettings, from_vllm(settings))
            self._local = LocalModel(parsed, seed)
        self._runner = BatchRunner()
        self._ids = map(str, count())
        self._queued: list[_Job] = []
        self._owned: list[_Closeable] = [self._local, self._runner]
        weakref.finalize(self, _close_later, self._owned).atexit = False

    def generate(
        self,
        prompts: Prompts | None = None,
        sampling_params:
        # Each of these three is one value for all prompts, or a value for each prompt.
        SamplingArgument = None,
        *,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        use_tqdm: Progress = True,
        lora_request: LoRAArgument = None,
        priority: Priority = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt. Prompts with a lower `priority` run first."""
        given = prompt_token_ids if prompts is None else prompts
        if given is None:
            raise ValueError("generate needs prompts or prompt_token_ids")
        fields = input_fields(tokenization_kwargs, mm_processor_kwargs)
        jobs = self._prompt_jobs(given, sampling_params, lora_request, priority, fields)
        return self._finish(jobs, use_tqdm)

    def chat(
        self,
        messages: Chats,
        sampling_params:
        # Each of these three is one value for all prompts, or a value for each prompt.
        SamplingArgument = None,
        use_tqdm: Progress = True,
        lora_request: LoRAArgument = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answer one conversation or several. Tool calls are not parsed out of the text."""
        jobs = self._chat_jobs(messages, sampling_params, lora_request, options)
        return self._finish(jobs, use_tqdm)

    def enqueue(
        self,
        prompts: Prompts,
        sampling_params:
        # Each of these three is one value for all prompts, or a value for each prompt.
        SamplingArgument = None,
        lora_request: LoRAArgument = None,
        priority: Priority = None,
        use_tqdm: Progress = True,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[str]:
        """Check the prompts, keep them for `wait_for_completion`, and return their ids."""
        fields = input_fields(tokenization_kwargs, mm_processor_kwargs)
        jobs = self._prompt_jobs(prompts, sampling_params, lora_request, priority, fields)
        self._queued += jobs
        return [job.id for job in jobs]

    def enqueue_chat(
        self,
        messages: Chats,
        sampling_params:
        # Each of these three is one value for all prompts, or a value for each prompt.
        SamplingArgument = None,
        use_tqdm: Progress = True,
        lora_request: LoRAArgument = None,
        **options: Unpack[ChatOptions],
    ) -> list[str]:
        """Check the conversations, keep them for `wait_for_completion`, and return their ids."""
        jobs = self._chat_jobs(messages, sampling_params, lora_request, options)
        self._queued += jobs
        return [job.id for job in jobs]

    def wait_for_completion(
        self, output_type: object = None, *, use_tqdm: Progress = True
    ) -> list[RequestOutput]:
        """Answer all that has been enqueued, in that order. `output_type` has no effect."""
        jobs = self._queued
        self._queued = []
        return self._finish(jobs, use_tqdm)

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        lora_request: LoRAArgument = None,
        use_tqdm: Progress = False,
    ) -> list[BeamSearchOutput]:
        """Return the `beam_width` best continuations of each prompt."""
        listed = as_prompts(prompts)
        fields = vars(params) | {"n": params.beam_width, "logprobs": True}
        adapters = for_each("lora_request", lora_request, len(listed))
        fronts = self._model().fronts(adapters)
        generations = self._prepare(start_completion, listed, [fields] * len(listed), fronts)
        answers = self._gather(generations, use_tqdm)
        return [
            BeamSearchOutput([*map(_writer(front).beam, choices)])
            for front, choices in zip(fronts, answers, strict=True)
        ]

    def update_weights(self, weights: NewWeights, *, weight_version: str | int = "") -> None:
        """Use the weights in a checkpoint's folder, or named tensors in place of their namesakes.

        Calls that are running finish first. Bad weights raise `ValueError`, and change nothing.
        Outputs name the new weights by `weight_version`, or else by their digest.
        """
        self._model().weights.update(weights, str(weight_version))

    def sleep(self, level: int = 1) -> None:
        """Refuse calls until `wake_up`. Level 1 frees the KV cache, and level 2 the weights too."""
        self._model().weights.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Wake the parts that `tags` names, "weights" or "kv_cache", or else both."""
        self._model().weights.wake_up(tags)

    def is_sleeping(self) -> bool:
        return bool(self._model().weights.asleep)

    @property
    def model_version(self) -> str:
        """The id of the weights, config and tokenizer as they were loaded or updated."""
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

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the parameters that a call without any would use."""
        return self._model().default_params()

    def get_world_size(self, include_dp: bool = True) -> int:
        """Return the number of ranks. An `LLM` has one worker, so `include_dp` has no effect."""
        local = self._open()
        return local.settings.ranks if isinstance(local, LocalModel) else 1

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Empty the cache and all its tiers. No request runs between calls, so this succeeds."""
        if isinstance(local := self._open(), LocalModel):
            local.reset_cache()
        return True

    def reset_mm_cache(self) -> None:
        """Forget the images' features, along with the prefix cache that holds their KV."""
        self.reset_prefix_cache()

    def close(self) -> None:
        """Stop the engine and free its memory. Safe to call twice."""
        self._queued = []
        self._local = None
        _close(self._owned)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    if not TYPE_CHECKING:  # A type checker would then accept any attribute.

        def __getattr__(self, name: str) -> NoReturn:
            reason = UNSUPPORTED_METHODS.get(name)
            raise AttributeError(f"LLM has no {name}" + (f": {reason}" if reason else ""))

    def _prompt_jobs(
        self,
        prompts: Prompts,
        sampling_params: SamplingArgument,
        lora_request: LoRAArgument,
        priority: Priority,
        fields: dict[str, Any],
    ) -> list[_Job]:
        listed = as_prompts(prompts)
        jobs = self._jobs(start_completion, listed, sampling_params, lora_request, priority, fields)
        for prompt, job in zip(listed, jobs, strict=True):
            text = prompt.get("prompt") if isinstance(prompt, dict) else prompt
            job.prompt = text if isinstance(text, str) else None
        return jobs

    def _chat_jobs(
        self,
        messages: Chats,
        sampling_params: SamplingArgument,
        lora_request: LoRAArgument,
        options: ChatOptions,
    ) -> list[_Job]:
        if unknown := sorted(options.keys() - ChatOptions.__annotations__.keys()):
            raise TypeError(f"chat got an unexpected keyword argument {unknown[0]!r}")
        chats: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        common = without_none(**{name: options.get(name) for name in _CONVERSATION_OPTIONS})
        listed = [common | {"messages": [*map(with_image_urls, chat)]} for chat in chats]
        fields = input_fields(
            options.get("tokenization_kwargs"), options.get("mm_processor_kwargs")
        ) | without_none(chat_template_kwargs=options.get("chat_template_kwargs"))
        priority = options.get("priority")
        template = options.get("chat_template")
        jobs = self._jobs(
            start_chat, listed, sampling_params, lora_request, priority, fields, template
        )
        for job in jobs:
            job.prompt = job.writer.tokenizer.decode(list(job.generation.prompts[0].token_ids))
        return jobs

    def _jobs(
        self,
        start: Starter,
        prompts: list[Any],
        sampling_params: SamplingArgument,
        lora_request: LoRAArgument,
        priority: Priority,
        common_fields: dict[str, Any],
        chat_template: str | None = None,
    ) -> list[_Job]:
        params: list[Any] = for_each("sampling_params", sampling_params, len(prompts))
        adapters: list[Any] = for_each("lora_request", lora_request, len(prompts))
        priorities: list[Any] = for_each("priority", priority, len(prompts))
        fronts = self._model().fronts(adapters, chat_template)
        fields = [
            option_fields(each, max(self._model().vocabulary, front.adapter_tokens))
            | common_fields
            | without_none(priority=value)
            for each, value, front in zip(params, priorities, fronts, strict=True)
        ]
        generations = self._prepare(start, prompts, fields, fronts)
        return [
            _Job(next(self._ids), generation, _writer(front, prompt_params, adapter))
            for generation, front, prompt_params, adapter in zip(
                generations, fronts, params, adapters, strict=True
            )
        ]

    def _finish(self, jobs: list[_Job], progress: Progress) -> list[RequestOutput]:
        answers = self._gather([job.generation for job in jobs], progress)
        return [
            replace(job.writer.request(job.id, choices), prompt=job.prompt)
            for job, choices in zip(jobs, answers, strict=True)
        ]

    def _prepare(
        self,
        start: Starter,
        prompts: list[Any],
        fields: list[dict[str, Any]],
        fronts: list[GeneratingModel],
    ) -> list[Generation]:
        """Prepare every prompt, so that bad input fails before any is generated from."""
        model = self._model()
        items = [
            (front, prompt, model.with_seed(prompt_fields))
            for front, prompt, prompt_fields in zip(fronts, prompts, fields, strict=True)
        ]
        return self._runner.map(lambda item: start(*item), items, model.settings.max_requests)

    def _gather(self, generations: list[Generation], progress: Progress) -> list[list[Choice]]:
        model = self._model()
        concurrency = model.settings.max_requests
        priorities = [generation.options.priority or 0 for generation in generations]
        with model.weights.in_use():
            answers = self._runner.map(
                Generation.gather, generations, concurrency, progress, priorities
            )
            model.weights.label(answers)
        return answers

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


def _writer(
    front: GeneratingModel, params: SamplingParams | None = None, adapter: LoRARequest | None = None
) -> ResultWriter:
    return ResultWriter(front.tokenizer, front.end_token_ids, params or SamplingParams(), adapter)
