"""Answers many rows at once, from a file or a data frame, exactly as the endpoint would."""

import json
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from tunegate.config.paths import require_free_path
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import RowError, malformed
from tunegate.data.questions import NoPromptError, QuestionReader
from tunegate.errors import InputError
from tunegate.records import Chat
from tunegate.registry.registry import Registry
from tunegate.registry.version import Version, VersionFolder
from tunegate.serving.row_files import Cells, as_written, read_rows, read_sheets, require_writable_format, write_rows
from tunegate.store.cache import cache_key
from tunegate.store.files import digest_file, remove
from tunegate.store.home import Home
from tunegate.wording import counted

logger = logging.getLogger(__name__)
_ROWS_AT_ONCE, _PROFILED_ROWS = 64, 300
_CUT_SHORT = "The answer is cut short, by endpoint.max_tokens or the context."
_OPTIONAL_COLUMNS = ("reasoning", "tool_calls", "error")
"""Columns that the output has only if some row needs them."""


class Predicted(BaseModel):
    version: int
    rows: int
    failed: int
    """Rows that have an error in place of an answer."""
    resumed: int
    """Rows that an interrupted call had answered."""
    out: Path


@dataclass(frozen=True)
class _Predictor:
    pipeline: Pipeline
    version: Version
    folder: VersionFolder

    @classmethod
    def of(cls, pipeline: Pipeline, number: int | None) -> Self:
        registry = Registry.of(pipeline)
        version = registry.find(number)
        return cls(pipeline, version, registry.folder(version))

    def columns(self, found: Iterable[str]) -> list[str]:
        """The columns to add, given the keys of all the results."""
        answers, usual = self.folder.answers(), ["answer"]
        if answers.choices or answers.calibration:
            usual.append("confidence")
        if answers.calibration and answers.calibration.scope:
            usual.append("out_of_scope")
        return usual + [name for name in _OPTIONAL_COLUMNS if name in found]

    def chats(self, name: str, rows: Iterator[Cells | RowError]) -> Iterator[Chat | RowError]:
        """Each row's conversation, or what is wrong with it. Raises at the end if no row had a prompt column."""
        head = list(islice(rows, _PROFILED_ROWS))
        readable = [cells for cells in head if not isinstance(cells, RowError)]
        read = QuestionReader(self.pipeline.data, self.folder.precedent(), readable)
        problem = None
        has_prompts = False
        for cells in chain(head, rows):
            try:
                chat = cells if isinstance(cells, RowError) else read(cells)
                has_prompts |= not isinstance(cells, RowError)
            except NoPromptError as error:
                problem = error
                chat = RowError("malformed", str(error).partition(".\n")[0])
            except RowError as error:
                chat, has_prompts = error, True
            yield chat
        if problem and not has_prompts:
            raise InputError(f"{name}: {problem}")

    def results(self, chats: Iterable[Chat | RowError]) -> Generator[Cells]:
        """Each chat's added cells, in order."""
        from tunegate.serving.loaded import serving_here  # slow to import
        from tunegate.serving.protocol import ApiError, Sampling

        unseen = Counter[str | None]()

        async def result(chat: Chat | RowError) -> Cells:
            if isinstance(chat, RowError):
                return {"error": f"The row cannot be read: {chat}."}
            try:
                answer = served.answer(chat, Sampling())
                await answer.complete()
                unseen[answer.unseen_prompt] += 1
            except ApiError as error:
                return {"error": str(error)}
            cut = _CUT_SHORT if answer.finish_reason == "length" else None
            optional = {"reasoning": answer.sent.reasoning, "tool_calls": answer.sent.calls, "error": cut}
            usual = {"answer": answer.sent.content} | answer.judgement()
            return usual | {name: value for name, value in optional.items() if value}

        with serving_here(self.pipeline, self.version.number, self.folder) as (served, portal):
            waiting = deque[Future[Cells]]()
            try:
                for chat in chats:
                    waiting.append(portal.start_task_soon(result, chat))
                    if len(waiting) >= _ROWS_AT_ONCE:
                        yield waiting.popleft().result()
                while waiting:
                    yield waiting.popleft().result()
            finally:
                for future in waiting:
                    future.cancel()
        for what, outcome in (("set_aside", "It was set aside"), ("used", "The gate has not judged such answers")):
            if unseen[what]:
                rows = counted(unseen[what], "row")
                logger.warning("%s had a system prompt that the version was not trained on. %s.", rows, outcome)


