"""A pipeline that starts from the champion of another."""

from tunegate.champion.mirror import Mirror, folder_of, mirror_of
from tunegate.champion.succession import Succession
from tunegate.champion.version import Origin, VersionFolder
from tunegate.config.schema import Pipeline
from tunegate.errors import TunegateError


def current_origin(pipeline: Pipeline) -> Origin | None:
    """The version that a run would start from now."""
    if pipeline.upstream is None:
        return None
    name, champion = pipeline.upstream.name, Mirror(pipeline.upstream).champion(repair=True)
    if champion is None:
        raise TunegateError(f"start_from: {name} has no champion to start from. See why with: tunegate history {name}")
    return Origin(pipeline=name, version=champion.number, files=champion.files)


def foundation_of(pipeline: Pipeline, origin: Origin | None) -> Origin | None:
    """The whole model that a run from this origin stands on, if a pipeline has made that."""
    if origin is None:
        return None
    report = folder_of(pipeline, origin).report()
    return origin if report.is_whole else report.foundation


def is_deposed(pipeline: Pipeline, origin: Origin) -> bool:
    with Succession.open(mirror_of(pipeline, origin)) as succession:
        return origin.version in succession.history.deposed


def staleness(pipeline: Pipeline, champion: VersionFolder) -> str | None:
    """How the champion lags behind the pipeline that it starts from, if it does."""
    if pipeline.upstream is None:
        return None
    name, now, origin = pipeline.upstream.name, Mirror(pipeline.upstream).registry.champion(), champion.report().origin
    if now is None or (origin and origin.files == now.files):
        return None
    return f"it was trained from {origin or 'another model'}, and the champion of {name} is now version {now.number}"
