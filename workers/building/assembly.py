"""Builds an engine from its settings. Needs no Ray."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from ...configs.engine import EngineSettings
from ...kernels.choice import load_kernels
from ...kernels.exchange import Exchange, Rank
from ...kernels.interface import Kernels
from ...kernels.sampling import Strategy
from ..common.gc_tuning import calm_collector
from ..common.protocol.control import source_of
from ..common.protocol.hashing import CacheIdentity
from ..common.protocol.version import ModelVersion
from ..common.protocol.worker_info import Capacity, WorkerInfo
from ..engine.drafting.drafter import Drafter
from ..engine.drafting.lookup import LookupDrafter, OutputHistory
from ..engine.drafting.model import ModelDrafter
from ..engine.drafting.speculator import Speculator
from ..engine.pipeline import PipelinedEngine
from ..engine.runner import HeadRunner, Runner
from ..engine.step_costs import StepCosts
from ..engine.warmup import TimingStore, calibrate
from ..models.architectures.registry import describe
from ..models.checkpoint import Checkpoint, ModelError
from ..models.decoder import Decoder
from ..models.generic.spec import GenericSpec
from ..models.heads.choice import with_head
from ..models.heads.formats import variant_of
from ..models.identity import model_version, worker_identity
from ..models.loading.opening import at_load, open_source, weight_dtype
from ..models.lora import check_adapters, spare_tokens
from ..models.spec import ModelSpec
from ..models.stages import Stage, StageDecoder, cut_into_stages
from ..models.tensor_names import check_tensor_names
from ..parallel.commands import FollowerState, RankCommand
from ..parallel.exchanges import check_gpus, open_exchange
from ..parallel.group import Leader, RankGroup
from ..parallel.page_copier import make_copier
from ..parallel.runners import leader_runner
from ..runner.adapters import Adapters
from ..runner.images import HeldFeatures, load_image_encoder, with_images
from ..runner.runner import ModelRunner
from ..runner.suppression import read_suppressed_tokens
from .generic import check_generic_settings, load_generic_decoder
from .heads import load_head_together, measure_head, reload_head
from .remembered_costs import timing_store
from .selftest.start import check_graph
from .shared_weights import load_shared
from .sizing import cache_budget_bytes, graph_buckets, size_cache
from .start_cache import StartCache
from .tiers import add_tiers
from .tuning import check_and_tune
from .vocabularies import Vocabularies
from .weights import ModelParts, RankWeights, UpdatableEngine

logger = logging.getLogger(__name__)

_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_HISTORY_BYTES = 64 << 20


def build_engine(
    settings: EngineSettings,
    *,
    gpu_share: float = 1.0,
    kernels: Kernels | None = None,
    leader: Leader | None = None,
) -> UpdatableEngine:
    """Load a model, warm it up and return its engine.

    `gpu_share` is the fraction of its GPU that this worker was given. Several ranks need a
    `leader`, which the caller closes after the engine's last step.
    """
    leader = leader or Leader(1)
    assert leader.size == settings.ranks
    models = describe_models(settings)
    check_gpus(settings.device, leader.placement)
    leader.send(LoadModel(settings.model_dump(include=set(EngineSettings.model_fields)), gpu_share))
    checkpoint, model = models[0]
    speculation = settings.speculation
    # The tokenizer is built first, so that the weights can reuse the memory that this frees.
    with ThreadPoolExecutor(1, "version") as thread:
        hashing = thread.submit(model_version, checkpoint, model)
        vocabularies = Vocabularies(checkpoint, model, settings)
    version = hashing.result()
    logger.info("Loading %s, version %s.", checkpoint.name, version.id)
    # Nothing may be read from the files after `load_runners`, as they may change during warm-up.
    dtype = weight_dtype(checkpoint, settings.dtype)
    with leader.placement.pinned():
        local_runners = load_runners(settings, models, gpu_share, leader, kernels)
        runners = [leader_runner(each, index, leader) for index, each in enumerate(local_runners)]
        stores = [
            timing_store(settings, files, runner)
            for (files, _), runner in zip(models, local_runners, strict=True)
        ]
        costs = list(map(_step_costs, runners, local_runners, stores))
        head_record = measure_head(runners[0], local_runners[0])
    for runner in local_runners:
        runner.decoder.kernels.clear_cache(runner.cache)
    leader.start_serving()

    drafters: list[Drafter] = []
    if speculation.drafter != "none":
        history = None if speculation.drafter == "ngram" else OutputHistory(_HISTORY_BYTES)
        drafters.append(LookupDrafter(history))
    if len(models) > 1:
        drafters.append(ModelDrafter(runners[1], local_runners[1].capacity, costs[1]))
    speculator = Speculator(drafters, costs[0], speculation.max_drafts)
    if head_record:
        speculator.use_head(cast(HeadRunner, runners[0]), head_record)

    vocabulary, compile_grammar = vocabularies.base
    kernels = local_runners[0].decoder.kernels
    adapters = local_runners[0].adapters
    identity = _cache_identity(checkpoint, version, settings, dtype)
    served = replace(model, head=local_runners[0].decoder.model.head)
    targets = adapters.targets if adapters else None
    stage = _stage_of(0, settings, models[0])
    block_shape = local_runners[0].cache[:, 0].shape
    edges = stage.edges if stage else ()
    worker = worker_identity(identity, served, kernels, block_shape, leader.size, edges)
    source = source_of(settings.model, settings.revision)
    stages = settings.pipeline_parallel_size
    make_engine = partial(_PipelinedEngine, stages=stages) if stage else UpdatableEngine
    engine: UpdatableEngine = make_engine(
        worker_info=WorkerInfo(
            identity,
            local_runners[0].capacity,
            vocabulary.size,
            kernels.name,
            targets,
            worker,
            version,
            source,
        ),
        runner=runners[0],
        costs=costs[0],
        speculator=speculator,
        vocabulary=vocabulary,
        compile_grammar=compile_grammar,
        adapter_vocabulary=vocabularies.of_adapter,
        max_adapters=settings.lora.max_resident,
        greedy_only=speculation.strategy == "greedy",
    )
    add_tiers(engine, make_copier(local_runners[0], leader), settings)
    engine.leader = leader
    engine.weights = _rank_weights(settings, models[0], local_runners, leader)
    return engine


class _PipelinedEngine(PipelinedEngine, UpdatableEngine):
    """The engine of several stages, whose weights can be replaced too."""


class LoadModel(RankCommand):
    """Has a follower load its slice of a model, in step with rank 0's `build_engine`."""

    settings: dict[str, Any]  # the fields of an `EngineSettings`
    gpu_share: float

    def run_on_follower(self, state: FollowerState) -> None:
        settings = EngineSettings(**self.settings)
        models = describe_models(settings)
        runners = load_runners(settings, models, self.gpu_share, state.group)
        state.set_runners(runners)
        state.weights = _rank_weights(settings, models[0], runners, state.group)
        calm_collector()


