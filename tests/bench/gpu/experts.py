"""The experts' part of the GPU benchmark. Tokens are taken to choose their experts evenly."""

from functools import partial

import torch

from prefixserve.kernels.experts import Routes


def expert_values(layer):
    """Return the number of weights in one expert."""
    return sum(side.outputs * side.inputs for side in (layer.up, layer.down))


def expert_work(layers, rows):
    """Return how many weights `rows` tokens are expected to read, and how many each one uses."""
    routing, values = layers[0].router.routing, sum(map(expert_values, layers))
    read = routing.experts * (1 - (1 - routing.chosen / routing.experts) ** rows)
    return read * values, routing.chosen * values


def expert_operations(kernels, layers, x):
    """Return the experts' rows for `operations` in steps.py."""
    routing, tensor = layers[0].router.routing, partial(torch.empty, device=kernels.device)
    logits, size = tensor(len(x), routing.experts).normal_(), (len(x), routing.chosen)
    routes, out = Routes(tensor(size, dtype=torch.int32), tensor(size)), torch.empty_like(x)
    route = partial(kernels.route, logits, routing, routes)
    route()
    values = expert_values(layers[0])
    return {
        "route": ([route] * len(layers), logits.nbytes, 0),
        "mix_experts": (
            [partial(kernels.mix_experts, x, routes, layer.mlps, out) for layer in layers],
            len(routes.experts.unique()) * values * x.itemsize + 2 * x.nbytes,
            2 * routes.experts.numel() * values,
        ),
    }
