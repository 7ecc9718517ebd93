"""The lines that `serve` prints once it has started: what is served, and where."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ....configs.settings import Settings

if TYPE_CHECKING:  # this module is imported before Ray's environment is set
    from ray.serve.schema import HTTPOptionsSchema


class ModelFormats(NamedTuple):
    """The formats that the preflight checks found in a model's files."""

    weight_type: str
    tool_format: str
    implementation: str  # which way the model runs, and whether its bits depend on the batch


def summary(
    settings: Settings,
    formats: Mapping[str, ModelFormats],
    http: "HTTPOptionsSchema",
    workers: Sequence[dict[str, Any]],
) -> Iterator[str]:
    """Yield the lines to print. `formats` is by model name, and `workers` are from /workers."""
    for model in settings.models:
        if model_workers := [worker for worker in workers if worker["model"] == model.name]:
            yield _model_line(model.name, formats[model.name], model_workers)
            yield f"{model.name}: {formats[model.name].implementation}"
    for served in settings.served:
        if served.on_demand:
            yield f"{served.name}: starts at its first request"
    if warning := settings.api.access.exposure_warning(http.host):
        yield f"warning: {warning}"
    names = ", ".join(model.name for model in settings.served)
    scheme = "https" if http.ssl_certfile else "http"
    host = f"[{http.host}]" if ":" in http.host else http.host
    yield f"serving {names} at {scheme}://{host}:{http.port}"


def _model_line(name: str, formats: ModelFormats, workers: Sequence[dict[str, Any]]) -> str:
    noun = "workers" if len(workers) > 1 else "worker"
    context_tokens = min(worker["context_tokens"] for worker in workers)
    cache_tokens = sum(worker["cache_tokens"] for worker in workers)
    return (
        f"{name}: {len(workers)} {workers[0]['backend']} {noun}, {formats.weight_type} weights, "
        f"a context of {context_tokens:,} tokens, a cache of {cache_tokens:,}, "
        f"{formats.tool_format} tools, version {workers[0]['version']}"
    )
