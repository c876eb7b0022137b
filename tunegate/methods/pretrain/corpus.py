"""A split as a single file of token ids, which is written in a stream and read through a memory map."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from tunegate.data.kinds.documents import ids_of, token_type
from tunegate.methods.pretrain.model import encode
from tunegate.records import by_id, record_at
from tunegate.store import tables
from tunegate.store.attachments import Attachments
from tunegate.store.cache import cache_key
from tunegate.store.files import make_once, remove
from tunegate.training.job import TrainJob

_CHARACTERS_AT_ONCE = 2**18
_BPE_CHARACTERS_A_TOKEN = 2000


@dataclass(frozen=True)
class Corpus:
    table: pa.Table
    rows: tables.Mask

    def runs(self) -> Iterator[tuple[bool, Any]]:
        """Each record, and whether it starts a run: a document, or blocks that follow each other in their file.

        Runs come by their hashes, so that the order of the user's rows and files has no effect on the weights.
        """
        continues = np.asarray(pc.ends_with(self.table["record"], '"continues":true}').to_numpy(), bool)
        for start in by_id(self.table, self.rows & ~(continues & np.append(False, self.rows[:-1]))):
            at = start
            while at == start or (at < len(self.rows) and self.rows[at] and continues[at]):
                yield at == start, record_at(self.table, at)
                at += 1

    def sample(self, vocabulary: int) -> Iterator[str]:
        """Enough text to train a BPE of this size, from all over the corpus."""
        left = vocabulary * _BPE_CHARACTERS_A_TOKEN
        for at in by_id(self.table, self.rows):
            yield (text := record_at(self.table, at)["text"])
            if (left := left - len(text)) <= 0:
                return

    def write(self, vocabulary: int, tokenizer: Any, attachments: Attachments, path: Path) -> None:
        with path.open("wb") as file:
            for tokens in self._tokens(tokenizer, attachments):
                file.write(np.asarray(tokens, token_type(vocabulary)).tobytes())

    def _tokens(self, tokenizer: Any, attachments: Attachments) -> Iterator[ArrayLike]:
        waiting = list[tuple[bool, str]]()
        size = 0

        def encoded() -> Iterator[list[int]]:
            found = encode(tokenizer, [text for _, text in waiting]) if waiting else []
            # An EOS token separates documents, so it goes before the first record of each run.
            return (
                [tokenizer.eos_token_id, *own] if starts else own
                for (starts, _), own in zip(waiting, found, strict=True)
            )

        for starts, record in self.runs():
            if "tokens" in record:
                yield ids_of(record, attachments[record["attachment"]])
                continue
            waiting.append((starts, record["text"]))
            if (size := size + len(record["text"])) >= _CHARACTERS_AT_ONCE:
                yield from encoded()
                waiting = []
                size = 0
        yield from encoded()


def token_files(job: TrainJob, tokenizer: Any, vocabulary: int) -> list[Path]:
    """The files of the training rows and of early stopping's. Older files are removed, as each is a whole corpus."""
    key = [tokenizer and tokenizer.backend_tokenizer.to_str(), vocabulary, job.records.name]
    folder = job.cache / "tokens"
    files = {rows: folder / f"{cache_key(key, rows.name)}.bin" for rows in (job.examples, job.watched) if rows}
    if not files[job.examples].exists():
        for stale in {*folder.glob("*.bin*")} - {*files.values()}:
            remove(stale)
    attachments = Attachments(job.attachments)
    for rows, path in files.items():
        make_once(path, partial(Corpus(*job.rows_of(rows)).write, vocabulary, tokenizer, attachments))
    folder.touch()
    return list(files.values())
