"""Reshaping the histories that agents send into ones that a template takes.

Each change is made where its cause is, so a longer history still begins with the shorter one.
"""

import re
from collections.abc import Callable, Iterator
from hashlib import sha256
from itertools import count, islice

from .tool_prompts import Turn, results_as_user_turns

_FILLER = "OK."  # where a template insists on an answer that the history lacks


def joined(first: Turn, *others: Turn) -> Turn:
    """With the role of the first."""
    turns = (first, *others)
    whole = {key: value for turn in reversed(turns) for key, value in turn.items()}
    return whole | {"content": "\n\n".join(turn["content"] for turn in turns if turn["content"])}


def with_one_system_turn(turns: list[Turn]) -> list[Turn]:
    """A late one joins its neighbour: at the top it would change the prompt's whole prefix."""
    groups: list[list[Turn]] = []
    waiting: list[Turn] = []  # for the turn after them
    for turn in turns:
        if turn["role"] == "system" and groups:
            if groups[-1][0]["role"] == "assistant":
                waiting.append(turn)
            else:
                groups[-1].append(turn)
        elif waiting and turn["role"] != "assistant":
            groups.append([turn | {"content": ""}, *waiting, turn])
            waiting = []
        else:
            groups += ([each] for each in (*_as_user(waiting), turn))
            waiting = []
    return _each_joined(groups) + _as_user(waiting)


def without_system_turn(turns: list[Turn], last: bool) -> list[Turn]:
    """Its text goes before that of the first user turn, or the last."""
    system, *rest = turns
    users = [at for at, turn in enumerate(rest) if turn["role"] == "user"]
    if system["role"] != "system" or not users:
        return turns
    at = users[-1 if last else 0]
    rest[at] = joined(system, rest[at]) | {"role": "user"}
    return rest


def alternating(turns: list[Turn]) -> list[Turn]:
    """User and assistant take turns, apart from calls and their results."""
    groups: list[list[Turn]] = []
    answered, called = True, False
    for turn in turns:
        if turn["role"] == "tool" and not called:
            (turn,) = results_as_user_turns([turn])
        role = turn["role"]
        last = groups[-1][-1] if groups else {"role": None}
        if role == "assistant" and not (turn["content"] or "tool_calls" in turn):
            continue
        if role == last["role"] != "tool" and "tool_calls" not in last:
            groups[-1].append(turn)
        elif role == "user" and not answered:
            groups += [[{"role": "assistant", "content": _FILLER}], [turn]]
        elif role == "assistant" and answered:
            groups += [[{"role": "user", "content": ""}], [turn]]
        else:
            groups.append([turn])
        if role in ("user", "assistant"):
            called = "tool_calls" in turn
            answered = role == "assistant" and not called
    return _each_joined(groups)


def with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Most templates show no ids, so only its place tells whose result each is."""
    ordered: list[Turn] = []
    for turn, results in _exchanges(turns):
        places = {call["id"]: at for at, call in enumerate(turn.get("tool_calls", ()))}
        if all(result.get("tool_call_id") in places for result in results):
            results.sort(key=lambda result: places[result["tool_call_id"]])
        ordered += [turn, *results]
    return ordered


def with_ids(turns: list[Turn], new_id: Callable[[Turn, int, int], str]) -> list[Turn]:
    """`new_id` gets a call, its place in its turn, and its place among all."""
    renamed: list[Turn] = []
    numbers = count()
    for turn, results in _exchanges(turns):
        old = turn.get("tool_calls", [])
        calls = [call | {"id": new_id(call, at, next(numbers))} for at, call in enumerate(old)]
        by_id = {call["id"]: new["id"] for call, new in zip(old, calls, strict=True)}
        renamed.append(turn | {"tool_calls": calls} if calls else turn)
        for at, result in enumerate(results):
            by_place = calls[at]["id"] if at < len(calls) else None
            known = by_id.get(result.get("tool_call_id")) if len(by_id) == len(calls) else None
            id = known or by_place or nine_characters({"id": result.get("tool_call_id")}, at, at)
            renamed.append(result | {"tool_call_id": id})
    return renamed


def nine_characters(call: Turn, place: int, number: int) -> str:
    """Our ids end with the model's own."""
    own = re.search(r"[A-Za-z0-9]{9}\Z", call["id"] or "")
    return own[0] if own else sha256(str(call["id"] or number).encode()).hexdigest()[:9]


def one_call_a_turn(turns: list[Turn], paired: bool) -> list[Turn]:
    """`paired` puts each result straight after its call."""
    split: list[Turn] = []
    for turn, results in _exchanges(turns):
        first, *others = turn.get("tool_calls") or [None]
        split.append(turn | {"tool_calls": [first]} if first else turn)
        unplaced = iter(results)
        for call in others:
            if paired:
                split += islice(unplaced, 1)
            split.append({"role": turn["role"], "content": "", "tool_calls": [call]})
        split += unplaced
    return split


def with_objects_for_arguments(turn: Turn) -> Turn:
    """Only JSON can show a call that was cut short. Elsewhere it loses its arguments."""
    calls = [
        call
        if isinstance(call["function"]["arguments"], dict)
        else call | {"function": call["function"] | {"arguments": {}}}
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"tool_calls": calls} if calls else turn


def with_text_as_reasoning(turn: Turn) -> Turn:
    if not ("tool_calls" in turn and turn["content"]):
        return turn
    thoughts = filter(None, (turn.get("reasoning_content"), turn["content"]))
    return turn | {"content": "", "reasoning_content": "\n\n".join(thoughts)}


def _each_joined(groups: list[list[Turn]]) -> list[Turn]:
    """Joining turn by turn instead would copy a group's text again for each of its turns."""
    return [joined(*group) if len(group) > 1 else group[0] for group in groups]


def _as_user(system: list[Turn]) -> list[Turn]:
    return [joined(*system) | {"role": "user"}] if system else []


def _exchanges(turns: list[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Each turn, with the results that follow it."""
    starts = [at for at, turn in enumerate(turns) if at == 0 or turn["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(turns)], strict=True):
        yield turns[start], turns[start + 1 : end]
