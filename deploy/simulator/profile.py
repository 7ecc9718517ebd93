"""The simulator's model of a worker: how long its steps and loads take, and how much it holds."""

from pathlib import Path
from statistics import median
from typing import Any

import httpx
import yaml
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from ...configs.base import Section
from ...workers.common.protocol.events import DISK, HOST, PEER, Rates


class ProfileError(ValueError):
    """A profile could not be read from a file or from a server."""


class Profile(Section):
    """The costs and limits of a simulated worker. Its fields are the keys of a `--profile` file."""

    step_s: PositiveFloat = Field(description="For every step.")
    token_s: NonNegativeFloat = Field(description="For each token fed.")
    pair_s: NonNegativeFloat = Field(description="For each (prefill token, earlier token) pair.")
    context_s: NonNegativeFloat = Field(description="For each token that decoding reads.")
    cache_tokens: PositiveInt = 400_000
    max_step_tokens: PositiveInt = 8192
    max_running_sequences: PositiveInt = 256
    max_waiting_requests: int = Field(128, ge=0)
    token_bytes: PositiveInt = Field(128 << 10, description="Of KV.")
    host_cache_tokens: NonNegativeInt = 0
    host_gb_per_s: PositiveFloat = 50
    disk_cache_tokens: NonNegativeInt = Field(0, description="Of each disk.")
    disk_gb_per_s: PositiveFloat = 5
    workers_per_disk: PositiveInt = 1
    link_gb_per_s: NonNegativeFloat = Field(0, description="Into each worker; 0 for no links.")

    def rates(self, slowdown: float = 1.0) -> Rates:
        """Return the rates of a worker that takes `slowdown` times as long as the profile says."""
        terms = self.step_s, self.token_s, self.pair_s, self.context_s
        return Rates(*(slowdown * seconds for seconds in terms))


# An 8B model on an H100. This is an estimate on paper, not a measurement.
H100_8B = Profile(step_s=6e-3, token_s=25e-6, pair_s=0.9e-9, context_s=45e-9)


def read_profile(path: Path) -> Profile:
    """Read a profile from a YAML or JSON file."""
    try:
        return Profile.model_validate(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        raise ProfileError(f"The file cannot be read as YAML or JSON: {error}") from None
    except ValidationError as invalid:
        fault = invalid.errors()[0]
        raise ProfileError(
            f"{fault['loc'][0] if fault['loc'] else 'The file'}: {fault['msg']}. "
            f"A profile's keys are {', '.join(Profile.model_fields)}."
        ) from None


def calibrate(url: str, model: str | None = None, api_key: str | None = None) -> Profile:
    """Build a profile from the median of what a running server's workers have measured."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    address = url.rstrip("/").removesuffix("/v1") + "/workers"
    try:
        listed = httpx.get(address, headers=headers).raise_for_status().json()["workers"]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        raise ProfileError(f"{address} did not list its workers: {error}") from None
    ready = [worker for worker in listed if worker["state"] == "ready" and "rates" in worker]
    served = list(dict.fromkeys(worker["model"] for worker in ready))
    if not served:
        raise ProfileError(f"{address} lists no generating worker that is ready.")
    if model not in served and (model or len(served) > 1):
        raise ProfileError(f"Choose --model from those that are ready: {', '.join(served)}.")
    workers = [worker for worker in ready if model in (None, worker["model"])]
    first = workers[0]
    return Profile(
        **{term: median(worker["rates"][term] for worker in workers) for term in first["rates"]},
        cache_tokens=first["blocks_total"] * first["block_size"],
        max_step_tokens=first["max_step_tokens"],
        max_running_sequences=first["max_running_sequences"],
        **_tiers(workers),
    )


def _tiers(workers: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the profile's fields for the tiers that these entries of `GET /workers` list."""
    first = workers[0]
    tiers = first.get("tiers")
    if not tiers:
        return {}
    token_bytes = round(next(iter(tiers.values()))["rates"]["token_bytes"])
    fields = {"token_bytes": token_bytes}
    for tier, name in ((HOST, "host"), (DISK, "disk"), (PEER, "link")):
        if tier in tiers:
            token_s = median(worker["tiers"][tier]["rates"]["token_s"] for worker in workers)
            fields[f"{name}_gb_per_s"] = token_bytes / token_s / 1e9
            if tier != PEER:
                fields[f"{name}_cache_tokens"] = tiers[tier]["bytes_total"] // token_bytes
    return fields | {
        "workers_per_disk": [worker["node"] for worker in workers].count(first["node"])
    }
