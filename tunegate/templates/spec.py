"""Everything that decides which examples a record becomes."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from tunegate.config.schema import Pipeline
from tunegate.errors import InputError
from tunegate.models.base import DESCRIPTION_FILES, context_length, describe
from tunegate.store.files import digest, digest_files


class Rendering(BaseModel, frozen=True):
    tokenizer: Path
    """The folder that describes the model."""
    template: str | None = None
    """Replaces the tokenizer's own."""
    system_prompt: str | None = None
    max_length: int
    trust_remote_code: bool = False
    own: dict[str, Any] = {}
    """What else the method has to know of the model and the data."""

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        description = describe(pipeline.model, pipeline.root)
        wanted = pipeline.data.max_length
        template = pipeline.model.chat_template
        return cls(
            tokenizer=description,
            template=_read_template(pipeline.root / template.expanduser()) if template else None,
            system_prompt=pipeline.data.system_prompt,
            max_length=min(wanted, context_length(description) or wanted),
            trust_remote_code=pipeline.model.trust_remote_code,
        )

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def digest(self) -> str:
        return digest([digest_files(self.tokenizer, DESCRIPTION_FILES), self.model_dump(exclude={"tokenizer"})])


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"model.chat_template: cannot read {path} as UTF-8 text: {error}") from error
