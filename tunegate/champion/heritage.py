"""What a run takes over from the champion, and the changes since then that it refuses."""

from pathlib import Path

from tunegate.champion.version import VersionFolder
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import Rows
from tunegate.data.inventory import Inventory
from tunegate.errors import InputError
from tunegate.models.base import Base


def shrinkage(pipeline: Pipeline, rows: Rows, inventory: Path, champion: VersionFolder | None) -> str | None:
    """An export that stops early at the end of a row looks whole. Only the champion's data shows that it is not."""
    if champion is None:
        return None
    before = champion.report().rows.offered
    is_mostly_new = Inventory.read(inventory).absent_from(champion.inventory()).mean() > 0.5
    if is_mostly_new or rows.offered >= before * (1 - pipeline.data.max_shrink):
        return None
    return (
        f"The data has shrunk from the champion's {before:,} rows to {rows.offered:,}, as if an export was cut short.\n"
        "Export it again. If the rows were removed on purpose, run once with --set data.max_shrink=1"
    )


def insist_on_comparable(base: Base, champion: VersionFolder) -> None:
    theirs = champion.report().base.scale
    if theirs != base.scale:
        raise InputError(
            f"The champion's loss is measured on {theirs or 'answers'}, and the candidate's on "
            f"{base.scale or 'answers'}, so they cannot be compared.\n"
            "Change the settings back, give this model a pipeline of its own, or remove the champion alias in MLflow."
        )


def starting_point(pipeline: Pipeline, base: Base, champion: VersionFolder | None) -> Path | None:
    """The version to continue, if any. `champion` is that of the pipeline in `start_from`, or else its own."""
    if pipeline.start_from == "base" or champion is None:
        return None
    report, lora = champion.report(), pipeline.train.lora
    own = report.settings["train"].get("lora")
    if report.base.revision != base.revision:
        problem = f"was trained on another base model ({report.base.id} at {report.base.revision[:12]})"
    elif own and (own["rank"], own["alpha"]) != (lora.rank, lora.alpha):
        problem = f"has the LoRA rank {own['rank']} and alpha {own['alpha']}, not {lora.rank} and {lora.alpha}"
    else:
        return champion.path
    whose = f" of {pipeline.upstream.name}" if pipeline.upstream else ""
    raise InputError(
        f"start_from: the champion{whose} cannot be continued, because it {problem}.\n"
        "Change that back, or run once with --set start_from=base"
    )
