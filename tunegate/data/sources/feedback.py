"""The corrections that the endpoint has collected, as rows. An answer without a correction is never among them."""

from collections.abc import Iterator

from tunegate.config.schema import Pipeline
from tunegate.data.formats.sheet import Row, Sheet


def corrections(pipeline: Pipeline) -> Sheet:
    """For a method that reads pairs, the answer that was corrected is the rejected one."""

    def rows() -> Iterator[Row]:
        from tunegate.store.traffic import Traffic  # slow to import

        for each in Traffic.of(pipeline).corrected():
            asked, right = each.chat["messages"], {"role": "assistant", "content": (each.correction or "").strip()}
            row = {"tools": each.chat.get("tools"), "user_id": each.user}
            if pipeline.traits.pairs:
                yield each.id, row | {"prompt": asked, "chosen": [right], "rejected": [each.answer]}
            else:
                yield each.id, row | {"messages": [*asked, right]}

    return Sheet("feedback", rows(), is_prose=True)
