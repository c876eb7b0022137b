"""The kinds of record that a method can read: which files hold them, and how a row becomes one."""

from dataclasses import replace

from tunegate.config.schema import Settings
from tunegate.data.kinds import conversations, documents, pictures
from tunegate.data.kinds.kind import Kind
from tunegate.data.kinds.label_sets import with_label_sets


def kind_of(settings: Settings) -> Kind:
    kind = {
        "chats": conversations.CHATS,
        "pairs": conversations.PAIRS,
        "marks": conversations.MARKED,
        "prompts": conversations.PROMPTS,
        "documents": documents.TOKEN_IDS if settings.data.vocab_size else documents.DOCUMENTS,
        "pictures": pictures.PICTURES,
    }[settings.traits.reads]
    is_classifier, has_sets = settings.traits.is_classifier, settings.data.answers == "label_sets"
    if has_sets or (is_classifier and settings.data.answers == "auto"):
        kind = with_label_sets(kind, is_declared=has_sets)
    if is_classifier:
        kind = replace(kind, unit="Characters")
    if settings.learns_without_answers:
        return conversations.with_optional_answers(kind)
    return replace(conversations.with_optional_answers(kind), scored_as=kind) if settings.data.teacher else kind
