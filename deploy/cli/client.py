"""`prefixserve generate` and `prefixserve chat`: small clients of a running server."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import httpx
import typer

from ..terminal import inert, show

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(envvar="PREFIXSERVE_URL", help="The server's address.")]
ApiKey = Annotated[
    str | None,
    typer.Option(envvar="PREFIXSERVE_API_KEY", help="The API key, if the server needs one."),
]
Model = Annotated[
    str | None, typer.Option(help="The model's name. By default, the server's first.")
]
System = Annotated[str | None, typer.Option(help="A system message.")]
Temperature = Annotated[float | None, typer.Option(help="The sampling temperature; 0 is greedy.")]
TopK = Annotated[int | None, typer.Option(help="Sample among this many tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample within this share of the probability.")]
MaxTokens = Annotated[int | None, typer.Option(help="The most tokens in an answer.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[
    list[str] | None, typer.Option(help="A string that ends an answer. May be repeated.")
]
Extra = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=JSON", help="Any other request field. May be repeated."),
]


class Failure(Exception):
    """A failed call to the server, with a message that is meant for the user."""

    def report(self) -> None:
        show(f"Error: {inert(str(self))}", err=True)


def generate(
    prompt: Annotated[str, typer.Argument(help="The question; - reads standard input.")],
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, untemplated.")] = False,
    system: System = None,
    model: Model = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    max_tokens: MaxTokens = None,
    seed: Seed = None,
    stop: Stop = None,
    n: Annotated[int | None, typer.Option("--n", "-n", help="How many answers.")] = None,
    beam_width: Annotated[int | None, typer.Option(help="Turns on beam search.")] = None,
    extra: Extra = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Print a running server's answer to one prompt."""
    if raw and system is not None:
        raise typer.BadParameter("a raw prompt has no system message", param_hint="--system")
    text = sys.stdin.read() if prompt == "-" else prompt
    body = _body(model, temperature, top_k, top_p, max_tokens, seed, stop)
    body |= {"n": n, "beam_width": beam_width} | _parsed(extra)
    body |= {"prompt": text} if raw else {"messages": [*_opening(system), _turn("user", text)]}
    try:
        _print_answers(_chunks(url, api_key, body))
    except Failure as failure:
        failure.report()
        raise typer.Exit(1) from None


def chat(
    system: System = None,
    model: Model = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    max_tokens: MaxTokens = None,
    seed: Seed = None,
    stop: Stop = None,
    extra: Extra = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Talk with a running server. /clear starts over; /exit or Ctrl-D leaves."""
    body = _body(model, temperature, top_k, top_p, max_tokens, seed, stop) | _parsed(extra)
    messages = _opening(system)
    failed = False
    for line in _lines():
        if line == "/clear":
            messages = _opening(system)
            continue
        asked = [*messages, _turn("user", line)]
        try:
            answer = _print_answers(_chunks(url, api_key, body | {"messages": asked}))
            messages = [*asked, _turn("assistant", answer)]
            failed = False
        except KeyboardInterrupt:
            typer.echo()
        except Failure as failure:
            failure.report()
            failed = True
    raise typer.Exit(int(failed))


def _lines() -> Iterator[str]:
    """Yield the user's non-empty lines, until /exit or the end of the input."""
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        typer.echo("/clear starts over, Ctrl-C stops an answer, /exit or Ctrl-D leaves.")
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if interactive else "").strip()) != "/exit":
            if line:
                yield line


def _body(*values: Any) -> dict[str, Any]:
    names = ("model", "temperature", "top_k", "top_p", "max_tokens", "seed", "stop")
    return dict(zip(names, values, strict=True))


def _parsed(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the `--set` options. A value that is not JSON is taken as a string."""
    fields: dict[str, Any] = {}
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        if not equals:
            raise typer.BadParameter(f"{assignment!r} is not FIELD=JSON", param_hint="--set")
        try:
            fields[name] = json.loads(value)
        except ValueError:
            fields[name] = value
    return fields


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [_turn("system", system)]


def _chunks(url: str, api_key: str | None, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Send the request, and yield the chunks of its streamed response."""
    route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    headers = {"content-type": "application/json"}
    if api_key:
        headers["authorization"] = f"Bearer {api_key}"
    try:
        with httpx.stream(
            "POST",
            url.rstrip("/").removesuffix("/v1") + route,
            content=json.dumps(body | {"stream": True}),
            headers=headers,
            timeout=httpx.Timeout(None, connect=10),
        ) as response:
            yield from _events(response)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Failure(f"No answer from {url} ({error}). Is `prefixserve serve` running?") from None


def _events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    if response.status_code != 200:
        try:
            message = json.loads(response.read())["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = f"{response.url} answered {response.status_code} {response.reason_phrase}."
        raise Failure(message)
    pending = b""
    for data in response.iter_bytes():  # `iter_lines` would also break at U+2028 inside a string
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise Failure(event["error"]["message"])
                yield event


def _print_answers(chunks: Iterator[dict[str, Any]]) -> str:
    """Print the first answer as it comes and any others after it. Return the first."""
    answers = {0: ""}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        index, delta = choice["index"], choice.get("delta", {})
        text = choice.get("text") or delta.get("content") or ""
        answers[index] = answers.get(index, "") + text
        if index == 0:
            if reasoning := delta.get("reasoning_content"):
                _print_reasoning(reasoning)
            show(text, end="")
    show()
    for index in sorted(answers)[1:]:
        show(f"---\n{answers[index]}")
    return answers[0]


def _print_reasoning(text: str) -> None:
    if sys.stderr.isatty():
        typer.secho(inert(text), nl=False, err=True, dim=True)
    else:
        show(text, end="", err=True)
