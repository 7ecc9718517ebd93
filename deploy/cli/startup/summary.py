"""The last lines of a start: what is served, and where."""

from collections.abc import Iterator, Sequence
from typing import Any

from ray.serve.schema import HTTPOptionsSchema

from .preparation import Prepared


def summary(
    plan: Prepared, http: HTTPOptionsSchema, workers: Sequence[dict[str, Any]]
) -> Iterator[str]:
    """`workers` are entries of /workers."""
    for model in plan.settings.models:
        if own := [each for each in workers if each["model"] == model.name]:
            count, (weights, tool_format) = len(own), plan.facts[model.name]
            yield (
                f"{model.name}: {count} {own[0]['backend']} worker{'s' * (count > 1)}, "
                f"{weights} weights, a context of {min(w['context_tokens'] for w in own):,} "
                f"tokens, a cache of {sum(w['cache_tokens'] for w in own):,}, {tool_format} tools, "
                f"version {own[0]['version']}"
            )
    for encoder in plan.settings.encoders:
        if encoder.on_demand:
            yield f"{encoder.name}: starts at its first request"
    if warning := plan.settings.api.access.exposure_warning(http.host):
        yield f"warning: {warning}"
    names = ", ".join(each.name for each in plan.settings.served)
    scheme = "https" if http.ssl_certfile else "http"
    host = f"[{http.host}]" if ":" in http.host else http.host
    yield f"serving {names} at {scheme}://{host}:{http.port}"
