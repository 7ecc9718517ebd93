"""Checks deploy/rayservice.yaml against the schema in KubeRay's CustomResourceDefinition.

The argument is `ray-operator/config/crd/bases/ray.io_rayservices.yaml` of a KubeRay release.
As with `kubectl apply`, a field that the schema does not know is an error.
"""

import argparse
import sys
from pathlib import Path

import yaml
from jsonschema import Draft4Validator

MANIFEST = Path(__file__).parents[3] / "deploy" / "rayservice.yaml"


def refuse_unknown_fields(schema):
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    parts = [*schema.get("properties", {}).values()]
    parts += [schema.get("items"), schema.get("additionalProperties")]
    for part in parts:
        if isinstance(part, dict):
            refuse_unknown_fields(part)


def faults(manifest, definition):
    spec = definition["spec"]
    versions = {f"{spec['group']}/{each['name']}": each for each in spec["versions"]}
    assert manifest["kind"] == spec["names"]["kind"]
    schema = versions[manifest["apiVersion"]]["schema"]["openAPIV3Schema"]
    refuse_unknown_fields(schema)
    return [f"{e.json_path}: {e.message}" for e in Draft4Validator(schema).iter_errors(manifest)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("definitions", nargs="+", type=Path)
    parser.add_argument("--manifest", type=Path, default=MANIFEST)
    options = parser.parse_args()
    manifest = yaml.safe_load(options.manifest.read_text())
    failed = False
    for path in options.definitions:
        found = faults(manifest, yaml.load(path.read_text(), yaml.CSafeLoader))
        print(f"{path}: {len(found)} faults", *found, sep="\n  ")
        failed |= bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    main()
