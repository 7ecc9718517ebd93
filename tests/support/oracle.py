"""What the fake model should answer, by plain loops that know of no cache, batch or worker."""

from typing import NamedTuple

from prefixserve.workers.common.protocol.outputs import Delta
from prefixserve.workers.engine.sampling.request_state import noise_key

from .fake_runner import distribution, entry, letters, pick, visible


class Model(NamedTuple):
    windows: tuple
    recurrent: bool

    def logprobs(self, tokens):
        return distribution(visible(tokens, self.windows, self.recurrent))


def expected_tokens(request, sample, model):
    temperature = request.sampling.temperatures[sample]
    key, output = noise_key(request.sampling.seed, sample), []
    while not _finish_reason(output, request.stops):
        tokens = [*request.prompt, *output]
        output.append(pick(model.logprobs(tokens), temperature, key, len(tokens)))
    return output


def expected_answers(request, model):
    """A whole delta for each of its answers."""
    if request.beams:
        found = _beam_search(request, model)[: request.n]
    else:
        found = [(None, expected_tokens(request, sample, model)) for sample in range(request.n)]
    return [_answer(request, model, index, *each) for index, each in enumerate(found)]


def expected_logprobs(tokens, first, count, model):
    """Of the tokens from position `first` on."""
    return [
        entry(model.logprobs(tokens[:at]), tokens[at], count) for at in range(first, len(tokens))
    ]


def _finish_reason(output, stops):
    text = letters(output)
    if stops.token_ids.intersection(output) or any(each in text for each in stops.strings):
        return "stop"
    return "length" if len(output) == stops.max_tokens else None


def _answer(request, model, index, score, output):
    stops, prompt, logprobs = request.stops, request.prompt, None
    text = letters(token for token in output if token not in stops.token_ids)
    stop = min((each for each in stops.strings if each in text), key=text.index, default=None)
    text = text.partition(stop)[0] if stop else text
    if request.logprobs is not None:
        logprobs = expected_logprobs([*prompt, *output], len(prompt), request.logprobs, model)
    if request.beams and logprobs:  # A beam's entries always have ranks.
        for at, token in enumerate(output):
            everything = model.logprobs([*prompt, *output[:at]])
            rank = 1 + sum(other > everything[token] for other in everything)
            logprobs[at] = logprobs[at]._replace(rank=rank)
    return Delta(
        index, output, text, logprobs, _finish_reason(output, stops), score, stop_string=stop
    )


def _beam_search(request, model):
    """Scores and tokens, best first, by transformers' rules at their defaults."""
    width, stops = request.beams.width, request.stops
    live, finished = [(0.0, [])], []
    while live:
        ranked = sorted(
            (
                (score + logprob, [*output, token])
                for score, output in live
                for token, logprob in enumerate(model.logprobs([*request.prompt, *output]))
            ),
            reverse=True,
        )[: max(2, 1 + len(stops.token_ids)) * width]
        live = [each for each in ranked if not _finish_reason(each[1], stops)][:width]
        ended = [(s / len(out), out) for s, out in ranked[:width] if _finish_reason(out, stops)]
        finished = sorted(finished + ended, reverse=True)[:width]
        is_full = live and len(finished) == width
        if is_full and (width == 1 or live[0][0] / len(live[0][1]) <= finished[-1][0]):
            break
    return finished
