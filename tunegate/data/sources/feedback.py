"""The feedback that the endpoint has collected, as rows. An answer without feedback is never among them."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from tunegate.config.data import FeedbackSource
from tunegate.config.schema import Pipeline
from tunegate.data.formats.sheet import Row, Sheet
from tunegate.store.endpoint import log_settings

if TYPE_CHECKING:
    from tunegate.store.exchanges import Exchange


def reads_feedback(pipeline: Pipeline) -> bool:
    """Unless `data.source` says otherwise, a pipeline that has logged requests learns from the feedback on them."""
    said = [source.feedback for source in pipeline.data.source if isinstance(source, FeedbackSource)]
    return all(said) if said else pipeline.traits.is_chat and log_settings(pipeline) is not None


def corrections(pipeline: Pipeline, calls: Collection[int]) -> Sheet:
    """For a method that reads pairs or marks, the answer that was corrected is the bad one.

    If the pipeline's job is some `calls`, a correction of the fallback's answer to another is left out.
    """

    def rows() -> Iterator[Row]:
        from tunegate.store.traffic import Traffic  # slow to import

        chain = pipeline.chain() if pipeline.traits.marks else [pipeline]
        for each in (each for served in chain for each in Traffic.of(served).corrected()):
            if each.fallback and (each.problem == "unreadable" or (calls and each.call not in calls)):
                continue
            asked, right = each.chat["messages"], {"role": "assistant", "content": (each.correction or "").strip()}
            row = _beside(each)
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
            row = _beside(each) | {"label": each.score}
            yield each.id, row | {"messages": [*each.chat["messages"], each.answer]}

    return Sheet("scores", rows(), is_prose=True)


def _beside(exchange: "Exchange") -> dict[str, Any]:
    """The tools, and the cells that are only there for `data.exclude` to search."""
    return {"tools": exchange.chat.get("tools"), "user_id": exchange.user, "metadata": exchange.chat.get("set_aside")}
