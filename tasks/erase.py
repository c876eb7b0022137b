from itertools import count

from prefect import get_client
from prefect.client.schemas import filters

from tunegate.config.schema import Pipeline
from tunegate.pipeline import erase as erasure
from tunegate.store.files import compact_sqlite
from tunegate.store.home import Home
from tunegate.tasks.artifacts import artifact_key, pipeline_tag
from tunegate.tasks.step import step

_PAGE = 100


@step
def erase(pipeline: Pipeline) -> None:
    """Purge the rows in data.exclude from every stored copy, and mark the versions that were trained on them."""
    erasure.erase(pipeline, lambda is_erased: _withdraw_from_prefect(pipeline, is_erased))


def _withdraw_from_prefect(pipeline: Pipeline, is_erased: erasure.IsErased) -> None:
    """A log cannot be edited, so a run whose failure quotes an erased row is deleted whole."""
    keys = filters.ArtifactFilterKey(any_=[artifact_key(pipeline, each) for each in ("data", "dropped", "verdict")])
    tagged = filters.FlowRunFilter(tags=filters.FlowRunFilterTags(all_=[pipeline_tag(pipeline.name)]))
    with get_client(sync_client=True) as client:
        artifact_ids, run_ids = [], []
        for offset in count(0, _PAGE):
            artifacts = client.read_artifacts(
                artifact_filter=filters.ArtifactFilter(key=keys), limit=_PAGE, offset=offset
            )
            runs = client.read_flow_runs(flow_run_filter=tagged, limit=_PAGE, offset=offset)
            artifact_ids += [each.id for each in artifacts if is_erased(str(each.data))]
            run_ids += [
                run.id for run in runs if run.state and run.state.is_failed() and is_erased(str(run.state.message))
            ]
            if not (artifacts or runs):
                break
        for id_ in artifact_ids:
            client.delete_artifact(id_)
        for id_ in run_ids:
            client.delete_flow_run(id_)
    if (artifact_ids or run_ids) and (embedded := Home.of(pipeline).prefect / "prefect.db").exists():
        compact_sqlite(embedded)
