"""What can be written as GGUF, and by which program. No weights are needed to tell."""

from pathlib import Path

from transformers import AutoConfig

from tunegate.config.publishing import Exports
from tunegate.errors import InputError
from tunegate.export.gguf import architecture, vocabulary
from tunegate.export.gguf.programs import CONVERTER_TYPES, OWN_TYPES, insist_on_quantizer
from tunegate.templates.chat import ChatFormat

ABOUT_THE_CONVERTER = "Give the path of llama.cpp's convert_hf_to_gguf.py, in publish.converter or with --converter."


def obstacle(description: Path, chat: ChatFormat) -> str | None:
    """Why tunegate cannot write this model by itself."""
    if (family := architecture.family_of(description)) not in architecture.FAMILIES:
        return f"its architecture is {family}, and tunegate writes {', '.join(architecture.FAMILIES)}"
    config = AutoConfig.from_pretrained(description, trust_remote_code=False)
    return architecture.obstacle(config) or vocabulary.obstacle(chat.template.tokenizer)


def insist_on_possible(description: Path, chat: ChatFormat, settings: Exports) -> None:
    problem, converter = obstacle(description, chat), settings.converter
    if problem and not converter:
        raise InputError(f"This model cannot be exported as GGUF: {problem}.\n{ABOUT_THE_CONVERTER}")
    if problem and converter and not converter.is_file():
        raise InputError(f"The converter {converter} is not a file.\n{ABOUT_THE_CONVERTER}")
    insist_on_quantizer(settings, CONVERTER_TYPES if problem else OWN_TYPES)
