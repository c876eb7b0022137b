"""The data steps of a run, with no server and no weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tunegate.champion.pointer import mirrored_champion
from tunegate.config.schema import Pipeline
from tunegate.data.ingest import ingest
from tunegate.data.render import Examples, Renderer, render
from tunegate.data.sides import Ledger
from tunegate.data.split import Sides, split
from tunegate.data.summary import Summary, summarise
from tunegate.errors import InputError
from tunegate.methods import method
from tunegate.store.home import Home
from tunegate.templates.spec import Rendering


@dataclass(frozen=True)
class Prepared:
    pipeline: Pipeline
    """With its model named, if that is another pipeline's champion."""
    rendering: Rendering
    examples: Examples
    sides: Sides
    make_renderer: Callable[[Rendering], Renderer]

    def summary(self, show: int) -> Summary:
        return summarise(self.examples, self.sides, self.make_renderer(self.rendering), show=show)


def prepare(pipeline: Pipeline, past: Ledger, origin: Ledger | None = None) -> Prepared:
    records = ingest(pipeline)
    pipeline = _with_its_model(pipeline)
    rendering = method(pipeline.method).describe(pipeline)
    make_renderer = cache(method(pipeline.method).renderer)
    examples = render(pipeline, records, rendering, make_renderer)
    return Prepared(pipeline, rendering, examples, split(examples, past, pipeline, origin), make_renderer)


def _with_its_model(pipeline: Pipeline) -> Pipeline:
    maker = pipeline.maker_of_its_model()
    if maker is None:
        return pipeline
    if champion := mirrored_champion(Home.of(maker)):
        return pipeline.standing_on(champion.path)
    raise InputError(
        f"The model is the champion of {maker.name}, and there is none here. Try: tunegate run {maker.name}"
    )


def prepare_as_next_run(pipeline: Pipeline) -> Prepared:
    """With the rows on the sides that the champions on this disk have fixed."""
    champion = mirrored_champion(Home.of(pipeline))
    origin = mirrored_champion(Home.of(pipeline.upstream)) if pipeline.upstream else None
    return prepare(pipeline, champion.ledger() if champion else Ledger(), origin.ledger() if origin else None)
