"""Conversations whose answer is a set of labels: in one cell, which may be empty, or in a column for each label."""

from collections.abc import Collection
from dataclasses import replace

from tunegate.answers.spelling import as_set
from tunegate.config.data import FIELD, Columns
from tunegate.data.accounting import malformed
from tunegate.data.columns.detection import ShapeError
from tunegate.data.columns.paths import Shape
from tunegate.data.columns.profiles import NUMBER, Sample
from tunegate.data.columns.readings import texts_with_sets
from tunegate.data.kinds.kind import Kind
from tunegate.data.shapes.chats import Parts
from tunegate.data.shapes.content import Remark
from tunegate.data.shapes.values import as_switch, as_text
from tunegate.records import Record
from tunegate.store.attachments import Collector
from tunegate.wording import quoted


def with_label_sets(kind: Kind, *, is_declared: bool) -> Kind:
    """Unless `data.answers` declares sets, only a column of lists is taken for them."""

    def detect(sample: Sample, columns: Columns | None, ignore: Collection[str]) -> Shape:
        try:
            return kind.detect(sample, columns, ignore)
        except ShapeError as error:
            if columns or error.readings or not (shape := texts_with_sets(sample, ignore, any_layout=is_declared)):
                raise
            return shape

    def build(parts: Parts, attachments: Collector, remark: Remark) -> Record:
        if isinstance(cell := parts.get("completion"), list):  # which is meant, and needs no remark
            parts = parts | {"completion": as_text(cell)}
        return kind.build(_with_one_cell(parts) if is_declared else parts, attachments, remark)

    return replace(kind, name=f"{kind.name} with {'sets' if is_declared else 'lists'}", detect=detect, build=build)


def _with_one_cell(parts: Parts) -> Parts:
    """A column of a label says yes or no. Columns such as tag_1 and tag_2 hold a label each."""
    columns = {
        part.removeprefix(FIELD): as_text(cell).strip() for part, cell in parts.items() if part.startswith(FIELD)
    }
    if not columns:
        is_empty = "completion" in parts and not as_text(parts["completion"]).strip()
        return parts | {"completion": as_set([])} if is_empty else parts
    labels = []
    for name, text in columns.items():
        if (is_on := as_switch(text)) is None and NUMBER.fullmatch(text):
            raise malformed(f'"{name}" is {quoted(text, 40)}, and neither 0 nor 1')
        if text and is_on is not False:
            labels.append(name if is_on else text)
    return {part: cell for part, cell in parts.items() if not part.startswith(FIELD)} | {"completion": as_set(labels)}