def load_runners(
    settings: EngineSettings,
    models: Sequence[tuple[Checkpoint, ModelSpec]],
    gpu_share: float,
    group: RankGroup,
    kernels: Kernels | None = None,
) -> list[ModelRunner]:
    """Load this rank's slice of the model and of any draft model, and allocate their caches.

    All ranks call this together. A draft model is split among the ranks of the first stage, or
    loaded by rank 0 only if their number does not suit it.

    Raises if the model's files have changed since its version was read. With several ranks, each
    reads the version of its own files as the exchange opens.
    """
    checkpoint = models[0][0]
    speculation = settings.speculation
    dtype = weight_dtype(checkpoint, settings.dtype)
    threads = settings.threads or group.placement.threads
    kernels = kernels or load_kernels(
        settings.device,
        dtype,
        threads,
        settings.cpu_products,
        _kv_dtype(settings),
        settings.batch_invariant,
    )
    exchange = open_exchange(
        group, kernels, [files for files, _ in models], settings.pipeline_parallel_size
    )
    step_tokens = settings.max_step_tokens or _STEP_TOKENS[kernels.device.type]
    quantization = at_load(checkpoint, settings.quantization)
    cache = StartCache.open()
    stage = _stage_of(group.index, settings, models[0])
    decoders = [
        load_decoder(*models[0], kernels, step_tokens, quantization, exchange, cache, stage)
    ]
    for files, model in models[1:] if stage is None or stage.is_first else ():
        if model.can_split(Rank(0, settings.tensor_parallel_size)):
            decoders.append(
                load_decoder(files, model, kernels, step_tokens, quantization, exchange, cache)
            )
        elif group.index == 0:
            decoders.append(
                load_decoder(files, model, kernels, step_tokens, quantization, None, cache)
            )
    load_head_together(decoders[0], quantization, group)
    adapters = Adapters(decoders[0], settings.lora) if settings.lora.enabled else None
    images = _load_images(checkpoint, decoders[0], settings, group)
    checkpoint.check_unchanged()
    if kernels.device.type == "cuda":
        check_and_tune(settings, decoders, step_tokens, cache)
    # Every rank gets the capacities that suit the one with the least memory.
    budgets = group.gather(cache_budget_bytes(settings, decoders, step_tokens, gpu_share), int)
    capacities = size_cache(settings, decoders, step_tokens, min(budgets)) if budgets else []
    capacities = group.broadcast(capacities, list[Capacity])
    buckets = graph_buckets(settings, decoders)

    runners = [ModelRunner(decoders[0], capacities[0], buckets, adapters, images)]
    runners[0].sampler.strategy = Strategy[speculation.strategy.upper()]
    runners[0].sampler.window = speculation.verify_window
    runners[0].sampler.suppress(read_suppressed_tokens(checkpoint, models[0][1].vocabulary))
    runners += [ModelRunner(draft, capacities[1], buckets) for draft in decoders[1:]]
    for runner in runners:
        runner.replays.record_buckets(runner.adapters is not None)
        if kernels.device.type == "cuda":
            check_graph(runner)
    return runners