def predict_frame(pipeline: Pipeline, frame: Any, number: int | None) -> Any:
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"predict takes a pandas DataFrame, and got a {type(frame).__name__}.")

    def plain(cell: Any) -> Any:
        if isinstance(cell, dict):
            return {name: plain(each) for name, each in cell.items()}
        if pd.api.types.is_list_like(cell):
            return list(map(plain, cell))
        return None if pd.isna(cell) else cell

    rows = ({str(name): plain(cell) for name, cell in row.items()} for row in frame.to_dict("records"))
    predictor = _Predictor.of(pipeline, number)
    chats = list(predictor.chats("the frame", rows))
    results = list(predictor.results(chats)) if chats else []
    added = predictor.columns({name for each in results for name in each})
    if failed := sum("error" in each for each in results):
        logger.warning("%s have no whole answer. The column error says why.", counted(failed, "row"))
    columns = {name: [each.get(name, math.nan if name == "confidence" else None) for each in results] for name in added}
    return frame.rename(columns=_renamed_clashes(list(frame.columns), added)).assign(**columns)


def predict_file(
    pipeline: Pipeline, source: Path, target: Path, number: int | None, on_progress: Callable[[int, int], None]
) -> Predicted:
    """Answer each row of `source`, and write the rows with their answers to `target`.

    The answers are kept as they come, so a second call goes on where the first one stopped.
    """
    require_writable_format(target)
    require_free_path(pipeline, target)
    home = Home.of(pipeline)

    def rows() -> Iterator[Cells | RowError]:
        for place, cells in read_rows(source, pipeline.data, home.tables):
            yield malformed(f"{place} {cells}") if isinstance(cells, RowError) else cells

    predictor = _Predictor.of(pipeline, number)
    columns, delimiter, count = _survey(predictor, source)
    content = digest_file(source)
    settings = [
        pipeline.data.model_dump(include={"columns", "encoding", "ignore", "rename"}),
        pipeline.endpoint.model_dump(mode="json"),
    ]
    key = cache_key(content, source.suffixes, predictor.version.digests[-1], settings)
    kept = home.predictions / f"{key}.jsonl"

    def results() -> Iterator[Cells]:
        with kept.open("rb") as lines:
            yield from map(json.loads, lines)

    with home.alone(f"predict-{key}", f"Another process is answering {source}."):
        resumed = _complete_lines(kept)
        if resumed < count:
            on_progress(resumed, count)
            chats = islice(predictor.chats(str(source), rows()), resumed, None)
            with kept.open("a", buffering=1) as file, closing(predictor.results(chats)) as fresh:
                for done, result in enumerate(fresh, resumed + 1):
                    print(json.dumps(result), file=file)
                    on_progress(done, count)
        if digest_file(source) != content:
            remove(kept)
            raise InputError(f"{source} has changed while it was being answered. Start again.")
        added = predictor.columns({name for each in results() for name in each})
        renamed = _renamed_clashes(list(columns), added)
        failed = sum("error" in each for each in results())

        def answered() -> Iterator[Cells]:
            for cells, result in zip(rows(), results(), strict=True):
                own = {} if isinstance(cells, RowError) else cells
                readable = {renamed.get(name, name): as_written(cell) for name, cell in own.items()}
                yield readable | {name: result.get(name) for name in added}

        headings = {renamed.get(name, name): renamed.get(name, heading) for name, heading in columns.items()}
        write_rows(target, headings | {name: name for name in added}, answered, delimiter)
        remove(kept)
    return Predicted(version=predictor.version.number, rows=count, failed=failed, resumed=resumed, out=target)


class _Survey(NamedTuple):
    columns: dict[str, str]
    """Each column's heading in the file, by its key in the rows."""
    delimiter: str | None
    rows: int


def _survey(predictor: _Predictor, source: Path) -> _Survey:
    """Go through the file once, so that one without prompts is refused before the model is loaded."""
    columns: dict[str, str] = {}
    delimiter = None

    def rows() -> Iterator[Cells | RowError]:
        nonlocal delimiter
        for sheet in read_sheets(source, predictor.pipeline.data, Home.of(predictor.pipeline).tables):
            delimiter = sheet.delimiter if ".csv" in map(str.lower, source.suffixes) else None
            for _, cells in sheet.rows:
                if not isinstance(cells, RowError):
                    columns.update({name: sheet.header.get(name, name) for name in cells})
                yield cells

    if not (count := sum(1 for _ in predictor.chats(str(source), rows()))):
        raise InputError(f"{source} has no rows.")
    return _Survey(columns, delimiter, count)


def _renamed_clashes(columns: list[Any], added: list[str]) -> dict[str, str]:
    """New names for the input's columns that are called like an added one."""
    renamed = {name: name for name in added if name in columns}
    for name in renamed:
        while renamed[name] in columns:
            renamed[name] = f"original_{renamed[name]}"
    return renamed


def _complete_lines(path: Path) -> int:
    """The number of lines, once a last one that a crash has cut short is removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("rb+") as file:
        sizes = [len(line) for line in file if line.endswith(b"\n")]
        file.truncate(sum(sizes))
    return len(sizes)
