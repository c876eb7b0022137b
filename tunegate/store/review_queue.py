"""Finds the logged requests that a person should look at, and the corrections that they have made."""

from collections.abc import Generator
from contextlib import closing
from itertools import groupby, islice
from typing import Literal

import sqlalchemy as sa

from tunegate.store.exchanges import COLUMN, FLAGGED, REQUESTS, Exchange
from tunegate.store.tables import chunks
from tunegate.store.traffic import Traffic

Doubt = Literal["differs", "out_of_scope", "unsure"]
_MOST_SCANNED, _MOST_READ, _MOST_RECENT = 400_000, 20_000, 2000


class ReviewQueue:
    """Each conversation comes once, whichever of the doubts are asked for, and not at all if it has a correction."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        keys = sa.select(COLUMN.conversation).where(traffic.own, COLUMN.corrected_at.is_not(None))
        without_keys = sa.select(REQUESTS).where(COLUMN.corrected_at.is_not(None), COLUMN.conversation.is_(None))
        with traffic.transaction() as connection:
            self._seen: set[int | None] = set(connection.scalars(keys)) - {None}
        self._seen |= {each.conversation for each in traffic.select(without_keys)}

    def is_open(self, conversation: int) -> bool:
        return conversation not in self._seen

    def requests(self, doubt: Doubt, most: int) -> list[Exchange]:
        """The least confident first, and for the other doubts the newest."""
        found = list[Exchange]()
        with closing(self._ids(doubt)) as ids:
            for some in chunks(islice(ids, max(most, _MOST_READ)), min(2 * most, 500)):
                for each in self._traffic.find(some):
                    if self.is_open(each.conversation) and _can_be_corrected(each):
                        self._seen.add(each.conversation)
                        found.append(each)
                    if len(found) == most:
                        return found
        return found

    def _ids(self, doubt: Doubt) -> Generator[str]:
        """One for each conversation. The rows of release 0.2.0 do not say which they are of."""
        query = sa.select(COLUMN.id, COLUMN.conversation).where(self._traffic.own).limit(_MOST_SCANNED)
        newest = query.order_by(COLUMN.at.desc())
        if doubt == "unsure":
            ranked = query.where(COLUMN.confidence.is_not(None)).order_by(COLUMN.confidence)
            queries = [ranked, newest.where(COLUMN.confidence.is_(None))]
        else:
            queries = [newest.where(FLAGGED[doubt])]
        offered = set(self._seen)
        with self._traffic.transaction() as connection:
            rows = (row for each in queries for row in connection.execution_options(yield_per=1000).execute(each))
            for id_, conversation in rows:
                if conversation is None or conversation not in offered:
                    offered.add(conversation)
                    yield id_

    def recent_corrections(self, most: int) -> list[list[Exchange]]:
        """Newest first, and together if they were recorded together."""
        query = sa.select(REQUESTS).where(COLUMN.corrected_at.is_not(None)).order_by(COLUMN.corrected_at.desc())
        latest = list(self._traffic.select(query.limit(_MOST_RECENT)))
        return [list(together) for _, together in islice(groupby(latest, lambda each: each.corrected_at), most)]


def _can_be_corrected(exchange: Exchange) -> bool:
    """A correction is text, and is learnt only for the pipeline's own job."""
    is_call = "tool_calls" in exchange.answer and exchange.tried_answer is None
    return not (is_call or exchange.route in ("other_call", "corrected", "audited") or exchange.problem == "unreadable")
