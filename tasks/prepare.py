"""The steps before training: from the sources to a split that has been screened."""

from tunegate.config.schema import Pipeline
from tunegate.data import ingest as data
from tunegate.data.ingest import Records
from tunegate.data.render import Examples
from tunegate.data.split import Splits
from tunegate.errors import InputError
from tunegate.pipeline.erase import mark_descendants
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.prepare import on_its_device, render_records, shrinkage, split_examples
from tunegate.pipeline.recall import PreviousRuns, find_previous_runs
from tunegate.pipeline.renames import require_one_name
from tunegate.pipeline.screen import screen_new_rows
from tunegate.registry.pointer import mirrored_precedent
from tunegate.registry.registry import Registry
from tunegate.registry.version import Version
from tunegate.store.traffic import mask_logged_requests
from tunegate.tasks.artifacts import publish_dropped, publishing_refusal, tell
from tunegate.tasks.step import step
from tunegate.wording import counted


@step
def ingest(pipeline: Pipeline) -> data.Records:
    """Read the sources into distinct records, and have the teacher answer those that lack an answer."""
    Registry.of(pipeline).champion(repair=True)  # mirrors it, since the data is read as it read its own
    mask_logged_requests(pipeline)
    with publishing_refusal(pipeline):
        records = data.ingest(pipeline, unanswered="ask", precedent=mirrored_precedent(pipeline))
    rows = records.account.rows
    sources = counted(len(records.sheets), "source")
    tell(f"Read {counted(rows.read, 'row')} from {sources}, and kept {rows.kept:,}.")
    return records


@step
def fingerprint(pipeline: Pipeline, records: Records) -> RunPlan:
    """Pin the base model, read what the gate will need, and digest everything that shapes the result."""
    if pipeline.upstream:
        mark_descendants(Registry.of(pipeline))
    return RunPlan.of(pipeline, records)


@step
def recall(pipeline: Pipeline, plan: RunPlan, force: bool) -> PreviousRuns:
    """Ask the registry whether this run has been done before."""
    found = find_previous_runs(Registry.of(pipeline), plan, force=force)
    if found.candidate:
        tell(f"Version {found.candidate.number} was trained like this already, and only has to be judged.")
    elif not found.skip:
        champion = f"Version {found.champion.number} is the champion" if found.champion else "There is no champion yet"
        tell(f"{champion}. A candidate is trained by {pipeline.method}, on {plan.base.name}.")
    return found


@step
def render(pipeline: Pipeline, records: Records, plan: RunPlan) -> Examples:
    """Turn records into examples, as with the model's chat template."""
    with publishing_refusal(pipeline):
        examples = render_records(pipeline, records, plan.rendering, on_its_device(pipeline))
    publish_dropped(pipeline, examples.account)
    return examples


@step
def split(pipeline: Pipeline, plan: RunPlan, examples: Examples, champion: Version | None) -> Splits:
    """Hold out rows for the gate, keeping each group in the split where the champion had it."""
    registry = Registry.of(pipeline)
    folder = registry.folder(champion, repair=True) if champion else None
    origin = registry.folder_of(plan.origin) if plan.origin else None
    splits = split_examples(pipeline, examples, folder, origin, registry.latest())
    if problem := shrinkage(pipeline.data, examples.account.rows, splits.inventory(), folder):
        raise InputError(problem)
    require_one_name(pipeline, examples.records, folder, registry.latest())
    tell(f"{splits.train_rows:,} rows are for training, and {splits.validation_rows:,} are held out for the gate.")
    return splits


@step
def screen(pipeline: Pipeline, examples: Examples, champion: Version) -> None:
    """Refuse new rows whose answers look broken, by how the champion does on them and on the old ones."""
    screen_new_rows(pipeline, examples, champion)
