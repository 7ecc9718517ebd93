"""How many of the `vllm serve` command lines in vLLM's recipes pass here, by their flags.

    python tests/bench/conformance/vllm_recipes.py CLONE_OF_VLLM_PROJECT_RECIPES

A line passes if `prefixserve serve` parses it into valid settings. No model is opened, so a model's
family is told from its name. Repeated lines all count.

The lines are tried twice: as written, and with their placeholders filled in as a reader would. A
variable then takes the recipe's own first value, any other placeholder is 4, `...` is dropped, and
a config file that the recipe lists is written out.
"""

import io
import re
import shlex
import sys
from collections import Counter
from contextlib import chdir, redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from prefixserve.deploy.cli import app
from prefixserve.deploy.cli.config import load
from prefixserve.deploy.cli.serve import read_arguments

SERVED = re.compile(
    r"""Llama-3 | MiniCPM5 | Qwen2\.5 | Qwen3(?!-(Next|ASR|TTS)) | GLM-4\.[567](?!V) | MiniMax-M2
    | gpt-oss | gemma-[34] | Phi-4-(mini|reasoning) | DeepSeek-(R1|V3(?!\.2)) | Kimi-K2 | granite
    | Nemotron-(3(?!-Nano-Omni)|Nano-9B) | Ministral-3 | Mistral-Medium-3""",
    re.VERBOSE | re.IGNORECASE,
)
# Checkpoints whose config.json has a quantisation that their name does not show.
QUANTISED = {"moonshotai/Kimi-K2-Instruct": "fp8"}
PLACEHOLDER = re.compile(r"\$(\w+)|\$\{(\w+)[^}]*\}|<\w+>")
SERVE = typer.main.get_command(app).commands["serve"]


def command_lines(folder, fill):
    """Yields the words after each `vllm serve`, up to any operator of the shell."""
    for file in sorted([*folder.rglob("*.md"), *folder.rglob("models/*/*.yaml")]):
        text = re.sub(r"\\[ \t]*\n", " ", file.read_text())
        for match in re.finditer(r"(?m)^[^`#\n]*vllm serve (.*)", text):
            words = words_of(text[match.start(1) :])
            ends = (at for at, word in enumerate(words) if re.fullmatch(r"\d?[&|>]+\d?|```", word))
            if words := words[: next(ends, None)]:
                yield (
                    words[:1] + [filled(w, text) for w in words[1:] if w != "..."]
                    if fill
                    else words
                )


def filled(word, recipe):
    """Returns a word without placeholders. If it names a file in the recipe, writes that file."""

    def value(placeholder):
        name = placeholder[1] or placeholder[2]
        assigned = name and re.search(rf"""\b{name}=["']?([\w.-]+)""", recipe)
        return assigned[1] if assigned else "4"

    word = PLACEHOLDER.sub(value, word)
    if listing := re.search(rf"(?s)`{re.escape(word)}`\n```\w*\n(.*?)```", recipe):
        Path(Path(word).name).write_text(listing[1])
    return word


def words_of(text):
    """Splits the first line of `text`, with as many more as an open quotation takes."""
    line = ""
    for more in text.split("\n"):
        line += more
        try:
            return shlex.split(line, comments=True)
        except ValueError:
            continue
    return []


def refusals(words):
    """Returns what stops a command line: each refused flag, or else the error."""
    try:
        parsed = SERVE.make_context("serve", list(words)).params
        with redirect_stderr(io.StringIO()):
            given = read_arguments(parsed["config"] and Path(parsed["config"]), [*parsed["words"]])
        [model] = load(given.config, given.model, given.overrides, given.keys)[1].models
    except Exception as error:
        return re.findall(r"(?m)^  (-\S+):", str(error)) or [str(error)[:70]]
    # Any other value must be the checkpoint's own, which is told from its name here.
    if model.quantization not in (None, "q8_0", "q4_0", QUANTISED.get(model.model)) and (
        model.quantization not in model.model.lower()
    ):
        return ["--quantization"]
    return []


def report(folder, fill):
    results = [(words, refusals(words)) for words in command_lines(folder, fill)]
    served = [causes for words, causes in results if SERVED.search(" ".join(words[:2]))]
    print("With placeholders filled in" if fill else "As written")
    for label, lines in (("Served families", served), ("All", [each for _, each in results])):
        passed = lines.count([])
        print(f"  {label}: {passed} of {len(lines)} pass, {passed / len(lines):.1%}")
    for causes, count in Counter(" ".join(causes) for causes in served if causes).most_common():
        print(f"  {count:4} {causes}")


if __name__ == "__main__":
    recipes = Path(sys.argv[1]).resolve()
    with TemporaryDirectory() as scratch, chdir(scratch):
        report(recipes, fill=False)
        report(recipes, fill=True)
