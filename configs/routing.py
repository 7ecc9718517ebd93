"""Settings of the choice among workers."""

from typing import Literal

from pydantic import Field

from .base import Section


class RoutingSettings(Section):
    """How a router chooses a worker for each request."""

    policy: Literal["predicted_time", "least_loaded", "round_robin"] = Field(
        "predicted_time",
        description="The policy chooses each request's worker. Only `predicted_time` looks at "
        "what the workers have cached.",
    )
