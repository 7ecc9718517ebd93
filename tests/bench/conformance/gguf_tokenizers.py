"""The tokenizers built from GGUF files, against llama.cpp's.

First its own vocabularies, with the ids that it lists for them. Then every splitting rule, put on
one large vocabulary, against `llama-tokenize`. Some text is left out, where the original and
llama.cpp differ and we follow the first: what is not in NFC for Qwen, a leading space for Llama's
SentencePiece, and a word that no merges reach for the rules from tiktoken, which takes it whole.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

from prefixserve.workers.models.checkpoint import Checkpoint
from prefixserve.workers.models.checkpoint.gguf.tokenizer import RULES

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.gguf_files import GgufContent

VOCABULARIES = "gemma-4 gpt-2 llama-bpe llama-spm phi-3 qwen2 qwen35 refact starcoder"
FROM_TIKTOKEN, BEYOND_MERGES = ("gpt-4o", "kimi-k2"), " Việt"
SEPARATOR = "\n__ggml_vocab_test__\n"
TEXT = (
    "I'M sure they'd've paid 1234567.89 in 2024: HTTPServer's camelCaseName isn't snake_case!\n\n"
    "\tdef f(x):\r\n        return x**2  # a/b/c.py;//\n/usr/bin   \n \n.method(#define) 'LL\n"
    "Größe naïve Ελληνικά Привет, मैं हिन्दी बोलता हूँ สวัสดี 你好。世界abc "
    "こんにちはカタカナ 안녕 ٣٤٥ ½ 🦙👍🏽  end "
)


def listed_cases(models, name):
    texts = (models / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode().split(SEPARATOR)[:-1]
    lines = (models / f"ggml-vocab-{name}.gguf.out").read_text().split("\n")
    return [(text, [*map(int, line.split())]) for text, line in zip(texts, lines, strict=False)]


def is_agreed(name, text):
    if name.startswith("qwen"):
        return unicodedata.is_normalized("NFC", text)
    return not (name == "llama-spm" and text.startswith(" "))


def mismatches(file, cases):
    tokenizer = Checkpoint.open(str(file)).tokenizer
    return [
        text
        for text, ids in cases
        if tokenizer.encode(text, add_special_tokens=False) != ids or tokenizer.decode(ids) != text
    ]


def relabelled(llama_cpp, name, changes, file, text):
    """A vocabulary under each of the changes, with the ids that `llama-tokenize` then gives."""
    source = Checkpoint.open(str(llama_cpp / f"models/ggml-vocab-{name}.gguf")).file.metadata
    source = {key: value for key, value in source.items() if key.startswith("tokenizer.")}
    source["general.architecture"] = "llama"
    for label, keys in changes.items():
        GgufContent(source | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}, {}).write(file)
        command = [llama_cpp / "build/bin/llama-tokenize", "-m", file, "--stdin", "--ids"]
        options = ["--no-bos", "--no-escape"]
        done = subprocess.run([*command, *options], input=text.encode(), capture_output=True)
        assert done.returncode == 0, done.stderr[-1000:]
        yield label, file, [(text, json.loads(done.stdout))]


def checks(llama_cpp, file):
    models = llama_cpp / "models"
    for name in VOCABULARIES.split():
        cases = [case for case in listed_cases(models, name) if is_agreed(name, case[0])]
        yield name, models / f"ggml-vocab-{name}.gguf", cases
    text = TEXT + "".join(text for text, _ in listed_cases(models, "gpt-2"))
    text = unicodedata.normalize("NFC", text)
    agreed = text.replace(BEYOND_MERGES, "")
    for names, own in ((FROM_TIKTOKEN, agreed), (sorted({*RULES} - {*FROM_TIKTOKEN}), text)):
        rules = {f"pre {name}": {"pre": name} for name in names}
        yield from relabelled(llama_cpp, "llama-bpe", rules, file, own)
    gemma3 = {"SentencePiece with no first space": {"add_space_prefix": False}}
    yield from relabelled(llama_cpp, "llama-spm", gemma3, file, text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="its source, built in build/")
    args, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder:
        for label, file, cases in checks(args.llama_cpp, Path(folder, "vocabulary.gguf")):
            wrong = [text[:40] for text in mismatches(file, cases)]
            print(f"{label}: {len(cases) - len(wrong)} of {len(cases)}", wrong or "", flush=True)
            failed |= bool(wrong)
    sys.exit(failed)


if __name__ == "__main__":
    main()
