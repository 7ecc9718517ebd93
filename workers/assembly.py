"""Builds an engine from its settings. Needs no Ray."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from llguidance import LLTokenizer

from ..configs.engine import EngineSettings
from ..kernels.choice import load_kernels
from ..kernels.draws import Strategy
from ..kernels.interface import Kernels
from .engine.costs import StepCosts
from .engine.drafting.drafter import Drafter
from .engine.drafting.lookup import History, LookupDrafter
from .engine.drafting.model import ModelDrafter
from .engine.drafting.speculator import Speculator
from .engine.engine import Engine
from .engine.search.grammar import GrammarCompiler
from .engine.search.vocabulary import Vocabulary
from .engine.warmup import calibrate
from .models.architectures.registry import describe
from .models.checkpoint import Checkpoint, ModelError
from .models.decoder import Decoder
from .models.loading.opening import at_load, open_source, weight_dtype
from .models.lora import check_adapters
from .models.spec import ModelSpec
from .protocol.card import Capacity, WorkerCard
from .protocol.hashing import CacheIdentity, WorkerIdentity
from .runner.adapters import Adapters
from .runner.images import load_image_encoder
from .runner.replay import Buckets
from .runner.runner import ModelRunner
from .sizing import size_cache

_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_HISTORY_BYTES = 64 << 20


def build_engine(
    settings: EngineSettings, *, gpu_share: float = 1.0, kernels: Kernels | None = None
) -> Engine:
    """Load and warm up. `gpu_share` is the fraction of its GPU that this worker was given."""
    models = describe_models(settings)
    checkpoint, speculation = models[0][0], settings.speculation
    dtype = weight_dtype(checkpoint, settings.dtype)
    threads = settings.threads or len(os.sched_getaffinity(0))
    kv_dtype = (
        None if settings.kv_cache_dtype == "auto" else getattr(torch, settings.kv_cache_dtype)
    )
    kernels = kernels or load_kernels(
        settings.device, dtype, threads, settings.cpu_products, kv_dtype
    )
    step_tokens = settings.max_step_tokens or _STEP_TOKENS[kernels.device.type]
    quantization = at_load(checkpoint, settings.quantization)
    decoders = [load_decoder(*each, kernels, step_tokens, quantization) for each in models]
    adapters = Adapters(decoders[0], settings.lora) if settings.lora.enabled else None
    images = load_image_encoder(checkpoint, kernels, settings)
    capacities = size_cache(settings, decoders, step_tokens, gpu_share)

    runner = ModelRunner(decoders[0], capacities[0], _buckets(settings, kernels), adapters, images)
    runner.replays.record_buckets(settings.lora.enabled)
    costs = _step_costs(runner, capacities[0])
    runner.sampler.strategy = Strategy[speculation.strategy.upper()]
    runner.sampler.window = speculation.verify_window
    drafters: list[Drafter] = []
    if speculation.drafter != "none":
        history = None if speculation.drafter == "ngram" else History(_HISTORY_BYTES)
        drafters.append(LookupDrafter(history))
    if speculation.drafter == "model":
        drafters.append(_model_drafter(decoders[1], capacities[1], _buckets(settings, kernels)))

    size = decoders[0].model.vocabulary
    types = ", ".join(filter(None, (str(dtype), quantization, kv_dtype and f"KV {kv_dtype}")))
    identity = CacheIdentity(checkpoint.identity, types, settings.block_size)
    added = checkpoint.tokenizer.backend_tokenizer.get_added_tokens_decoder()
    targets = adapters.targets if adapters else None
    worker = _worker_identity(identity, kernels, runner.cache[:, 0].shape)
    return Engine(
        card=WorkerCard(identity, capacities[0], size, kernels.name, targets, worker),
        runner=runner,
        costs=costs,
        speculator=Speculator(drafters, costs, speculation.max_drafts),
        vocabulary=Vocabulary(
            size,
            checkpoint.tokenizer.backend_tokenizer.decode,
            _reasoning_tokens(checkpoint) if speculation.strategy == "nucleus" else None,
            frozenset(id for id, token in added.items() if token.special),
        ),
        compile_grammar=GrammarCompiler(partial(_grammar_tokenizer, checkpoint, size), size),
        max_adapters=settings.lora.max_resident,
        greedy_only=speculation.strategy == "greedy",
    )


def describe_models(settings: EngineSettings) -> list[tuple[Checkpoint, ModelSpec]]:
    """The model, then any draft model. Reads no weights, so it suits a check before start-up."""
    target = Checkpoint.open(settings.model, settings.revision)
    model = describe(target)
    context = settings.max_context_tokens or model.context_tokens
    if context > model.context_tokens:
        raise ModelError(
            f"max_context_tokens is {context}, but model {target.name!r} has only "
            f"{model.context_tokens} positions"
        )
    at_load(target, settings.quantization)
    check_adapters(model, settings.lora)
    models = [(target, replace(model, context_tokens=context))]
    if settings.speculation.draft_model:
        draft = Checkpoint.open(
            settings.speculation.draft_model, settings.speculation.draft_revision
        )
        small = describe(draft).with_vocabulary(model.vocabulary)
        if draft.tokenizer.get_vocab() != target.tokenizer.get_vocab():
            raise ModelError(
                f"draft_model {draft.name!r} has another tokenizer than model {target.name!r}; "
                "the two must give every token the same id"
            )
        context = min(context, small.context_tokens)
        models.append((draft, replace(small, context_tokens=context)))
    return models


def _worker_identity(
    cache: CacheIdentity, kernels: Kernels, block_shape: Sequence[int]
) -> WorkerIdentity:
    return WorkerIdentity(
        cache,
        backend=kernels.name,
        instruction_set=kernels.instruction_set,
        kernel_version=kernels.version,
        products=str(kernels.product_dtype),
        kv_dtype=str(kernels.cache_dtype),
        layout="x".join(map(str, block_shape)) + f" {kernels.cache_order}",
    )


def load_decoder(
    checkpoint: Checkpoint,
    model: ModelSpec,
    kernels: Kernels,
    step_tokens: int,
    quantization: str | None = None,
) -> Decoder:
    source = open_source(checkpoint, kernels, model.embeddings.name, quantization)
    return Decoder(model, source, kernels, step_tokens)


def _buckets(settings: EngineSettings, kernels: Kernels) -> Buckets | None:
    return Buckets.of(settings.graphs) if kernels.name == "cuda" else None


def _model_drafter(decoder: Decoder, capacity: Capacity, buckets: Buckets | None) -> ModelDrafter:
    runner = ModelRunner(decoder, capacity, buckets)
    runner.replays.record_buckets(adapters=False)
    return ModelDrafter(runner, capacity, _step_costs(runner, capacity))


def _step_costs(runner: ModelRunner, capacity: Capacity) -> StepCosts:
    model = runner.decoder.model
    return calibrate(runner, capacity, model.vocabulary, model.has_experts)


def _reasoning_tokens(checkpoint: Checkpoint) -> tuple[int, int] | None:
    added = checkpoint.tokenizer.get_added_vocab()
    start, end = added.get("<think>"), added.get("</think>")
    return None if start is None or end is None else (start, end)


def _grammar_tokenizer(checkpoint: Checkpoint, size: int) -> LLTokenizer:
    from llguidance.hf import from_tokenizer

    ends = list(checkpoint.eos_token_ids)
    return from_tokenizer(checkpoint.tokenizer, max(size, len(checkpoint.tokenizer)), ends)
