"""What a kind of record consists of."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunegate.config.data import Columns, Data
from tunegate.data.blocks import Codes
from tunegate.data.columns.paths import Shape
from tunegate.data.columns.profiles import Sample
from tunegate.data.formats.readers import Readers
from tunegate.data.shapes.content import Remark
from tunegate.records import Record
from tunegate.store.attachments import Attachments, Collector


@dataclass(frozen=True)
class Kind:
    name: str
    readers: Readers
    detect: Callable[[Sample, Columns | None, Collection[str]], Shape]
    """Finds the column for each part of a record, given the columns that are there for other settings."""
    build: Callable[[dict[str, Any], Collector, Remark], Record]
    """Builds a record from its parts."""
    has_answers: bool = False
    """Whether the records are conversations, whose other columns may change their meaning."""
    optional: tuple[str, ...] = ()
    """The parts that a sheet may lack although `data.columns` names them."""
    scored_as: "Kind | None" = None
    """The kind for rows that are only scored, if that is another."""
    unit: str = "Tokens"
    """The unit of a row's length."""
    about_rows: str = ""
    """A hint on what counts as a row, for the error about too few rows."""
    codes: Callable[[Any, Attachments], Codes] | None = None
    """A record's characters or token ids, by which an edited document is recognised and kept in its split."""
    arrange: Callable[[Data, Path], Data] = lambda data, root: data
    """Rewrites the data settings for sources whose layout says which rows are held out."""
