"""Reshapes the histories that agents send into ones that a chat template accepts.

Each change is made where its cause is, so that a longer history's prompt still begins with the
shorter one's, and hits the prefix cache.
"""

import re
from collections.abc import Callable, Iterator
from hashlib import sha256
from itertools import count, islice

from .tool_prompts import Turn, results_as_user_turns

_FILLER = "OK."  # where a template insists on an answer that the history lacks


def joined(first: Turn, *others: Turn) -> Turn:
    """Merges turns into one, which has the role of the first."""
    turns = (first, *others)
    whole = {key: value for turn in reversed(turns) for key, value in turn.items()}
    return whole | {"content": "\n\n".join(turn["content"] for turn in turns if turn["content"])}


def with_one_system_turn(turns: list[Turn]) -> list[Turn]:
    """Merges each system turn after the first turn into a neighbour.

    Moving it to the top instead would change the prompt's whole prefix.
    """
    groups: list[list[Turn]] = []
    waiting: list[Turn] = []  # system turns that will join the turn after them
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
            if waiting:
                groups.append(_as_user(waiting))
            groups.append([turn])
            waiting = []
    return _each_joined(groups) + _as_user(waiting)


def without_system_turn(turns: list[Turn], last: bool) -> list[Turn]:
    """Moves the system text to the start of the first user turn, or of the `last`."""
    system, *rest = turns
    users = [index for index, turn in enumerate(rest) if turn["role"] == "user"]
    if system["role"] != "system" or not users:
        return turns
    index = users[-1 if last else 0]
    rest[index] = joined(system, rest[index]) | {"role": "user"}
    return rest


def alternating(turns: list[Turn]) -> list[Turn]:
    """Makes user and assistant turns alternate, apart from calls and their results.

    Neighbours of one role are merged, and a missing turn is filled in.
    """
    groups: list[list[Turn]] = []
    answered = True  # the latest user turn has had its final answer
    called = False  # the latest user or assistant turn has tool calls
    for turn in turns:
        if turn["role"] == "tool" and not called:
            (turn,) = results_as_user_turns([turn])
        role = turn["role"]
        last = groups[-1][-1] if groups else {"role": None}
        if role == "assistant" and not (turn["content"] or "tool_calls" in turn):
            continue
        if role == last["role"] and role != "tool" and "tool_calls" not in last:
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
    """Sorts tool results into the order of their calls.

    Most templates show no ids, so only its position tells which call a result answers.
    """
    ordered: list[Turn] = []
    for turn, results in _exchanges(turns):
        positions = {call["id"]: index for index, call in enumerate(turn.get("tool_calls", ()))}
        if all(result.get("tool_call_id") in positions for result in results):
            results.sort(key=lambda result: positions[result["tool_call_id"]])
        ordered += [turn, *results]
    return ordered


def with_stray_results_as_user(turns: list[Turn]) -> list[Turn]:
    """Makes a user turn of results that follow no call, which some templates lose or refuse."""
    kept: list[Turn] = []
    for turn, results in _exchanges(turns):
        exchange = [turn, *results]
        kept += exchange if "tool_calls" in turn else results_as_user_turns(exchange)
    return kept


def with_ids(turns: list[Turn], new_id: Callable[[Turn, int, int], str]) -> list[Turn]:
    """Renames every call, and each result to match.

    `new_id` gets a call, its index in its turn, and its index among all calls.
    """
    renamed: list[Turn] = []
    numbers = count()
    for turn, results in _exchanges(turns):
        old = turn.get("tool_calls", [])
        calls = [
            call | {"id": new_id(call, index, next(numbers))} for index, call in enumerate(old)
        ]
        by_id = {call["id"]: new["id"] for call, new in zip(old, calls, strict=True)}
        renamed.append(turn | {"tool_calls": calls} if calls else turn)
        for index, result in enumerate(results):
            by_position = calls[index]["id"] if index < len(calls) else None
            known = by_id.get(result.get("tool_call_id")) if len(by_id) == len(calls) else None
            id = (
                known
                or by_position
                or nine_characters({"id": result.get("tool_call_id")}, index, index)
            )
            renamed.append(result | {"tool_call_id": id})
    return renamed


def nine_characters(call: Turn, index_in_turn: int, index_in_chat: int) -> str:
    """Returns an id of nine letters and digits, as Mistral's templates require.

    An id that this server gave ends with the one that the model wrote, so that ending is kept.
    """
    suffix = re.search(r"[A-Za-z0-9]{9}\Z", call["id"] or "")
    return (
        suffix[0] if suffix else sha256(str(call["id"] or index_in_chat).encode()).hexdigest()[:9]
    )


def one_call_per_turn(turns: list[Turn], paired: bool) -> list[Turn]:
    """Gives each call a turn of its own. `paired` puts each result straight after its call."""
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
    """Replaces arguments that are not an object with an empty one.

    Only a JSON syntax can show the arguments of a call that was cut short.
    """
    calls = [
        call
        if isinstance(call["function"]["arguments"], dict)
        else call | {"function": call["function"] | {"arguments": {}}}
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"tool_calls": calls} if calls else turn


def with_text_as_reasoning(turn: Turn) -> Turn:
    """Moves the content of a turn that has calls to the end of its reasoning."""
    if not ("tool_calls" in turn and turn["content"]):
        return turn
    thoughts = filter(None, (turn.get("reasoning_content"), turn["content"]))
    return turn | {"content": "", "reasoning_content": "\n\n".join(thoughts)}


def _each_joined(groups: list[list[Turn]]) -> list[Turn]:
    """Merges each group at once. Merging turn by turn would take quadratic time."""
    return [joined(*group) if len(group) > 1 else group[0] for group in groups]


def _as_user(system: list[Turn]) -> list[Turn]:
    return [joined(*system) | {"role": "user"}] if system else []


def _exchanges(turns: list[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Yields each turn together with the tool results that follow it."""
    starts = [index for index, turn in enumerate(turns) if index == 0 or turn["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(turns)], strict=True):
        yield turns[start], turns[start + 1 : end]
