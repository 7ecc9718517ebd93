"""`prefixserve check`: whether a model can be served, and in how much memory."""

import asyncio
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import fill
from typing import TYPE_CHECKING, Annotated

import psutil
import typer

from ...configs.settings import ModelSettings
from ..terminal import show
from .config import load
from .flags import Arguments
from .serve import Level, read_arguments
from .startup.preparation import check_kind

if TYPE_CHECKING:
    from ...workers.models.checkpoint import Checkpoint

_GIB = 2**30
_STEP_TOKENS = 512


def check_model(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL] [KEY=VALUE]... [FLAG]...",
            help="A hub name, a folder, a config.json, a GGUF file or REPO:TYPE; and settings and "
            "flags, as for `serve`.",
            show_default=False,
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="A config file, as for `serve`.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="As for `serve`. Nothing listens.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="As for `serve`.")] = None,
    log_level: Annotated[
        Level, typer.Option(case_sensitive=False, help="As for `serve`.")
    ] = Level.INFO,
    memory_gb: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="The GiB available for weights and cache. By default, this machine's memory.",
        ),
    ] = None,
    list_supported: Annotated[
        bool, typer.Option("--list", help="List the supported families and formats.")
    ] = False,
) -> None:
    """Say whether a model can be served, and in how much memory: a dry run of `serve`."""
    if list_supported:
        for kind, names in _supported().items():
            show(fill(f"{kind}: {', '.join(names)}", 100, subsequent_indent="  "))
        return
    if not words and not config:
        raise typer.BadParameter("name a model, or give --config or --list")
    memory = psutil.virtual_memory().total if memory_gb is None else memory_gb * _GIB
    try:
        models = _models(read_arguments(config, words or []))
    except (ValueError, OSError) as error:
        show(f"This cannot be served: {error}")
        raise typer.Exit(1) from None
    verdicts = [_report(model, memory) for model in models]
    if not all(verdicts):
        raise typer.Exit(1)


def _models(given: Arguments) -> list[ModelSettings]:
    """Return what a command line would serve. An encoder is given as a model of its files."""
    if not given.model and not given.config:
        raise ValueError("name a model, or a config that lists one")
    no_built_in_encoder = [] if given.config else ["encoders=[]"]
    _, settings = load(given.config, given.model, no_built_in_encoder + given.overrides, given.keys)
    if settings.models and not _is_config_file(settings.models[0]):
        check_kind(given, settings)
    of_files = {"model", "revision", "hf_overrides"}
    encoders = (ModelSettings(**each.model_dump(include=of_files)) for each in settings.encoders)
    return [*settings.models, *encoders]


def _report(wanted: ModelSettings, memory: float) -> bool:
    """Print one model's report, and return whether it can be served."""
    rows: dict[str, str] = {}
    refusal = None
    try:
        with _opened(wanted) as checkpoint:
            rows |= dict(_describe(checkpoint, wanted, memory))
            if _is_config_file(wanted):
                rows["Checked"] = "only the config, and neither the tokenizer nor the tensors"
            else:
                rows |= dict(_try_start(checkpoint, wanted))
    except (ValueError, OSError) as error:
        refusal = error
    model = wanted.model
    show(f"{model} cannot be served: {refusal}" if refusal else f"{model} can be served.")
    for name, value in rows.items():
        show(f"  {name:<16} {value}")
    return refusal is None


def _supported() -> dict[str, list[str]]:
    from ...workers.models.architectures.registry import ARCHITECTURES, WRAPPERS
    from ...workers.models.checkpoint.gguf import families as gguf_families
    from ...workers.models.checkpoint.gguf.file import TYPES
    from ...workers.models.checkpoint.quantisation import METHODS
    from ...workers.models.encoders.families import FAMILIES

    return {
        "Generating": sorted(ARCHITECTURES),
        "Multimodal, around one of those": sorted(WRAPPERS),
        "Embedding and reranking": sorted(FAMILIES),
        "Quantised safetensors": sorted(METHODS),
        "GGUF architectures": sorted(gguf_families.FAMILIES),
        "GGUF types": list(TYPES),
    }


def _is_config_file(settings: ModelSettings) -> bool:
    return settings.model.endswith(".json")


@contextmanager
def _opened(settings: ModelSettings) -> Iterator["Checkpoint"]:
    """Open the model without its weights. A lone config file is opened as a checkpoint too."""
    from ...workers.models.checkpoint import Checkpoint

    path = Path(settings.model).expanduser()
    if not _is_config_file(settings):
        yield Checkpoint.of(settings, weights=False)
    elif path.name == "config.json":  # other files beside it may add to it
        yield Checkpoint(settings.model, path.parent, overrides=settings.hf_overrides)
    else:
        with TemporaryDirectory() as folder:
            shutil.copyfile(path, Path(folder, "config.json"))
            yield Checkpoint(settings.model, Path(folder), overrides=settings.hf_overrides)


