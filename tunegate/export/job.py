"""What the worker is asked to export, and what it answers."""

from pathlib import Path

from pydantic import BaseModel

from tunegate.config.publishing import Exports
from tunegate.methods.scoring import ModelSpec

MERGED, MODELFILE = "merged", "Modelfile"


class ExportJob(BaseModel):
    model: ModelSpec
    is_chat: bool = True
    has_fixed_prompt: bool = False
    """Whether the templates set a request's own system prompt aside."""
    description: Path
    """The folder with the base model's configuration and tokenizer."""
    name: str
    records: Path
    """The held-out records to measure the drift on."""
    settings: Exports
    gguf_names: dict[str, str]
    """The file for each type."""
    output: Path


class Exported(BaseModel):
    name: str
    """A file or a folder in the job's output."""
    precision: str | None = None
    drift: float | None = None
    """The mean difference between the export's loss on a token and the adapter's. None if it was not measured."""
