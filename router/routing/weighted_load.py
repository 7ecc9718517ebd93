"""Scales a worker's queue down to the part that one tenant's request would wait for.

Workers serve tenants by their weights, not in order of arrival. So a quiet tenant stays with its
cache even behind another's flood, and a busy tenant spreads over the fleet once its own queue
outweighs its cache.
"""

from dataclasses import replace
from itertools import islice

from ...workers.common.fairness import OUTPUT_COST, tokens_served_meanwhile
from ...workers.common.protocol.events import Backlog
from .ledger import RoutingRequest
from .policies import Candidate


def weighted_load(candidate: Candidate, request: RoutingRequest, output_tokens: float) -> Candidate:
    """Return the candidate with only the load that its fair queue would put before `request`.

    `output_tokens` is the length of a typical answer.
    """
    load = candidate.load
    tenant = request.tenant
    other_tenants_waiting = any(tenant_id != tenant.id for tenant_id in load.backlogs)
    if not other_tenants_waiting:
        return candidate

    def service_tokens(backlog: Backlog) -> float:
        return backlog.tokens + OUTPUT_COST * output_tokens * backlog.requests

    this_request = Backlog(tenant.weight, 1, request.prompt_tokens - candidate.reuse.tokens)
    earlier_requests = load.backlogs.get(tenant.id, Backlog(tenant.weight))
    tenant_tokens = service_tokens(this_request) + service_tokens(earlier_requests)
    queues = [(service_tokens(backlog), backlog.weight) for backlog in load.backlogs.values()]
    tokens_ahead = tokens_served_meanwhile(tenant_tokens, tenant.weight, queues)
    all_tokens = sum([tokens for tokens, _ in queues])
    fraction = min(1.0, tokens_ahead / max(1.0, all_tokens))
    load_ahead = replace(
        load,
        prefill_tokens=round(fraction * load.prefill_tokens),
        prefill_pairs=round(fraction * load.prefill_pairs),
        prefilling=frozenset(islice(load.prefilling, round(fraction * len(load.prefilling)))),
    )
    wanted_blocks = round(fraction * candidate.wanted_blocks)
    return candidate._replace(load=load_ahead, wanted_blocks=wanted_blocks)
