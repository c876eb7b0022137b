"""Writes Ollama's Modelfile. Its Go template is derived by rendering the chat template on placeholder messages."""

import json
import logging
import re

from tunegate.data.templates.chat import ChatFormat
from tunegate.data.templates.dialect import marker
from tunegate.export.gguf.vocabulary import adds_bos
from tunegate.records import Message

logger = logging.getLogger(__name__)
_MARKER = marker("content", 0)
_OWN_SYSTEM, _FIXED_SYSTEM = "{{ if .System }}<0>{{ .System }}<1>{{ else }}<2>{{ end }}", "<2>"
_TURNS = (
    "{{ range $i, $_ := .Messages }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if eq (len (slice $.Messages $i)) 1 }}<3>{{ else }}<4>{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if ne (len (slice $.Messages $i)) 1 }}<5>{{ end }}{{ end }}'
    "{{ end }}"
)


def modelfile(gguf_name: str, chat: ChatFormat, *, chats: bool = True, has_fixed_prompt: bool = False) -> str:
    """A model that chats decodes greedily, as the gate did, and completes an answer that a request has begun.

    Any other model continues its prompt.
    """
    lines = [f'FROM "./{gguf_name}"']
    if not chats:
        return f'{lines[0]}\nTEMPLATE """{{{{ .Prompt }}}}"""\n'
    if template := _go_template(chat, _FIXED_SYSTEM if has_fixed_prompt else _OWN_SYSTEM):
        lines.append(f'TEMPLATE """{template}"""')
    else:
        logger.warning("The chat template has no form for the Modelfile, so Ollama picks one. Check its prompts.")
    lines += [f'PARAMETER stop "{token}"' for token in chat.stop_tokens]
    return "\n".join([*lines, "PARAMETER temperature 0", "PARAMETER repeat_penalty 1", ""])


def _go_template(chat: ChatFormat, start: str) -> str | None:
    def around(*roles: str) -> list[str]:
        prompt = chat.prompt({"messages": [Message(role=role, content=_MARKER) for role in roles]})
        return prompt.removeprefix(chat.template.tokenizer.bos_token if adds_bos(chat) else "").split(_MARKER)

    match around("system", "user"), around("user"), around("user", "assistant", "user"):
        case [system, user, last], [opening, last_too], [opening_too, answer, question, _] if (
            last == last_too and opening == opening_too
        ):
            pieces = [system, user, opening, last, answer, question]
            return re.sub(r"<(\d)>", lambda found: _literal(pieces[int(found[1])]), start + _TURNS)
    return None


def _literal(text: str) -> str:
    """A Go string with no quotation mark inside it, so that it can end neither an action nor the Modelfile's value."""
    inside = json.dumps(text, ensure_ascii=False)[1:-1]
    return '{{ "' + re.sub(r"\\(.)", lambda found: r"\u0022" if found[1] == '"' else found[0], inside) + '" }}'
