"""An application makes several kinds of call to its large model, and a pipeline learns those of one job.

Requests are of one kind if they have the same system prompt, schema, tools and names of further options. The job's main
call is the one with `data.system_prompt`, or one that the champion has learnt, or one whose answers are like those in
the files, or else the commonest one with labels or JSON. Other calls belong to the job if they have such answers too,
as after a rewording of the system prompt. A call that gives the same messages other answers asks another question.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from tunegate.answers import resolve_answers
from tunegate.answers.renaming import LONGEST_LABEL
from tunegate.answers.schemas import Schema, SchemaError, branches, normal_form
from tunegate.answers.spelling import as_text, json_object, label_key, listed_labels
from tunegate.config.data import Data
from tunegate.data.accounting import MIN_ROWS
from tunegate.data.columns.layouts import Precedent
from tunegate.data.contradictions import conversation_key
from tunegate.data.profile import system_prompt_of
from tunegate.records import Chat, answer_of, key

_MOST_CONTRADICTED = 0.25
_STEERS_THE_ANSWER = re.compile("guided|grammar|schema|structured|function|logit_bias|reasoning|verbosity|modalities")


@dataclass(frozen=True)
class Form:
    """What a request demands of its answer, by its `response_format`, `tools` and `tool_choice`."""

    options: Mapping[str, Any]

    @cached_property
    def function(self) -> Mapping[str, Any] | None:
        """The only function that may be called, if one must be."""
        tools = [tool["function"] for tool in self.options.get("tools", ()) if isinstance(tool.get("function"), dict)]
        match self.options.get("tool_choice"):
            case "required" if len(tools) == 1:
                return dict(tools[0])
            case {"function": {"name": name}}:
                return next((each for each in tools if each.get("name") == name), None)
        return None

    def content(self, answer: Mapping[str, Any]) -> str:
        """An answer's text. That of a forced call is its arguments, which a version learns as JSON."""
        calls = answer.get("tool_calls") or []
        if self.function and len(calls) == 1:
            return str(calls[0]["function"]["arguments"])
        return "" if calls else answer.get("content") or ""

    def bare(self, content: str) -> str:
        """The value alone, if the schema has a single field. The endpoint wraps a label in that again."""
        value = json_object(content)
        return as_text(next(iter(value.values()))) if value and value.keys() == self._only_field.keys() else content

    @property
    def wraps_a_label(self) -> bool:
        """Whether the schema's single field is a choice among listed values."""
        options = [each for field in self._only_field.values() for each in branches(field)]
        return bool(options) and all("enum" in each or each.get("type") == "boolean" for each in options)

    @cached_property
    def _only_field(self) -> dict[str, Schema]:
        named = self.options.get("response_format", {}).get("json_schema") or {}
        with suppress(SchemaError):
            fields = normal_form(self.function.get("parameters") if self.function else named.get("schema"))
            return dict(fields["properties"]) if len(fields.get("properties", ())) == 1 else {}
        return {}


def call_key(system_prompt: str, form: Form, extras: Mapping[str, Any]) -> int:
    """Most further options count by their name alone, since one may hold an id that is new in each request."""
    steering = {name: value if _STEERS_THE_ANSWER.search(name) else None for name, value in extras.items()}
    return key(json.dumps([system_prompt, form.options, steering], sort_keys=True))


@dataclass(frozen=True)
class Calls:
    """The latest answers to one kind of call, or a sample of the files' rows."""

    records: list[Chat]
    rows: int = 0

    @classmethod
    def of(cls, records: Sequence[Any], rows: int = 0) -> Self:
        return cls([each for each in records if "messages" in each], rows)

    @cached_property
    def system_prompts(self) -> set[str]:
        return {system_prompt_of(each["messages"]) for each in self.records}

    @cached_property
    def terms(self) -> list[frozenset[str]]:
        """What each answer is made of: its label, its labels or its keys."""
        return [_terms(answer_of(each)) for each in self.records]

    @cached_property
    def is_structured(self) -> bool:
        """Whether the answers are labels, sets or JSON. A few rows of many labels have no repeats to tell that by."""
        is_terse = Counter(len(answer_of(each).split()) == 1 or answer_of(each)[:1] == "[" for each in self.records)
        return is_terse[True] > is_terse[False] or resolve_answers("auto", self.records).is_structured

    def share_within(self, vocabulary: set[str]) -> float:
        return sum(bool(each) and each <= vocabulary for each in self.terms) / max(1, len(self.terms))

    def contradicts(self, other: "Calls") -> bool:
        ours, theirs = (
            {conversation_key(each["messages"][:-1]): label_key(answer_of(each)) for each in own.records}
            for own in (self, other)
        )
        differ = [ours[each] != theirs[each] for each in ours.keys() & theirs.keys()]
        return sum(differ) > _MOST_CONTRADICTED * len(differ) + 1


def calls_of_the_job(calls: Mapping[int, Calls], files: Calls, champion: Precedent, data: Data) -> list[int]:
    if not calls:
        return []
    known = set[str]().union(*map(_terms, champion.labels), *(files.terms if files.is_structured else ()))
    prompts = ({data.system_prompt or ""} | files.system_prompts) - {""}
    is_text = data.answers == "text" or (len(files.records) >= MIN_ROWS and not files.is_structured)

    def rank(each: int) -> tuple[int, ...]:
        call = calls[each]
        is_named, is_alike = data.system_prompt in call.system_prompts, call.share_within(known) >= 0.1
        is_in_files = bool(call.system_prompts & prompts)
        return is_named, each in champion.calls, is_alike, is_in_files, call.is_structured != is_text, call.rows

    main = calls[max(calls, key=rank)]
    if is_text or not main.is_structured:
        return [each for each, call in calls.items() if call.system_prompts & (main.system_prompts | prompts)]
    known = known.union(*main.terms)
    alike = (each for each, call in calls.items() if call is main or call.share_within(known) >= 0.5)
    return [each for each in alike if not calls[each].contradicts(main)]


def _terms(answer: str) -> frozenset[str]:
    if (value := json_object(answer)) is not None:
        return frozenset(f"key {name}" for name in value)
    labels = listed_labels(answer) or [answer]
    return frozenset(label_key(each) for each in labels if 0 < len(each) <= LONGEST_LABEL)
