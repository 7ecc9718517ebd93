"""Engines whose heads always draft, and a record of the logits that they draft from."""

from dataclasses import dataclass, field
from unittest import mock

import torch

from prefixserve.workers.building import assembly, heads
from prefixserve.workers.engine.drafting.head_costs import HeadCosts
from prefixserve.workers.engine.sampling.request_state import noise_key
from support.backends import backend
from support.engines import make_engine
from support.fake_runner import FixedCosts


def free_heads():
    """While this patch is on, a new engine takes its head to cost nothing."""
    free = HeadCosts(FixedCosts(1e-9), FixedCosts(1e-9))
    return mock.patch.object(heads, "time_head", lambda *_: free)


def drafting_engine(model, name=None, head=None, max_drafts=3, overlaps=None, costs=(), **settings):
    """`name` is a back end's. The engine has no lookups, and by default drafts cost nothing."""
    kernels = name and backend(name)
    speculation = {"draft_model": head, "max_drafts": max_drafts}
    with mock.patch.object(assembly, "calibrate", lambda *_: FixedCosts(*costs)), free_heads():
        engine = make_engine(model, kernels, speculation=speculation, **settings)
    assert engine.speculator.has_head
    engine.speculator._drafters.clear()
    if overlaps is not None:
        engine.runner.asynchronous = overlaps
    return engine


@dataclass
class Drafting:
    """The drafts for one sequence in one step."""

    key: int
    length: int  # of the sequence before them
    limit: int
    tokens: list = field(default_factory=list)
    logits: list = field(default_factory=list)
    confidences: list = field(default_factory=list)


def record_drafts(runner):
    """Return a list that gets a `Drafting` for every row that a runner's head drafts for."""
    head, record, rows = runner.head, [], []
    draft = type(head)._draft

    def recording():
        tokens, stated = draft(head)
        if head._depth == 1:
            columns = head._metadata.keys, head._metadata.positions, head._plan.device["depths"]
            rows[:] = map(Drafting, *(column.tolist() for column in columns))
            record.extend(rows)
        for index, row in enumerate(rows):
            if len(row.tokens) < row.limit:
                row.tokens.append(int(tokens[index]))
                row.logits.append(head._logits[index].cpu().clone())
                row.confidences += [] if stated is None else [float(stated[index])]
        return tokens, stated

    head._draft = recording
    return record


def assert_drafts_match(record, requests, outputs, oracle, tolerance=2e-3, every=1):
    """Compare the logits of every `every`-th drafting, or of each, with the oracle's."""
    texts = {
        noise_key(request.sampling.seed, delta.index): [*request.prompt, *delta.token_ids]
        for request, output in zip(requests, outputs, strict=True)
        for delta in output.deltas
    }
    assert any(len(each.tokens) > 1 for each in record[::every])
    for drafting in record[::every]:
        tokens = texts[drafting.key][: drafting.length]
        expected = oracle.logits(tokens, drafting.tokens[:-1])
        ours = torch.stack(drafting.logits)
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)
        if drafting.confidences:
            stated = torch.tensor(drafting.confidences)
            torch.testing.assert_close(stated, oracle.confidences, atol=tolerance, rtol=0)
