"""The recurrent layers' part of the GPU benchmark."""

from functools import partial

import torch

from prefixserve.kernels.recurrent import RecurrentInputs, RecurrentMetadata, RecurrentState

_STATE_BYTES = 4


def recurrent_work(layers, sequences, rows):
    """Return the bytes of state that a step reads and writes, and its operations on them."""
    values = sum(layer.shape.matrix_values for layer in layers)
    return 2 * sequences * values * _STATE_BYTES, 7 * rows * values


def recurrent_operations(kernels, layers, sequences, tokens):
    """Return rows for `operations` in steps.py. Each sequence updates its own slot in place."""
    shape, rows = layers[0].shape, sequences * tokens
    tensor = partial(torch.randn, dtype=kernels.dtype, device=kernels.device)
    indices = torch.arange(sequences + 1, dtype=torch.int32, device=kernels.device)
    unused = indices.new_full((rows,), -1)
    saves = unused.clone()
    saves[tokens - 1 :: tokens] = indices[:-1]
    metadata = RecurrentMetadata(indices * tokens, indices[:-1], saves, unused, indices * 0, unused)
    slots = kernels.allocate_states(sequences, len(layers), shape.state_values).zero_()
    log = kernels.allocate_states(1, 1, shape.log_values)[:, 0]
    prepared = tensor(rows, shape.prepared_values, dtype=torch.float32)
    inputs = RecurrentInputs(tensor(rows, shape.channels), *tensor(2, rows, shape.heads))
    out, gates = tensor(2, rows, shape.heads * shape.value_size)
    weight = torch.ones(out.shape[1], device=kernels.device)

    recur = partial(kernels.recur, inputs, shape)
    launches = [
        partial(
            recur,
            layer.coefficients,
            RecurrentState(slots[:, at], log),
            metadata,
            prepared,
            out,
        )
        for at, layer in enumerate(layers)
    ]
    moved, computed = recurrent_work(layers[:1], sequences, rows)
    norm = partial(kernels.gated_norm, out, gates, weight, shape.value_size, 1e-6, False)
    return {
        "recur": (launches, moved + inputs.channels.nbytes + out.nbytes, computed),
        "gated_norm": ([norm] * len(layers), 3 * out.nbytes, 0),
    }
