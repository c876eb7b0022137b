"""Documents are only measured here. Their tokenizer may not exist until the split has said what to train it on."""

from typing import Any

from tunegate.data.accounting import RowError
from tunegate.data.examples import Example, Rendered, Shown
from tunegate.data.records import Record, gist

_SHOWN_CHARACTERS = 400


class DocumentRenderer:
    def render(self, records: list[Any]) -> list[Rendered | RowError]:
        return [Rendered([], length=record.get("tokens") or len(record["text"].encode())) for record in records]

    def show(self, record: Record, examples: list[Example]) -> list[Shown]:
        text = gist(record)[0]
        text = text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS)
        return [(text, [(0, len(text))])]
