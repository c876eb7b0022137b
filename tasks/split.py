from tunegate.champion.mirror import Mirror
from tunegate.config.schema import Pipeline
from tunegate.data import split as data
from tunegate.data.render import Examples
from tunegate.data.sides import Ledger
from tunegate.tasks.step import step


@step
def split(pipeline: Pipeline, examples: Examples) -> data.Sides:
    """Hold out rows for the gate, keeping each group on the side where the champion had it."""
    mirror = Mirror(pipeline)
    champion = mirror.champion(repair=True)
    past = mirror.folder(champion).ledger() if champion else Ledger()
    return data.split(examples, past, share=pipeline.split.validation)
