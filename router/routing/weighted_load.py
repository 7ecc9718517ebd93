"""A worker's queue as one tenant would feel it, since workers serve tenants by their weights.

So a quiet tenant stays with its cache behind another's flood, and a busy one spreads over the
fleet once its own queue outweighs its cache.
"""

from dataclasses import replace
from itertools import islice

from ...workers.common.protocol.events import OUTPUT_COST, Backlog
from .ledger import RoutingRequest
from .policies import Candidate


def weighted_load(
    candidate: Candidate, routing_request: RoutingRequest, output_tokens: float
) -> Candidate:
    load, tenant = candidate.load, routing_request.tenant
    if len(load.backlogs) == (tenant.id in load.backlogs):
        return candidate

    def service(backlog: Backlog) -> float:
        return backlog.tokens + OUTPUT_COST * output_tokens * backlog.requests

    own = Backlog(tenant.weight, 1, routing_request.prompt_tokens - candidate.reuse.tokens)
    wanted = service(own) + service(load.backlogs.get(tenant.id, Backlog(tenant.weight)))
    backlogs = load.backlogs.values()
    ahead = sum([min(service(each), wanted * each.weight / tenant.weight) for each in backlogs])
    part = min(1.0, ahead / max(1.0, sum(map(service, backlogs))))
    felt = replace(
        load,
        prefill_tokens=round(part * load.prefill_tokens),
        prefill_pairs=round(part * load.prefill_pairs),
        prefilling=frozenset(islice(load.prefilling, round(part * len(load.prefilling)))),
    )
    return candidate._replace(load=felt, wanted_blocks=round(part * candidate.wanted_blocks))
