"""Reads a YAML file, tolerating the encodings and stray characters that editors leave."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from .keys import ConfigError


class Loader(yaml.SafeLoader):
    """A loader that refuses a repeated key, where PyYAML would silently keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read(file: Path, loader: type[Loader] = Loader) -> dict[str, Any]:
    """Return the file's one mapping, or raise a `ConfigError` that says what is wrong."""
    try:
        text = _decode(file.expanduser().read_bytes()).replace("\xa0", " ").rstrip("\x1a")
        text = re.sub(r"[ \t]+(?=[\r\n]|$)", "", text)
        documents = [each for each in yaml.load_all(text, loader) if each is not None]
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        tab = "'\\t'" in (error.problem or "")
        problem = "YAML takes spaces here, not tabs" if tab else error.problem
        raise ConfigError(f"{file}, line {line}: {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{file} is not YAML text: {str(error).splitlines()[0]}") from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise ConfigError(f"{file} must hold one YAML document of keys and values")
    return documents[0]


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")
