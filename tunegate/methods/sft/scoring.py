"""Scores models on held-out records by the loss of the trained tokens."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from tunegate.data.examples import Example, Rendered
from tunegate.fastpath.choice import choose_losses
from tunegate.fastpath.losses import Losses, Model
from tunegate.gate.scores import SCORES
from tunegate.methods.jobs import Contender, ScoreJob
from tunegate.methods.sft.examples import SftRenderer
from tunegate.models.base import Base
from tunegate.models.hardware import choose_device
from tunegate.models.loading import load_base, plan_memory
from tunegate.store import tables

Row = dict[str, Any]


def score_contenders(job: ScoreJob) -> Path:
    rows = list(tables.rows(tables.read(job.records)))
    by_base: dict[Base, dict[str, Contender]] = defaultdict(dict)
    for name, contender in job.contenders.items():
        by_base[contender.base][name] = contender
    scores = (score for base, contenders in by_base.items() for score in _score_on(base, contenders, rows))
    return tables.store(job.output, SCORES, tables.batches(SCORES, scores))


def _score_on(base: Base, contenders: dict[str, Contender], rows: list[Row]) -> Iterator[Row]:
    """Load one base model, and score each adapter on it as read from disk."""
    rendered = {name: _render(contender, rows) for name, contender in contenders.items()}
    longest = max((len(example.tokens) for found in rendered.values() for _, example in found), default=0)
    device = choose_device()
    plan = plan_memory(base, device, longest=longest)
    bare = load_base(base, device)
    losses = choose_losses(bare, longest=longest, row_tokens=plan.row_tokens)
    for name, contender in contenders.items():
        tuned = PeftModel.from_pretrained(bare, contender.adapter) if contender.adapter else None
        for index, (loss, tokens) in _row_totals(tuned or bare, losses, rendered[name]).items():
            yield {
                "model": name,
                "id": rows[index]["id"],
                "group": rows[index]["group"],
                "loss": loss,
                "weight": tokens,
            }
        if tuned:
            tuned.unload()


def _render(contender: Contender, rows: list[Row]) -> list[tuple[int, Example]]:
    """The examples of each row that this model can read whole, with the row's index."""
    renderer = SftRenderer(contender.rendering)
    results = renderer.render([json.loads(row["record"]) for row in rows])
    return [
        (index, example)
        for index, result in enumerate(results)
        if isinstance(result, Rendered) and result.cut_at is None
        for example in result.examples
    ]


@torch.no_grad()
def _row_totals(model: Model, losses: Losses, examples: list[tuple[int, Example]]) -> dict[int, tuple[float, int]]:
    model.eval()
    totals: dict[int, tuple[float, int]] = {}
    for forward_pass in losses(model, [example for _, example in examples]):
        for at, losses_T in forward_pass.items():
            row = examples[at][0]
            loss, tokens = totals.get(row, (0.0, 0))
            totals[row] = (loss + losses_T.double().sum().item(), tokens + len(losses_T))
    return totals
