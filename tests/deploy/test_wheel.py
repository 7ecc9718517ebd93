import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support import cluster

ROOT = Path(__file__).parents[2]
PARTS = ("configs", "deploy", "kernels", "router", "workers")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, as setuptools writes beside its source. The copy has a stale cache."""
    source = tmp_path_factory.mktemp("wheel") / "source"
    source.mkdir()
    for part in (*PARTS, "docs", "tests"):
        shutil.copytree(ROOT / part, source / part)
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, source)
    (source / "router" / "__pycache__").mkdir(exist_ok=True)
    (source / "router" / "__pycache__" / "gone.cpython-311.pyc").touch()
    run(
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--skip-dependency-check",
        source,
    )
    [built] = (source / "dist").glob("*.whl")
    return built


def test_the_wheel_holds_every_module_kernel_source_and_config_and_nothing_else(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = [file for part in PARTS for file in (ROOT / part).rglob("[!.]*") if file.is_file()]
    names = [str(file.relative_to(ROOT)) for file in files if "__pycache__" not in file.parts]
    assert held == {f"prefixserve/{name}" for name in (*names, "__init__.py", "py.typed")}
    assert {".py", ".cpp", ".h", ".cu", ".yaml", ".json"} <= {Path(name).suffix for name in held}


@pytest.mark.ray
def test_installed_elsewhere_it_serves_a_model_on_the_built_in_config(
    wheel, tiny_model, tmp_path, monkeypatch
):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    pip = [sys.executable, "-m", "pip", "--python", home / "bin" / "python"]
    run(*pip, "install", "--no-index", "--no-deps", "--no-compile", wheel)
    # Folders named in a .pth file lend their packages, but not their hook to the checkout.
    (packages / "borrowed.pth").write_text(os.linesep.join(site.getsitepackages()))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "script", lambda name: str(home / "bin" / name))
    for variable in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX"):
        monkeypatch.delenv(variable, raising=False)
    with cluster.Server(arguments=[tiny_model]) as server:
        reply = server.client.chat.completions.create(
            model=tiny_model,
            messages=[{"role": "user", "content": "Hello"}],
            max_tokens=5,
            extra_body={"ignore_eos": True},
        )
        [vector] = server.client.embeddings.create(model=cluster.ENCODER, input="Hello").data
    assert (reply.usage.completion_tokens, len(vector.embedding)) == (5, 384)
    # Only a replica imports each of these, so they too ran the installed copy.
    for cached in ("router/api/__pycache__/app.*", "workers/engine/__pycache__/loop.*"):
        assert list((packages / "prefixserve").glob(cached))
