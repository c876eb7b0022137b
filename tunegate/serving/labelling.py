"""Writes the requests that the model was least sure of as a spreadsheet, and reads a person's corrections back."""

import json
from pathlib import Path

from pydantic import BaseModel

from tunegate.answers.base import Answers, Correction, FreeText
from tunegate.answers.renaming import Renaming
from tunegate.answers.spelling import json_object
from tunegate.config.data import Columns
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import RowError
from tunegate.data.columns.paths import find
from tunegate.data.shapes.values import as_text
from tunegate.data.sources.traffic import form_of
from tunegate.errors import InputError
from tunegate.registry.pointer import mirrored_champion
from tunegate.serving.row_files import read_rows
from tunegate.store.exchanges import Exchange
from tunegate.store.home import Home
from tunegate.store.review_queue import ReviewQueue
from tunegate.store.spreadsheet import Cell, as_typed, require_new_spreadsheet, write_spreadsheet
from tunegate.store.traffic import Traffic
from tunegate.wording import excerpt

_HEADER = ["prompt", "answer", "correction", "confidence", "id"]
_CHARACTERS = 4000


class ReadBack(BaseModel):
    recorded: int
    unknown: list[str]
    """The places of the rows whose request is not in the log."""
    new_labels: list[str]
    new_keys: list[str]
    """The keys of JSON corrections that the champion's answers lack."""
    respelled: dict[str, str]
    """The corrections that were recorded as a label that is spelled nearly the same."""


def export_least_confident(pipeline: Pipeline, target: Path, most: int) -> int:
    """Write up to `most` of the least confident requests to a spreadsheet, and return their number.

    A repeated conversation is listed once, and one that has a correction is left out.
    """
    require_new_spreadsheet(target)
    answers = served_answers(pipeline)
    if not (rows := [_row(each, answers) for each in ReviewQueue(_traffic(pipeline)).requests("unsure", most)]):
        raise InputError(f"The log of {pipeline.name} has no request that awaits a correction.")
    write_spreadsheet(target, [_HEADER, *rows])
    return len(rows)


def given_answer(exchange: Exchange, answers: Answers) -> str:
    """The answer as a correction would state it. A schema around a label is no part of that."""
    form = form_of(json.dumps(exchange.chat.get("options", {})))
    is_wrapped = (answers.labels or form.wraps_a_label) and not (answers.form or any(map(json_object, answers.labels)))
    return form.bare(form.content(exchange.answer)) if is_wrapped else form.content(exchange.answer)


def _row(exchange: Exchange, answers: Answers) -> list[Cell]:
    answer = given_answer(exchange, answers)
    return [exchange.said(_CHARACTERS), answer, "", exchange.confidence and round(exchange.confidence, 3), exchange.id]


def served_answers(pipeline: Pipeline) -> Answers:
    """What a correction is held against: the answers of the champion on this disk."""
    champion = mirrored_champion(Home.of(pipeline))
    return champion.answers().renamed(Renaming(pipeline.data.rename)) if champion else FreeText()


def read_corrections(pipeline: Pipeline, source: Path) -> ReadBack:
    """Record all the corrections in the file, or none if a row cannot be read."""
    home = Home.of(pipeline)
    corrections = dict[str, Correction]()
    typed = {}
    places = {}
    answers = served_answers(pipeline)
    layout = {"columns": Columns(prompt="id", completion="correction"), "encoding": None}
    for place, cells in read_rows(source, pipeline.data.model_copy(update=layout), home.tables):
        try:
            if isinstance(cells, RowError):
                raise cells
            if not ((id_ := find("id", cells)) and (column := find("correction", cells))):
                raise InputError(f"{source}: it needs the columns id and correction, as `--out` has written them.")
            if text := as_typed(as_text(cells[column])).strip():
                request = as_text(cells[id_]).strip()
                typed[request], places[request] = text, place
        except RowError as error:
            raise InputError(f"{place}: {error}. Nothing was recorded.") from None
    if not typed:
        raise InputError(
            f"{source}: the column correction is empty. Type the right answers there, not over the model's."
        )
    for request, text in typed.items():
        try:
            corrections[request] = answers.correction(text)
        except InputError as error:
            raise InputError(f"{places[request]}: {error} Nothing was recorded.") from None
    unknown = _traffic(pipeline).add_feedback({id_: (each.text, None) for id_, each in corrections.items()})
    recorded = {id_: each for id_, each in corrections.items() if id_ not in unknown}
    return ReadBack(
        recorded=len(recorded),
        unknown=[places[id_] for id_ in unknown],
        new_labels=sorted({excerpt(each.text) for each in recorded.values() if each.is_new_label}),
        new_keys=sorted({excerpt(name) for each in recorded.values() for name in each.new_keys}),
        respelled={typed[id_]: each.text for id_, each in recorded.items() if each.is_respelled},
    )


def _traffic(pipeline: Pipeline) -> Traffic:
    if not Traffic.is_kept(pipeline):
        raise InputError(f"The requests to {pipeline.name} are not logged. Set endpoint.log: true.")
    return Traffic.of(pipeline)
