"""Finds, before any replica starts, what would otherwise fail in one."""

from ....configs.keys import ConfigError
from ....configs.settings import ModelSettings, Settings
from ....router.frontend.model import GeneratingModel
from ....router.frontend.tools.formats import FORMATS
from ....workers.building.assembly import describe_models
from ....workers.building.footprint import Footprint
from ...placement import Hardware
from .memory import check_memory
from .preparation import Facts


def check(settings: Settings, hardware: Hardware) -> dict[str, Facts]:
    """Downloads the models too, so that it happens once, and in sight. `settings` are placed."""
    settings.api.access.api_keys()
    settings.api.access.admin_keys()
    _check_reservations(settings, hardware)
    check_memory(settings)
    return {model.name: _facts(model) for model in settings.models}


def _facts(model: ModelSettings) -> Facts:
    front = GeneratingModel(model)  # a router's view of it checks `requests`, and needs no workers
    form = next(name for name, each in FORMATS.items() if each is front.template.tool_format)
    return Facts(Footprint.of(*describe_models(model)[0], model).weight_type, form)


def _check_reservations(settings: Settings, hardware: Hardware) -> None:
    """Ray would wait for ever for what it does not have."""
    ranks = [
        m
        for m in settings.models
        for _ in range((m.workers + m.prefill_workers) * m.tensor_parallel_size)
    ]
    cpus = sum(model.cpus_per_worker or 0 for model in ranks)
    gpus = sum(model.gpus_per_worker or 0 for model in ranks)
    gpus += sum(each.workers * (each.gpus_per_worker or 0) for each in settings.encoders)
    for kind, wanted, there in (
        ("CPU", cpus, hardware.node_cores[0]),
        ("GPU", gpus, hardware.gpus),
    ):
        if round(wanted, 3) > there:
            raise ConfigError(
                f"the workers need {wanted:g} {kind}s, but there are {there}; check "
                f"`device`, `workers`, `tensor_parallel_size` and `{kind.lower()}s_per_worker`"
            )
