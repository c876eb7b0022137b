"""The feedback that the endpoint has collected, as rows. An answer without feedback is never among them."""

from collections.abc import Iterator

from tunegate.config.schema import Pipeline
from tunegate.data.formats.sheet import Row, Sheet


def corrections(pipeline: Pipeline) -> Sheet:
    """For a method that reads pairs or marks, the answer that was corrected is the bad one."""

    def rows() -> Iterator[Row]:
        from tunegate.store.traffic import Traffic  # slow to import

        chain = pipeline.chain() if pipeline.traits.marks else [pipeline]
        for each in (each for served in chain for each in Traffic.of(served).corrected()):
            asked, right = each.chat["messages"], {"role": "assistant", "content": (each.correction or "").strip()}
            row = {"tools": each.chat.get("tools"), "user_id": each.user}
            if pipeline.traits.pairs:
                yield each.id, row | {"prompt": asked, "chosen": [right], "rejected": [each.answer]}
            elif pipeline.traits.marks:
                yield each.id, row | {"messages": [*asked, right], "label": True}
                if (each.answer.get("content") or "").strip() != right["content"]:
                    yield each.id, row | {"messages": [*asked, each.answer], "label": False}
            else:
                yield each.id, row | {"messages": [*asked, right]}

    return Sheet("feedback", rows(), is_prose=True)


def scores(pipeline: Pipeline) -> Sheet:
    """The answers that have a score and no correction, also those of the pipelines that this one starts from."""

    def rows() -> Iterator[Row]:
        from tunegate.store.traffic import Traffic

        for each in (each for served in pipeline.chain() for each in Traffic.of(served).scored()):
            row = {"tools": each.chat.get("tools"), "user_id": each.user, "label": each.score}
            yield each.id, row | {"messages": [*each.chat["messages"], each.answer]}

    return Sheet("scores", rows(), is_prose=True)
