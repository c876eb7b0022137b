"""Saves an adapter with all that it takes to serve it as it was trained."""

from transformers import GenerationConfig

from tunegate.fastpath.losses import Model
from tunegate.methods.jobs import TrainJob
from tunegate.models.base import REVISION_FILES, Base, context_length
from tunegate.models.hardware import Device
from tunegate.store.files import Stored
from tunegate.templates.chat import ChatFormat
from tunegate.templates.dialect import Dialect
from tunegate.templates.template import STOPPED_CLOCK


class Serving(Stored):
    """Read by tunegate_chat.py, which has to do without tunegate."""

    base: Base
    revision_files: tuple[str, ...] = REVISION_FILES
    context_length: int | None
    system_prompt: str | None
    dialect: Dialect
    stopped_clock: str = STOPPED_CLOCK
    control_token: str


def save_adapter(model: Model, chat: ChatFormat, job: TrainJob, device: Device) -> None:
    folder, tokenizer = job.output, chat.template.tokenizer
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's model card is a form of blanks
    tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=chat.stop_ids, pad_token_id=chat.stop_ids[0]).save_pretrained(folder)
    Serving(
        base=job.base.model_copy(update={"quantization": device.quantization(job.base.quantization)}),
        context_length=context_length(job.rendering.tokenizer),
        system_prompt=job.rendering.system_prompt,
        dialect=chat.dialect(),
        control_token=chat.control_token.pattern,
    ).write(folder / "serving.json")
