"""The judge's scores on an eval set: the candidate's last answer to each row against each baseline's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tunegate.data.chat_server import ChatServer
from tunegate.gate.judge import Judge, JudgedPair, JudgeSummary, Pair
from tunegate.gate.metrics import Answer, turns_of
from tunegate.gate.scores import BASE, CANDIDATE, CHAMPION
from tunegate.methods.scoring import RowScore

Answers = Mapping[int, list[Answer] | None]
"""A model's answers, by row."""


@dataclass(frozen=True)
class Judging:
    by_baseline: dict[str, dict[int, JudgedPair]]
    """The first baseline is the one to beat."""

    @classmethod
    def of(cls, judge: Judge, server: ChatServer, records: Mapping[int, Any], answers: Mapping[str, Answers]) -> Self:
        def pairs(baseline: str) -> Iterator[tuple[tuple[str, int], Pair]]:
            for id_, record in records.items():
                if (ours := answers[CANDIDATE][id_]) and (theirs := answers[baseline][id_]):
                    last = turns_of(record, ours)[-1]
                    yield (baseline, id_), Pair(last.chat["messages"][:-1], last.text, theirs[-1]["text"])

        found: dict[str, dict[int, JudgedPair]] = {model: {} for model in (CHAMPION, BASE) if model in answers}
        asked = dict(each for baseline in found for each in pairs(baseline))
        for (baseline, id_), judged in zip(asked, judge.compare([*asked.values()], server), strict=True):
            found[baseline][id_] = judged
        return cls(found)

    @property
    def decisive(self) -> dict[int, JudgedPair]:
        return next(iter(self.by_baseline.values()))

    def row_score(self, model: str, id_: int) -> RowScore:
        """Plain text has no answer to judge, and so no weight."""
        if not (judged := self.by_baseline.get(model, self.decisive).get(id_)):
            return 0.0, 0
        return judged.share if model == CANDIDATE else 1 - judged.share, 1

    def summary(self) -> JudgeSummary:
        return JudgeSummary.of([*self.decisive.values()])
