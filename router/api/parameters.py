"""From a request's parameters, under a deployment's defaults and bounds, to a worker's."""

import secrets
from typing import TypeVar

from ...configs.api import SETTABLE, Limits
from ...workers.protocol.errors import InvalidRequest
from ...workers.protocol.requests import Beams, Sampling, Stops
from .body import Body
from .checks import check_bound, check_count, check_token_ids, shown
from .model import GeneratingModel
from .schemas import Generation

Given = TypeVar("Given", bound=Generation)

_SYNONYMS = {"max_completion_tokens": "max_tokens", "top_logprobs": "logprobs"}
_NOT_FOR_BEAMS = {  # with their neutral values
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
}


def with_defaults(body: Given, model: GeneratingModel) -> Given:
    """`model_fields_set` of the result still tells what the client itself gave."""
    check_allowed(body, model)
    given = set(body.model_fields_set)
    for field in given & {"top_k", "n", "beam_width", "max_tokens", "max_completion_tokens"}:
        bound = getattr(model.settings.bounds, _SYNONYMS.get(field, field))
        check_bound(field, getattr(body, field), bound)
    values = model.defaults.missing_from(body)
    if "max_completion_tokens" in given:
        values["max_tokens"] = body.max_completion_tokens
        given.add("max_tokens")
    if "beam_width" in given and "use_beam_search" not in given:
        values["use_beam_search"] = True
    resolved = body.model_copy(update=values)
    resolved.model_fields_set.intersection_update(given)
    return resolved


def sampling_of(body: Generation, vocabulary: int) -> Sampling:
    temperatures = _temperatures(body)
    if body.use_beam_search:
        return Sampling((0.0,) * len(temperatures))
    return Sampling(
        temperatures,
        seed=secrets.randbits(63) if body.seed is None else body.seed % 2**64,
        top_k=max(body.top_k or 0, 0),
        top_p=1.0 if body.top_p is None else body.top_p,
        min_p=body.min_p or 0.0,
        repetition_penalty=body.repetition_penalty or 1.0,
        frequency_penalty=body.frequency_penalty or 0.0,
        presence_penalty=body.presence_penalty or 0.0,
        logit_bias=_logit_bias(body, vocabulary),
    )


def beams_of(body: Generation, model: GeneratingModel, constrained: bool) -> Beams | None:
    if not body.use_beam_search:
        return None
    n = body.n or 1
    width = body.beam_width or n
    check_bound("beam_width", width, model.settings.bounds.beam_width)
    if n > width:
        raise InvalidRequest(f"n is {n}, but beam search returns at most beam_width, {width}.", "n")
    if constrained:
        raise InvalidRequest(
            "Beam search cannot enforce a response_format or tool calls; turn one of them off.",
            "use_beam_search",
        )
    for field, neutral in _NOT_FOR_BEAMS.items():
        if field in body.model_fields_set and getattr(body, field) != neutral:
            raise InvalidRequest(
                f"{field} is {shown(getattr(body, field))}, but beam search ranks the model's own "
                "log-probabilities; leave it out.",
                field,
            )
    length_penalty = 1.0 if body.length_penalty is None else body.length_penalty
    return Beams(width, length_penalty, body.early_stopping or False)


def stops_of(body: Generation, model: GeneratingModel, limits: Limits, vocabulary: int) -> Stops:
    """The lengths are left at 0: they depend on the prompt."""
    strings = [body.stop] if isinstance(body.stop, str) else body.stop or []
    ids, sequences = body.stop_token_ids or [], body.stop_token_sequences or []
    check_count("stop", len(strings), limits.stops)
    check_count("stop_token_ids", len(ids), limits.stops)
    check_count("stop_token_sequences", len(sequences), limits.stops)
    check_token_ids("stop_token_ids", ids, vocabulary)
    for at, string in enumerate(strings):
        check_count(f"stop[{at}]", len(string), limits.stop_length, "characters")
    for at, sequence in enumerate(sequences):
        check_count(f"stop_token_sequences[{at}]", len(sequence), limits.stop_length, "tokens")
        check_token_ids(f"stop_token_sequences[{at}]", sequence, vocabulary)
    ends = frozenset() if body.ignore_eos else model.end_token_ids
    return Stops(
        max_tokens=0,
        token_ids=ends.union(ids, model.settings.extra_stop_token_ids),
        token_sequences=tuple(map(tuple, sequences)),
        strings=tuple(strings),
    )


def lengths_of(body: Generation, model: GeneratingModel, room: int) -> tuple[int, int]:
    """`min_tokens` and `max_tokens`. A default shrinks to fit; a client's own value never does."""
    least, most = body.min_tokens or 0, body.max_tokens
    if most is None or "max_tokens" not in body.model_fields_set:
        caps = (most, model.settings.bounds.max_tokens, max(room, 1))
        most = min(cap for cap in caps if cap is not None)
    if least > most and "min_tokens" in body.model_fields_set:
        raise InvalidRequest(f"min_tokens is {least}, above max_tokens, {most}.", "min_tokens")
    return min(least, most), most


def check_allowed(body: Body, model: GeneratingModel) -> None:
    if (allowed := model.settings.allowed) is None:
        return
    for field in sorted(body.model_fields_set):
        parameter = _SYNONYMS.get(field, field)
        if parameter in SETTABLE and parameter not in allowed:
            raise InvalidRequest(
                f"{field} may not be set on this server. Allowed: {', '.join(allowed) or 'none'}.",
                field,
            )


def _temperatures(body: Generation) -> tuple[float, ...]:
    n, temperature = body.n or 1, body.temperature
    if not isinstance(temperature, list):
        return (1.0 if temperature is None else temperature,) * n
    if len(temperature) != n:
        raise InvalidRequest(
            f"temperature has {len(temperature)} values, but n is {n}; give a number, or one "
            "value for each answer.",
            "temperature",
        )
    return tuple(temperature)


def _logit_bias(body: Generation, vocabulary: int) -> dict[int, float]:
    biases = {}
    for key, bias in (body.logit_bias or {}).items():
        try:
            biases[int(key)] = bias
        except ValueError:
            raise InvalidRequest(
                f"logit_bias has the key {shown(key)}, but its keys are token ids.", "logit_bias"
            ) from None
    check_token_ids("logit_bias", biases, vocabulary)
    return biases