def _describe(
    checkpoint: "Checkpoint", settings: ModelSettings, memory: float
) -> Iterator[tuple[str, str]]:
    """Yield the report's rows on the model's family, sizes and fit in `memory` bytes."""
    from ...workers.building.footprint import Footprint
    from ...workers.models.architectures.registry import describe
    from ...workers.models.encoders.families import is_encoder
    from ...workers.models.encoders.recipe import EncoderConfig
    from ...workers.models.generic.spec import how_it_runs
    from ...workers.models.stages import cut_into_stages

    yield "Family", str(checkpoint.raw_config.get("model_type"))
    if is_encoder(checkpoint):
        usage = EncoderConfig(checkpoint)
        yield "Use", f"{usage.use}, with no cache; list it under `encoders`"
        yield "Context", f"{usage.max_tokens:,} tokens"
        if named := [name for name, text in usage.prompts.items() if text and not usage.reranks]:
            yield "Prompts", ", ".join(named)
        return
    model = describe(checkpoint, settings.model_impl)
    yield "Runs", how_it_runs(model)
    ranks = settings.ranks
    model.check_ranks(settings.tensor_parallel_size, settings.model)
    sizes = ", ".join(map(str, model.tensor_parallel_sizes))
    note = f"; the memory below is that of each of {ranks} ranks" if ranks > 1 else ""
    yield "Tensor parallel", f"sizes {sizes}{note}"
    if settings.pipeline_parallel_size > 1:
        stages = cut_into_stages(model, settings.pipeline_parallel_size, settings.model)
        yield "Pipeline stages", f"{', '.join(str(len(each.layers)) for each in stages)} layers"
    footprint = Footprint.of(checkpoint, model, settings)
    parameters = f"{footprint.parameters / 1e9:,.2f} billion in {footprint.weight_type}"
    yield "Weights", f"{_size(footprint.weight_bytes)} ({parameters})"
    yield "KV for a token", _size(footprint.token_bytes)
    if footprint.state_bytes:
        yield "Recurrent state", f"{_size(footprint.state_bytes)} for a sequence"
    yield "Context", f"{model.context_tokens:,} tokens"
    step_tokens = settings.max_step_tokens or _STEP_TOKENS
    longest = footprint.longest_context_in(memory, settings.block_size, step_tokens)
    fitting = f"{footprint.tokens_in(memory):,} tokens of cache, and a context of {longest:,}"
    yield f"In {_size(memory)}", fitting if longest else "0 tokens: the weights leave no room"


def _try_start(checkpoint: "Checkpoint", settings: ModelSettings) -> Iterator[tuple[str, str]]:
    """Do all that a worker and a router do as they start, except load the weights.

    Yields the report's rows on the tokenizer and the chat template.
    """
    from ...router.frontend.conversation import Conversation, Message
    from ...router.frontend.model import GeneratingModel
    from ...router.frontend.options.options import Caller, Options
    from ...workers.building.assembly import describe_models
    from ...workers.common.protocol.errors import InvalidRequest
    from ...workers.models.encoders.families import is_encoder
    from ...workers.models.encoders.recipe import EncoderConfig
    from ...workers.models.generic.spec import GenericSpec

    if is_encoder(checkpoint):
        EncoderConfig(checkpoint).check_can_load()
        yield "Tokenizer", f"{len(checkpoint.tokenizer):,} tokens"
        return
    if isinstance(describe_models(settings, weights=False)[0][1], GenericSpec):
        yield "Not checked", "the tensors' names and the logits, which are verified at the start"
    front = GeneratingModel(settings)
    yield "Tokenizer", f"{front.tokenizer.size:,} tokens"
    if not front.template.source:
        yield "Chat", "no template, so only completions; `requests.chat_template` can give one"
        return
    chat = Conversation(messages=[Message(role="user", content="Hello")])
    try:
        tokens = asyncio.run(front.tokenize_chat(chat, Options(), Caller()))
    except InvalidRequest as error:
        raise ValueError(f"a chat of one user message fails. {error}") from error
    yield "Chat", f"its template renders a one-word message as {len(tokens):,} tokens"


def _size(count: float) -> str:
    if count >= _GIB:
        return f"{count / _GIB:.4g} GiB"
    if count >= 2**20:
        return f"{count / 2**20:.4g} MiB"
    return f"{count / 2**10:.4g} KiB"
