"""What makes one run the same as another."""

from typing import Self

from pydantic import BaseModel

from tunegate.champion.chain import current_origin, foundation_of
from tunegate.champion.mirror import folder_of
from tunegate.champion.version import Origin
from tunegate.config.schema import Pipeline
from tunegate.data.ingest import Records
from tunegate.evaluation.syllabus import Syllabus
from tunegate.methods import method
from tunegate.models.base import Base
from tunegate.store.files import digest
from tunegate.templates.spec import Rendering


class Identity(BaseModel):
    base: Base
    rendering: Rendering
    origin: Origin | None
    foundation: Origin | None
    """The version of another pipeline that is the base model."""
    data: str
    training: str
    """The fingerprint of all that shapes the candidate's weights.

    The pipeline's own champion is no part of it, even if continued, or each promotion would call for another run.
    """
    syllabus: Syllabus

    @classmethod
    def of(cls, pipeline: Pipeline, records: Records) -> Self:
        syllabus, chosen, origin = Syllabus.of(pipeline, records), method(pipeline.method), current_origin(pipeline)
        if foundation := foundation_of(pipeline, origin):
            pipeline = pipeline.standing_on(folder_of(pipeline, foundation).path)
        rendering = chosen.describe(pipeline)
        base = chosen.pin(pipeline, rendering)
        training = {
            "method": pipeline.method,
            "start_from": origin.files if origin else pipeline.start_from,
            "data": records.fingerprint,
            "base": [base.revision, base.quantization],  # the revision covers the tokenizer and its template
            "rendering": rendering.model_dump(include={"template", "system_prompt", "max_length", "own"}),
            "held_out": None if pipeline.data.validation_source else pipeline.split.model_dump(exclude={"group_by"}),
            "train": pipeline.what_shapes_the_weights(),
        }
        return cls(
            base=base,
            rendering=rendering,
            origin=origin,
            foundation=foundation,
            data=records.fingerprint,
            training=digest(training),
            syllabus=syllabus,
        )
