"""Converts resolved options to a request's parameters for sampling, beam search and stopping."""

import secrets

from ....configs.api import Limits, RequestSettings
from ....workers.common.protocol.errors import InvalidRequest
from ....workers.common.protocol.requests import Bans, Beams, Repetition, Sampling, Stops
from ..templates.tokenizer import Tokenizer
from .options import Options
from .validation import check_bound, check_count, check_token_ids, shown

_NOT_FOR_BEAMS = {  # options that beam search refuses, unless they have these neutral values
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "allowed_token_ids": None,
    "bad_words": [],
    "logprob_token_ids": [],
}
_BAD_WORD_TOKENS = 32  # each distinct length costs a look-up for each sampled token


def sampling_of(options: Options, vocabulary: int) -> Sampling:
    """Returns the sampling parameters. A request without a seed gets a random one."""
    temperatures = _temperatures(options)
    check_token_ids("logprob_token_ids", options.logprob_token_ids or (), vocabulary)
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
        logprob_token_ids=tuple(options.logprob_token_ids or ()),
    )


def beams_of(options: Options, settings: RequestSettings, constrained: bool) -> Beams | None:
    """Returns the beam search parameters, or None. `constrained` says that there is a grammar."""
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
    """Returns the stop conditions. The lengths depend on the prompt, so they are left at 0."""
    strings = [options.stop] if isinstance(options.stop, str) else options.stop or []
    ids = options.stop_token_ids or []
    sequences = options.stop_token_sequences or []
    check_count("stop", len(strings), limits.stops)
    check_count("stop_token_ids", len(ids), limits.stops)
    check_count("stop_token_sequences", len(sequences), limits.stops)
    check_token_ids("stop_token_ids", ids, vocabulary)
    for index, string in enumerate(strings):
        check_count(f"stop[{index}]", len(string), limits.stop_length, "characters")
    for index, sequence in enumerate(sequences):
        check_count(f"stop_token_sequences[{index}]", len(sequence), limits.stop_length, "tokens")
        check_token_ids(f"stop_token_sequences[{index}]", sequence, vocabulary)
    ends = frozenset() if options.ignore_eos else end_token_ids
    return Stops(
        max_tokens=0,
        token_ids=ends.union(ids, settings.extra_stop_token_ids),
        token_sequences=tuple(map(tuple, sequences)),
        strings=tuple(strings),
        in_text=bool(options.include_stop_str_in_output),
        repetition=_repetition(options),
    )


def bans_of(options: Options, tokenizer: Tokenizer, limits: Limits, vocabulary: int) -> Bans | None:
    """Returns the token bans of `allowed_token_ids` and `bad_words`, or None.

    A bad word is banned as the tokenizer spells it, both by itself and after a space.
    """
    allowed = options.allowed_token_ids or []
    words = options.bad_words or []
    check_token_ids("allowed_token_ids", allowed, vocabulary)
    check_count("bad_words", len(words), limits.stops)
    runs = set()
    for index, word in enumerate(words):
        check_count(f"bad_words[{index}]", len(word), limits.stop_length, "characters")
        spellings = {word}
        if word.strip():
            spellings |= {word.lstrip(), " " + word.lstrip()}
        for spelling in spellings:
            run = tuple(tokenizer.encode(spelling))
            runs.add(run)
            check_count(f"bad_words[{index}]", len(run), _BAD_WORD_TOKENS, "tokens")
    runs.discard(())
    return Bans(tuple(set(allowed)), tuple(runs)) if allowed or runs else None


def lengths_of(options: Options, settings: RequestSettings, available: int) -> tuple[int, int]:
    """Returns `min_tokens` and `max_tokens`.

    A `max_tokens` that the caller gave stands. A default or a `token_ceiling` shrinks to fit the
    `available` tokens.
    """
    min_tokens, max_tokens = options.min_tokens or 0, options.max_tokens
    if max_tokens is None or "max_tokens" not in options.model_fields_set:
        caps = (options.token_ceiling or max_tokens, settings.bounds.max_tokens, max(available, 1))
        max_tokens = min(cap for cap in caps if cap is not None)
    if min_tokens > max_tokens and "min_tokens" in options.model_fields_set:
        raise InvalidRequest(
            f"min_tokens is {min_tokens}, above max_tokens, {max_tokens}.", "min_tokens"
        )
    return min(min_tokens, max_tokens), max_tokens


def _repetition(options: Options) -> Repetition | None:
    wanted = options.repetition_detection
    if not (wanted and wanted.max_pattern_size):
        return None
    if options.use_beam_search:
        raise InvalidRequest(
            "Beam search cannot use repetition_detection; turn one of them off.", "use_beam_search"
        )
    return Repetition(wanted.min_pattern_size or 1, wanted.max_pattern_size, wanted.min_count)


def _temperatures(options: Options) -> tuple[float, ...]:
    n = options.n or 1
    temperature = options.temperature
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
