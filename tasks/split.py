from tunegate.champion.heritage import shrinkage
from tunegate.champion.mirror import Mirror, folder_of
from tunegate.champion.version import Version
from tunegate.config.schema import Pipeline
from tunegate.data import split as data
from tunegate.data.render import Examples
from tunegate.data.sides import Ledger
from tunegate.errors import InputError
from tunegate.identity import Identity
from tunegate.tasks.step import step


@step
def split(pipeline: Pipeline, identity: Identity, examples: Examples, champion: Version | None) -> data.Sides:
    """Hold out rows for the gate, keeping each group on the side where the champion had it."""
    folder = Mirror(pipeline).folder(champion, repair=True) if champion else None
    origin = folder_of(pipeline, identity.origin).ledger() if identity.origin else None
    sides = data.split(examples, folder.ledger() if folder else Ledger(), pipeline, origin)
    if problem := shrinkage(pipeline, examples.account.rows, sides.inventory, folder):
        raise InputError(problem)
    return sides
