"""Imports what the processes of a server need. The fork server imports this module, once.

Nothing here may start a thread, or import `ray.serve`, which reads variables that differ between
routers and workers.
"""

import gc
from importlib import import_module

from ....workers.common.gc_tuning import collect_seldom, collector_paused

_MODULES = (
    "ray._private.workers.default_worker",
    "ray._common.usage.usage_lib",
    "ray.dag",  # `ray.serve` imports this and the next three
    "grpc",
    "opentelemetry.sdk.trace.export",
    "uvicorn",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",  # brings in what all the configs import
    "prefixserve.deploy.cli.startup.preflight",
    "prefixserve.router.api.app",
    "prefixserve.router.dispatch.generators",
    "prefixserve.workers.building.assembly",
    "prefixserve.workers.models.checkpoint.gguf.families",
    "prefixserve.workers.models.checkpoint.gguf.tokenizer",
    "prefixserve.workers.serving.links.generator_server",
)

with collector_paused():
    for module in _MODULES:
        import_module(module)
    gc.freeze()  # A collection in a child would write to these objects, and so copy their pages.
collect_seldom()
