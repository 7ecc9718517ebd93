"""Limits on what a call's options cost once they are multiplied by its prompts and choices."""

from collections.abc import Sequence

from ....configs.api import Limits
from ....workers.common.protocol.requests import Request
from .options import Options
from .validation import check_count


def check_copies(common: Request, prompts: int, limits: Limits) -> None:
    """Each prompt travels with its own options, and each choice is sampled with its own biases."""
    stops, bans = common.stops, common.bans
    for field, count in {
        "stop": sum(map(len, stops.strings)),
        "stop_token_sequences": sum(map(len, stops.token_sequences)),
        "allowed_token_ids": len(bans.all_but) if bans else 0,
        "bad_words": sum(map(len, bans.runs)) if bans else 0,
        "prediction": len(common.prediction),
    }.items():
        if count and prompts > 1:
            unit = f"values, counting each once for each of {prompts} prompts"
            check_count(field, prompts * count, limits.json_values, unit)
    if biases := len(common.sampling.logit_bias):
        choices = prompts * common.n
        unit = f"values, counting each once for each of {choices} choices"
        check_count("logit_bias", choices * biases, limits.json_values, unit)


def check_echoes(requests: Sequence[Request], options: Options, copies: int, limit: int) -> None:
    """A reply can repeat a prompt in each of `copies` choices, though it is computed once."""
    if options.prompt_logprobs is not None:
        field = "prompt_logprobs"
    elif options.echo or options.return_token_ids:
        field = "echo" if options.echo else "return_token_ids"
    else:
        return
    tokens = sum(len(request.prompt) for request in requests)
    count = copies * tokens * (1 + (requests[0].prompt_alternatives or 0))
    check_count(field, count, limit, "tokens and alternatives to report")
