"""Routing and the experts' matmuls, against plain Python and float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from prefixserve.kernels.cpu.backend import CpuKernels
from prefixserve.kernels.experts import ClippedSwiglu, ExpertMlps, Routes, Routing
from support.backends import FAST_BACKENDS, ON_GPU, assert_close, backend

BACKENDS = [*FAST_BACKENDS, "reference"]
ROUTINGS = {
    "softmax": Routing(37, 5),
    "unnormalised": Routing(7, 2, normalise=False),
    "all": Routing(3, 3),
    "sigmoid": Routing(70, 6, "sigmoid", normalise=False, scale=2.5),
    "groups": Routing(45, 7, "sigmoid", scale=1.5, groups=5, kept_groups=2),
}
ACTIVATIONS = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu": lambda gate, up: F.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "relu2": lambda x: x.relu() ** 2,
    ClippedSwiglu(1.702, 0.9): lambda gate, up: (
        (up.clamp(-0.9, 0.9) + 1) * gate.clamp(max=0.9) * (1.702 * gate.clamp(max=0.9)).sigmoid()
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def routed(kernels, logits, routing, *vectors):
    size, device = (len(logits), routing.chosen), kernels.device
    out = Routes(torch.zeros(size, dtype=torch.int32).to(device), torch.zeros(size).to(device))
    vectors = [None if vector is None else vector.to(device) for vector in vectors]
    kernels.route(logits.to(device), routing, out, *vectors)
    return out


def expected_route(logits, routing, bias, scales):
    ids, size = range(routing.experts), routing.experts // routing.groups
    scores = [1 / (1 + math.exp(-logit)) for logit in logits]
    if routing.scores == "softmax":
        scores = [math.exp(logit) / sum(map(math.exp, logits)) for logit in logits]
    merits = [score + extra for score, extra in zip(scores, bias, strict=True)]
    groups = [sum(sorted(merits[at : at + size])[-2:]) for at in ids[::size]]
    kept = sorted(range(routing.groups), key=lambda group: -groups[group])[: routing.kept_groups]
    ranked = sorted((i for i in ids if i // size in kept), key=lambda i: -merits[i])
    chosen = sorted(ranked[: routing.chosen])
    total = sum(scores[i] for i in chosen) if routing.normalise else 1
    return chosen, [scores[i] / total * routing.scale * scales[i] for i in chosen]


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("kind", ROUTINGS)
@pytest.mark.parametrize("ties", [False, True])
def test_tokens_take_their_best_experts_and_ties_go_to_the_lowest_id(name, kind, ties):
    routing = ROUTINGS[kind]
    logits, scales = torch.randn(9, routing.experts) * 2, torch.rand(routing.experts) + 0.5
    logits[0] -= 30
    bias = torch.randn(routing.experts) / 3 if routing.scores == "sigmoid" and not ties else None
    if ties:
        logits = logits.sign() * (torch.arange(9) > 0)[:, None]
    out = routed(backend(name), logits, routing, bias, scales)
    biases = [0] * routing.experts if bias is None else bias.tolist()
    rows = [expected_route(row, routing, biases, scales.tolist()) for row in logits.tolist()]
    assert out.experts.tolist() == [experts for experts, _ in rows]
    assert_close(out.weights, torch.tensor([weights for _, weights in rows]))


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("kind", ["softmax", "groups"])
def test_a_row_of_garbage_still_gets_distinct_experts(name, kind):
    routing = ROUTINGS[kind]
    logits = torch.tensor([[math.nan], [math.inf], [-math.inf]]).repeat(2, routing.experts)
    logits[3:, ::3] = 1.0
    for row in routed(backend(name), logits, routing).experts.tolist():
        assert row == sorted(set(row)) and row[0] >= 0 and row[-1] < routing.experts


class Mixture:
    """Random experts. The last is never chosen, and would spoil any output that read it."""

    def __init__(self, kernels, activation="silu", count=6, width=70, size=45, biased=False):
        self.kernels, self.activation, self.count, self.width = kernels, activation, count, width
        self.sides = []
        for shape in [(size if activation == "relu2" else 2 * size, width), (width, size)]:
            weights = (torch.randn(count, *shape) / shape[1] ** 0.5).to(kernels.weight_dtype)
            biases = torch.randn(count, shape[0]).to(kernels.weight_dtype)
            weights[-1] = math.nan
            self.sides.append(list(zip(weights, biases if biased else [None] * count, strict=True)))
        up, down = (kernels.stack((kernels.pack(*m) for m in side), count) for side in self.sides)
        self.mlps = ExpertMlps(up, activation, down)

    def inputs(self, tokens, chosen):
        likelihoods = torch.rand(tokens, self.count - 1) * torch.linspace(1, 3, self.count - 1)
        experts = likelihoods.topk(chosen).indices.sort().values.int()
        x = torch.randn(tokens, self.width).to(self.kernels.dtype)
        return x, experts, torch.rand(tokens, chosen)

    def run(self, *inputs):
        x, experts, weights = (tensor.to(self.kernels.device, copy=True) for tensor in inputs)
        self.kernels.mix_experts(x, Routes(experts, weights), self.mlps, x)
        return x

    def expected(self, x, experts, weights):
        def layer(x, weight, bias):
            return x.double() @ weight.double().T + (0 if bias is None else bias.double())

        outputs = []
        for up, down in zip(*self.sides, strict=True):
            halves = layer(x, *up).chunk(1 if self.activation == "relu2" else 2, 1)
            outputs.append(layer(ACTIVATIONS[self.activation](*halves), *down))
        picked = torch.stack(outputs)[experts, torch.arange(len(x))[:, None]]
        return (picked * weights[..., None]).sum(1)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_a_token_gets_the_weighted_sum_of_its_experts(name, activation):
    mixture = Mixture(backend(name), activation, biased=activation not in ("silu", "gelu"))
    inputs = mixture.inputs(tokens=5, chosen=2)
    assert_close(mixture.run(*inputs), mixture.expected(*inputs))


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("tokens, chosen", [(0, 2), (1, 1), (1, 5), (23, 3), (101, 3)])
def test_experts_take_any_number_of_tokens(name, tokens, chosen):
    mixture = Mixture(backend(name))
    inputs = mixture.inputs(tokens, chosen)
    assert_close(mixture.run(*inputs), mixture.expected(*inputs))


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("gated", [False, True])
def test_a_shared_expert_joins_the_routed_ones(name, gated):
    kernels = backend(name)
    shared, more, gate = (
        torch.randn(3, n).to(kernels.device, kernels.dtype) for n in (301, 301, 1)
    )
    expected = shared.double() * (gate.double().sigmoid() if gated else 1) + more
    kernels.add_routed(shared, gate if gated else None, more)
    assert_close(shared, expected)


@pytest.mark.skipif(ON_GPU, reason="only the CPU back end promises equal bits")
def test_no_bit_depends_on_the_batch_or_the_threads():
    results = []
    for threads, batch in [(1, 700), (3, 700), (2, 1), (2, 33)]:  # 700 take several waves
        torch.manual_seed(1)
        mixture = Mixture(CpuKernels(torch.bfloat16, threads), biased=True)
        inputs = mixture.inputs(700, 3)
        batches = zip(*(tensor.split(batch) for tensor in inputs), strict=True)
        results.append(torch.cat([mixture.run(*batch) for batch in batches]))
    assert_close(results[0], mixture.expected(*inputs))
    assert all(torch.equal(results[0], other) for other in results[1:])
