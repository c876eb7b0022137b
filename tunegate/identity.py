"""What makes one run the same as another."""

from typing import Self

from pydantic import BaseModel

from tunegate.config.schema import Pipeline
from tunegate.models.base import Base, pin
from tunegate.store.files import digest
from tunegate.templates.spec import Rendering


class Identity(BaseModel):
    base: Base
    rendering: Rendering
    data: str
    training: str
    """The fingerprint of all that shapes the candidate's weights."""
    gate: str
    """The fingerprint of how a candidate is judged."""

    @classmethod
    def of(cls, pipeline: Pipeline, data: str) -> Self:
        rendering = Rendering.of(pipeline)
        base = pin(pipeline.model, pipeline.root, rendering.tokenizer)
        training = {
            "method": pipeline.method,
            "data": data,
            "base": [base.revision, base.quantization],  # the revision covers the tokenizer and its template
            "rendering": rendering.model_dump(include={"template", "system_prompt", "max_length"}),
            "held_out": None if pipeline.data.validation_source else pipeline.split.validation,
            "train": pipeline.train.model_dump(exclude={"checkpoint_steps"}),
        }
        gate = pipeline.gate.model_dump()
        return cls(base=base, rendering=rendering, data=data, training=digest(training), gate=digest(gate))
