"""Lists, a line for each, the names that users' programs may rely on.

At a release, add that release's names to the list that the tests check:

    python tests/support/interface.py URL     # of a server with a model, an encoder and adapters
"""

import inspect
import sys
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

import httpx
import typer
from prometheus_client.parser import text_string_to_metric_families

from prefixserve.configs.keys import section_of
from prefixserve.configs.settings import Settings
from prefixserve.deploy.cli import app

RELEASED = Path(__file__).parents[1] / "released" / "interface.txt"
_DOCUMENTED = (
    "prefixserve.deploy.app:build",
    "prefixserve.deploy.cli:main",
    "prefixserve.deploy.monitoring.dashboards:render",
    "prefixserve.workers.embedding.packing:pack",
    "prefixserve.workers.embedding.packing:Packed",
    "prefixserve.workers.embedding.packing:Segment",
    "prefixserve.workers.models.checkpoint:Checkpoint.open",
)


def released(*kinds):
    return {line for line in RELEASED.read_text().splitlines() if line.split()[0] in kinds}


def config_keys(model=Settings, prefix=""):
    for name, field in model.model_fields.items():
        yield f"key {prefix}{name}"
        yield from (f"key {prefix}{name}={choice}" for choice in _choices(field.annotation))
        if section := section_of(field.annotation):
            yield from config_keys(section, f"{prefix}{name}.")


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"flag {name}"
        for parameter in command.params:
            names = [*parameter.opts, *parameter.secondary_opts]
            yield from (f"flag {name} {flag}" for flag in names if flag.startswith("-"))


def imports():
    for path in _DOCUMENTED:
        module, _, name = path.partition(":")
        found = import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
        yield f"import {path}"
        yield from (f"import {path}({each})" for each in inspect.signature(found).parameters)
        if inspect.isclass(found):
            yield from (f"import {path}.{each}" for each in vars(found) if each[0] != "_")


def routes(http):
    document = http.get("/openapi.json").raise_for_status().json()
    definitions = document["components"]["schemas"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield f"route {route}"
            sides = {"takes": operation.get("requestBody"), "gives": operation["responses"]["200"]}
            for verb, side in sides.items():
                schema = (side or {}).get("content", {}).get("application/json", {}).get("schema")
                for field in _fields(schema or {}, definitions, ""):
                    yield f"field {route} {verb} {field}"
    for kind, listed in http.get("/workers").raise_for_status().json().items():
        yield from (f"field GET /workers gives {kind}.{key}" for each in listed for key in each)


def _fields(schema, definitions, prefix):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for name, inner in schema.get("properties", {}).items():
        yield prefix + name
        yield from _fields(inner, definitions, f"{prefix}{name}.")
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")):
        yield from _fields(inner, definitions, prefix) if inner else ()


def metrics(http):
    for family in text_string_to_metric_families(http.get("/metrics").raise_for_status().text):
        for sample in family.samples:
            yield f"metric {sample.name} {family.type}"
            yield from (f"metric {sample.name} by {label}" for label in sample.labels)


if __name__ == "__main__":
    with httpx.Client(base_url=sys.argv[1], trust_env=False) as client:
        names = {*config_keys(), *flags(), *imports(), *routes(client), *metrics(client)}
    names.update(RELEASED.read_text().splitlines())
    RELEASED.write_text("".join(f"{name}\n" for name in sorted(names)))
