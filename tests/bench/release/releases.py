"""The code of an earlier commit, to run beside this checkout's."""

import compileall
import re
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[3]


def export(commit, folder):
    """Write the commit's files under `folder`. Return the folder that they are in."""
    tree = Path(folder, "prefixserve")
    tree.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, capture_output=True)
    assert archive.returncode == 0, archive.stderr.decode()
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    return tree


def compile_package(tree=CHECKOUT):
    """Write the bytecode that an installed package has, which PYTHONDONTWRITEBYTECODE prevents."""
    compileall.compile_dir(tree, quiet=1, rx=re.compile(r"/(tests|\.venv)/"))
    return tree


def environment(tree):
    """In which `import prefixserve` finds that tree."""
    return {"PYTHONPATH": str(tree.parent)}
