"""Finds, before any replica starts, what would otherwise fail in one."""

from ....configs.keys import ConfigError
from ....configs.settings import ModelSettings, Settings
from ....router.frontend.model import GeneratingModel
from ....router.frontend.tools.formats import FORMATS
from ....workers.building.assembly import describe_models
from ....workers.building.footprint import Footprint
from ....workers.models.generic.spec import how_it_runs
from ...placement import Hardware
from .memory import check_memory
from .summary import ModelFormats


def check(settings: Settings, hardware: Hardware) -> dict[str, ModelFormats]:
    """Check the keys, hardware, memory and models, and return each model's formats by name.

    `settings` must have been through `place`. This also downloads the models, so that it happens
    once and where the user can see the progress.
    """
    settings.api.access.api_keys()
    settings.api.access.admin_keys()
    _check_reservations(settings, hardware)
    check_memory(_awake_together(settings))
    return {model.name: _formats(model) for model in settings.models}


def _formats(model: ModelSettings) -> ModelFormats:
    front = GeneratingModel(model)  # building it checks `requests`, and needs no workers
    tool_format = next(name for name, form in FORMATS.items() if form is front.template.tool_format)
    checkpoint, spec = describe_models(model)[0]
    weight_type = Footprint.of(checkpoint, spec, model).weight_type
    return ModelFormats(weight_type, tool_format, how_it_runs(spec))


def _awake_together(settings: Settings) -> Settings:
    """Leave out the on-demand models if a budget keeps them from all waking at once."""
    if not settings.memory_gb:
        return settings
    resident = tuple(model for model in settings.models if not model.on_demand)
    return settings.model_copy(update={"models": resident})


def _check_reservations(settings: Settings, hardware: Hardware) -> None:
    """Refuse settings that reserve more CPUs or GPUs than exist. Ray would wait for ever."""
    ranks = [
        model
        for model in settings.models
        if not model.on_demand
        for _ in range((model.workers + model.prefill_workers) * model.ranks)
    ]
    cpus = sum(model.cpus_per_worker or 0 for model in ranks)
    gpus = sum(model.gpus_per_worker or 0 for model in ranks)
    gpus += sum(each.workers * (each.gpus_per_worker or 0) for each in settings.encoders)
    for kind, wanted, available in (
        ("CPU", cpus, hardware.node_cores[0]),
        ("GPU", gpus, hardware.gpus),
    ):
        if round(wanted, 3) > available:
            raise ConfigError(
                f"the workers need {wanted:g} {kind}s, but there are {available}; check "
                f"`device`, `workers`, the parallel sizes and `{kind.lower()}s_per_worker`"
            )
