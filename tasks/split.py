from tunegate.config.schema import Pipeline
from tunegate.data.render import Examples
from tunegate.data.split import Splits
from tunegate.errors import InputError
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.prepare import shrinkage, split_examples
from tunegate.registry.mirror import Mirror, folder_of
from tunegate.registry.version import Version
from tunegate.tasks.artifacts import tell
from tunegate.tasks.step import step


@step
def split(pipeline: Pipeline, plan: RunPlan, examples: Examples, champion: Version | None) -> Splits:
    """Hold out rows for the gate, keeping each group in the split where the champion had it."""
    mirror = Mirror(pipeline)
    folder = mirror.folder(champion, repair=True) if champion else None
    origin = folder_of(pipeline, plan.origin) if plan.origin else None
    splits = split_examples(pipeline, examples, folder, origin, mirror.latest())
    if problem := shrinkage(pipeline, examples.account.rows, splits.inventory, folder):
        raise InputError(problem)
    tell(f"{splits.train_rows:,} rows are for training, and {splits.validation_rows:,} are held out for the gate.")
    return splits
