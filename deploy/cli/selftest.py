"""`prefixserve selftest`: this machine's kernels against the reference."""

import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..terminal import inert
from .console import say

if TYPE_CHECKING:
    from ...workers.building.selftest.checking import Result


class Device(StrEnum):
    AUTO = "auto"
    CUDA = "cuda"
    CPU = "cpu"


class Dtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


def selftest(
    model: Annotated[
        str | None,
        typer.Argument(help="Check at this model's shapes. Without one, nothing is downloaded."),
    ] = None,
    device: Annotated[Device, typer.Option(help="The back end to check.")] = Device.AUTO,
    dtype: Annotated[Dtype, typer.Option(help="The weights' type.")] = Dtype.BFLOAT16,
    output: Annotated[
        Path, typer.Option(dir_okay=False, help="The JSON report is written here.")
    ] = Path("selftest.json"),
) -> None:
    """Check this machine's kernels against the reference, and time them."""
    import torch

    from ...configs.engine import EngineSettings
    from ...kernels.choice import load_kernels
    from ...kernels.interface import BackendUnavailable
    from ...workers.building.assembly import describe_models
    from ...workers.building.selftest.cases import default_cases, model_cases
    from ...workers.building.selftest.checking import Limits, check
    from ...workers.building.selftest.start import describe_backend
    from ...workers.building.tuning import trying_ways
    from ...workers.models.checkpoint import ModelError

    try:
        cases = default_cases()
        if model:
            [(_, spec)] = describe_models(EngineSettings(model=model), weights=False)
            cases = model_cases(spec, adapters=True)
        threads = torch.get_num_threads()
        kernels = load_kernels(device.value, getattr(torch, dtype.value), threads, "auto")
        if kernels.name == "reference":
            raise BackendUnavailable("the CPU kernels did not compile, so there is none to check")
        file = output.open("w")
    except (BackendUnavailable, ModelError, OSError) as error:
        say(str(error))
        raise typer.Exit(1) from error

    backend = describe_backend(kernels)
    limits = Limits.measure(kernels)
    typer.echo(
        f"{kernels.name} on {backend['hardware']}, {dtype.value}: torch reaches "
        f"{limits.bytes_per_s / 1e9:,.0f} GB/s and {limits.flops_per_s / 1e9:,.0f} GFLOP/s"
    )
    width = max(len(case.name) for case in cases)
    typer.echo(f"{'operation':{width}}  {'error':>8}  {'time':>12}  of limit")
    results = []
    with trying_ways(kernels) as findings:
        for case in cases:
            results.append(check(kernels, case, limits))
            typer.echo(f"{case.name:{width}}  {_outcome(results[-1])}")
    failed = sum(result.failure is not None for result in results)
    for operation, ways in findings.failures.items():
        for way, failure in ways.items():
            typer.echo(inert(f"The way {way!r} to run {operation} FAILED: {failure}"))
            failed += 1
    report = {
        "passed": not failed,
        "model": model,
        **backend,
        "limits": asdict(limits),
        "results": [asdict(result) for result in results],
        "ways": asdict(findings),
    }
    with file:
        json.dump(report, file, indent=2)
    passed = sum(result.failure is None for result in results)
    typer.echo(f"{passed} passed and {failed} failed. The report is in {output}.")
    if failed:
        raise typer.Exit(1)


def _outcome(result: "Result") -> str:
    if result.seconds is None:
        return inert(f"FAILED: {result.failure}")
    return f"{result.error:8.1e}  {result.seconds * 1e6:9,.0f} us  {result.share_of_limit:8.0%}"
