"""The kinds of record that a method can read: which files hold them, and how a row becomes one."""

from dataclasses import replace

from tunegate.config.schema import Settings
from tunegate.data.kinds import marked, pictures, prompts, text, token_ids
from tunegate.data.kinds.kind import Kind


def kind_of(settings: Settings) -> Kind:
    kind = {
        "chats": text.CHATS,
        "pairs": text.PAIRS,
        "marks": marked.MARKED,
        "prompts": prompts.PROMPTS,
        "documents": token_ids.TOKEN_IDS if settings.data.vocab_size else text.DOCUMENTS,
        "pictures": pictures.PICTURES,
    }[settings.traits.reads]
    if settings.learns_without_answers:
        return prompts.with_optional_answers(kind)
    return replace(prompts.with_optional_answers(kind), scored_as=kind) if settings.data.teacher else kind