def _stage_of(
    rank: int, settings: EngineSettings, described: tuple[Checkpoint, ModelSpec]
) -> Stage | None:
    """Return a rank's pipeline stage, or None if there is no pipeline. Raises `ModelError`."""
    checkpoint, model = described
    if settings.pipeline_parallel_size == 1:
        return None
    stages = cut_into_stages(model, settings.pipeline_parallel_size, checkpoint.name)
    return stages[rank // settings.tensor_parallel_size]


def _load_images(
    checkpoint: Checkpoint, decoder: Decoder, settings: EngineSettings, group: RankGroup
) -> HeldFeatures | None:
    if isinstance(decoder.model, GenericSpec):  # it serves only text
        return None
    if group.index:
        return HeldFeatures()
    return load_image_encoder(checkpoint, decoder.kernels, settings)


def _rank_weights(
    settings: EngineSettings,
    described: tuple[Checkpoint, ModelSpec],
    runners: Sequence[ModelRunner],
    group: RankGroup,
) -> RankWeights:
    """Return what replaces the main model's weights on this rank, and frees its memory."""
    checkpoint, model = described
    runner = runners[0]
    kernels = runner.decoder.kernels
    exchange = runner.decoder.exchange
    step_tokens = len(runner.decoder.residual)
    quantization = at_load(checkpoint, settings.quantization)
    stage = _stage_of(group.index, settings, described)
    has_head = runner.decoder.model.head is not None

    def load(files: Checkpoint) -> ModelParts:
        _check_tensor_names(files, model)
        decoder = load_decoder(
            files, model, kernels, step_tokens, quantization, exchange, None, stage
        )
        reload_head(decoder, has_head, files, quantization)
        adapters = Adapters(decoder, settings.lora) if settings.lora.enabled else None
        images = _load_images(files, decoder, settings, group)
        if model.image_use and images is None:
            raise ModelError(f"the update has no vision tower, which {checkpoint.name!r} needs")
        return ModelParts(decoder, adapters, images)

    return RankWeights(runners, checkpoint, load)


def describe_models(
    settings: EngineSettings, *, weights: bool = True
) -> list[tuple[Checkpoint, ModelSpec]]:
    """Return the checkpoint and spec of the model, and then those of any draft model.

    This reads no weights, and raises `ModelError` for settings that the model cannot serve. It
    therefore also serves as a check before start-up.
    """
    target = Checkpoint.of(settings, weights=weights)
    model = describe(target, settings.model_impl)
    context = settings.max_context_tokens or model.context_tokens
    if context > model.context_tokens:
        raise ModelError(
            f"max_context_tokens is {context}, but model {target.name!r} has only "
            f"{model.context_tokens} positions"
        )
    at_load(target, settings.quantization)
    model.check_ranks(settings.tensor_parallel_size, target.name)
    check_generic_settings(target, model, settings)
    size = model.vocabulary
    if spare := spare_tokens(model, settings.lora):
        model = model.with_vocabulary(size, spare)
    check_adapters(model, settings.lora)
    models = [(target, replace(model, context_tokens=context))]
    speculation, draft = settings.speculation, None
    if speculation.draft_model:
        draft = Checkpoint.open(
            speculation.draft_model, speculation.draft_revision, weights=weights
        )
    if draft and speculation.drafter in ("auto", "model") and not variant_of(draft):
        draft_model = describe(draft).with_vocabulary(size, spare)
        if draft.tokenizer.get_vocab() != target.tokenizer.get_vocab():
            raise ModelError(
                f"draft_model {draft.name!r} has another tokenizer than model {target.name!r}; "
                "the two must give every token the same id"
            )
        context = min(context, draft_model.context_tokens)
        models.append((draft, replace(draft_model, context_tokens=context)))
    for checkpoint, described in models:
        _check_tensor_names(checkpoint, described)
    seeing = with_images(target, models[0][1], settings)
    models[0] = target, with_head(target, seeing, settings, draft)
    _stage_of(0, settings, models[0])  # This raises if the layers are too few.
    read_suppressed_tokens(target, model.vocabulary)  # This raises if the list is malformed.
    return models


def _check_tensor_names(checkpoint: Checkpoint, model: ModelSpec) -> None:
    if not isinstance(model, GenericSpec):  # transformers matches the names as it loads
        check_tensor_names(checkpoint, model)


def _kv_dtype(settings: EngineSettings) -> torch.dtype | None:
    return None if settings.kv_cache_dtype == "auto" else getattr(torch, settings.kv_cache_dtype)


def _cache_identity(
    checkpoint: Checkpoint, version: ModelVersion, settings: EngineSettings, dtype: torch.dtype
) -> CacheIdentity:
    kv_dtype = _kv_dtype(settings)
    kv = f"KV {kv_dtype}" if kv_dtype else None
    types = str(dtype), at_load(checkpoint, settings.quantization), kv
    return CacheIdentity(version.id, ", ".join(filter(None, types)), settings.block_size)


def load_decoder(
    checkpoint: Checkpoint,
    model: ModelSpec,
    kernels: Kernels,
    step_tokens: int,
    quantization: str | None = None,
    exchange: Exchange | None = None,
    cache: StartCache | None = None,
    stage: Stage | None = None,
) -> Decoder:
    """Load a checkpoint's weights, or a `stage`'s. With an `exchange`, load this rank's slice."""
    if isinstance(model, GenericSpec):
        return load_generic_decoder(checkpoint, model, kernels, step_tokens)
    source = open_source(checkpoint, kernels, model.embeddings.name, quantization)
    kind = partial(StageDecoder, stage=stage) if stage else Decoder
    build = partial(kind, model, kernels=kernels, step_tokens=step_tokens, exchange=exchange)
    part = stage and (stage, model.head is not None)  # A head adds a table to the last stage.
    variant = quantization, model.vocabulary, exchange and exchange.rank, part
    return load_shared(cache, checkpoint, kernels, variant, source, build)


def _step_costs(runner: Runner, local: ModelRunner, store: TimingStore | None) -> StepCosts:
    """Time some synthetic steps, and return the cost model fitted to them."""
    model = local.decoder.model
    capacity = local.capacity
    buckets = [shape.tokens for shape in local.replays.shapes or ()]
    return calibrate(runner, capacity, model.vocabulary, model.has_experts, buckets, store)
