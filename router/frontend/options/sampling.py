"""From resolved options to how a worker samples, searches and stops."""

import secrets

from ....configs.api import Limits, RequestSettings
from ....workers.common.protocol.errors import InvalidRequest
from ....workers.common.protocol.requests import Bans, Beams, Sampling, Stops
from ..templates.tokenizer import Tokenizer
from .options import Options
from .validation import check_bound, check_count, check_token_ids, shown

_NOT_FOR_BEAMS = {  # with their neutral values
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "allowed_token_ids": None,
    "bad_words": [],
}
_BAD_WORD_TOKENS = 32  # each length costs a look-up for each token drawn


def sampling_of(options: Options, vocabulary: int) -> Sampling:
    temperatures = _temperatures(options)
    if options.use_beam_search:
        return Sampling((0.0,) * len(temperatures))
    return Sampling(
        temperatures,
        seed=secrets.randbits(63) if options.seed is None else options.seed % 2**64,
        top_k=max(options.top_k or 0, 0),
        top_p=1.0 if options.top_p is None else options.top_p,
        min_p=options.min_p or 0.0,
        repetition_penalty=options.repetition_penalty or 1.0,
        frequency_penalty=options.frequency_penalty or 0.0,
        presence_penalty=options.presence_penalty or 0.0,
        logit_bias=_logit_bias(options, vocabulary),
    )


def beams_of(options: Options, settings: RequestSettings, constrained: bool) -> Beams | None:
    if not options.use_beam_search:
        return None
    n = options.n or 1
    width = options.beam_width or n
    check_bound("beam_width", width, settings.bounds.beam_width)
    if n > width:
        raise InvalidRequest(f"n is {n}, but beam search returns at most beam_width, {width}.", "n")
    if constrained:
        raise InvalidRequest(
            "Beam search cannot enforce a response_format or tool calls; turn one of them off.",
            "use_beam_search",
        )
    for field, neutral in _NOT_FOR_BEAMS.items():
        if field in options.model_fields_set and getattr(options, field) not in (neutral, None):
            raise InvalidRequest(
                f"{field} is {shown(getattr(options, field))}, but beam search ranks the model's "
                "own log-probabilities; leave it out.",
                field,
            )
    length_penalty = 1.0 if options.length_penalty is None else options.length_penalty
    return Beams(width, length_penalty, options.early_stopping or False)


def stops_of(
    options: Options,
    settings: RequestSettings,
    end_token_ids: frozenset[int],
    limits: Limits,
    vocabulary: int,
) -> Stops:
    """The lengths are left at 0: they depend on the prompt."""
    strings = [options.stop] if isinstance(options.stop, str) else options.stop or []
    ids, sequences = options.stop_token_ids or [], options.stop_token_sequences or []
    check_count("stop", len(strings), limits.stops)
    check_count("stop_token_ids", len(ids), limits.stops)
    check_count("stop_token_sequences", len(sequences), limits.stops)
    check_token_ids("stop_token_ids", ids, vocabulary)
    for at, string in enumerate(strings):
        check_count(f"stop[{at}]", len(string), limits.stop_length, "characters")
    for at, sequence in enumerate(sequences):
        check_count(f"stop_token_sequences[{at}]", len(sequence), limits.stop_length, "tokens")
        check_token_ids(f"stop_token_sequences[{at}]", sequence, vocabulary)
    ends = frozenset() if options.ignore_eos else end_token_ids
    return Stops(
        max_tokens=0,
        token_ids=ends.union(ids, settings.extra_stop_token_ids),
        token_sequences=tuple(map(tuple, sequences)),
        strings=tuple(strings),
        in_text=bool(options.include_stop_str_in_output),
    )


def bans_of(options: Options, tokenizer: Tokenizer, limits: Limits, vocabulary: int) -> Bans | None:
    """A bad word is banned as the tokenizer spells it, alone and after a space."""
    allowed, words = options.allowed_token_ids or [], options.bad_words or []
    check_token_ids("allowed_token_ids", allowed, vocabulary)
    check_count("bad_words", len(words), limits.stops)
    runs = set()
    for at, word in enumerate(words):
        check_count(f"bad_words[{at}]", len(word), limits.stop_length, "characters")
        for spelling in {word, word.lstrip(), " " + word.lstrip()} if word.strip() else {word}:
            runs.add(run := tuple(tokenizer.encode(spelling)))
            check_count(f"bad_words[{at}]", len(run), _BAD_WORD_TOKENS, "tokens")
    runs.discard(())
    return Bans(tuple(set(allowed)), tuple(runs)) if allowed or runs else None


def lengths_of(options: Options, settings: RequestSettings, room: int) -> tuple[int, int]:
    """`min_tokens` and `max_tokens`. A default shrinks to fit; so does a ceiling."""
    least, most = options.min_tokens or 0, options.max_tokens
    if most is None or "max_tokens" not in options.model_fields_set:
        caps = (options.token_ceiling or most, settings.bounds.max_tokens, max(room, 1))
        most = min(cap for cap in caps if cap is not None)
    if least > most and "min_tokens" in options.model_fields_set:
        raise InvalidRequest(f"min_tokens is {least}, above max_tokens, {most}.", "min_tokens")
    return min(least, most), most


def _temperatures(options: Options) -> tuple[float, ...]:
    n, temperature = options.n or 1, options.temperature
    if not isinstance(temperature, list):
        return (1.0 if temperature is None else temperature,) * n
    if len(temperature) != n:
        raise InvalidRequest(
            f"temperature has {len(temperature)} values, but n is {n}; give a number, or one "
            "value for each answer.",
            "temperature",
        )
    return tuple(temperature)


def _logit_bias(options: Options, vocabulary: int) -> dict[int, float]:
    biases = {}
    for key, bias in (options.logit_bias or {}).items():
        try:
            biases[int(key)] = bias
        except ValueError:
            raise InvalidRequest(
                f"logit_bias has the key {shown(key)}, but its keys are token ids.", "logit_bias"
            ) from None
    check_token_ids("logit_bias", biases, vocabulary)
    return biases
