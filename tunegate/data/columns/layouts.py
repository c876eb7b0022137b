"""How a version's tables were read. Later files are read the same way, and not guessed at again."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from tunegate.config.data import Columns
from tunegate.data.columns.detection import HELD, ShapeError, listed
from tunegate.data.columns.paths import Shape, columns_in, find, locate
from tunegate.data.columns.profiles import FEWEST_ROWS, Sample

_MOST_LAYOUTS = 50


class ColumnLayout(BaseModel):
    """The reading of the rows that have one set of columns."""

    parts: Shape
    unread: list[str]
    has_prose: bool = False
    """Whether the prompts were prose."""

    def within(self, names: Collection[str], parts: Collection[str] | None = None) -> Shape:
        """The place among these columns of each part that has one."""
        wanted = {part: place for part, place in self.parts.items() if parts is None or part in parts}
        return {part: found for part, place in wanted.items() if (found := locate(place, names))}

    def unread_among(self, names: Collection[str]) -> set[str]:
        return {found for name in self.unread if (found := find(name, names)) is not None}


class Precedent(NamedTuple):
    """What a version has settled about reading the data."""

    layouts: Sequence[ColumnLayout] = ()
    labels: Sequence[str] = ()
    """In the spelling that it serves."""
    columns: Columns | None = None
    """Its `data.columns`."""
    calls: Sequence[int] = ()
    """The kinds of call whose logged answers it has learnt."""
    changed_at: float = 0.0
    """When its bound last broke."""


NO_PRECEDENT = Precedent()


def distinct(layouts: Sequence[ColumnLayout]) -> list[ColumnLayout]:
    return list({layout.model_dump_json(): layout for layout in layouts}.values())[:_MOST_LAYOUTS]


def matching_layout(layouts: Sequence[ColumnLayout], names: Collection[str]) -> ColumnLayout | None:
    """The layout with answers that these columns have all the parts of, by their own names. None if unclear."""
    fitting = [
        layout.model_copy(update={"parts": shape, "unread": sorted(layout.unread_among(names))})
        for layout in layouts
        if len(shape := layout.within(names)) == len(layout.parts) and _has_answers(shape)
    ]
    return closest(fitting)


def closest(fitting: Sequence[ColumnLayout]) -> ColumnLayout | None:
    """The layout that explains the most columns, unless another reading explains as many."""

    def explained(layout: ColumnLayout) -> tuple[int, int]:
        return len(layout.parts), len(layout.unread)

    best = max(fitting, key=explained, default=None)
    return (
        best
        if best and all(explained(each) < explained(best) or each.parts == best.parts for each in fitting)
        else None
    )


def require_same_content(layout: ColumnLayout, sample: Sample) -> None:
    """Refuse a known table whose prompts have turned into ids or labels, as when its columns have shifted."""
    if layout.has_prose and len(sample.rows) >= FEWEST_ROWS:
        prompt = sample.column(layout.parts["prompt"])
        if prompt.is_usable and prompt.holds in ("id", "date", "flag", "verdict", "labels"):
            raise ShapeError(
                f"{listed([prompt.place])} holds {HELD[prompt.holds]}, where the champion read prose as the prompt.\n"
                "See whether the columns have shifted. If this is meant, name them in data.columns."
            )


def require_no_stand_in(shape: Shape, layouts: Sequence[ColumnLayout], names: Collection[str]) -> None:
    """Refuse a new reading of a known table that has lost a column: it would train on another one, or on plain text."""
    if any(layout.parts == shape for layout in layouts):
        return
    read = {name for place in shape.values() for name in columns_in(place, names)}
    for layout in layouts:
        kept = layout.within(names)
        lost = {part: place for part, place in layout.parts.items() if part not in kept}
        is_other = read & layout.unread_among(names) or ("text" in shape and _has_answers(layout.parts))
        if kept and lost and is_other:
            raise ShapeError(
                f"no column {listed([*lost.values()])}, which the champion read as the {' and '.join(lost)}.\n"
                "Export it again with that column. If the layout has changed, name its columns in data.columns."
            )


def _has_answers(shape: Shape) -> bool:
    return any(part.startswith(("completion", "messages", "chosen")) for part in shape)
