"""Answers that are JSON objects, as in extraction. A version has their schema, and its answers are held to that."""

import heapq
import json
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from difflib import get_close_matches
from itertools import filterfalse
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from tunegate.answers.base import Answers, Breakdown, Correction, Evidenced, FieldEvidence, FieldSummary, Input
from tunegate.answers.calibration import TEMPERED_PROBABILITY, Calibration, ScopeLimit
from tunegate.answers.inferred_schemas import as_written, inferred, with_copies_marked
from tunegate.answers.json_forms import inputs_of, value_of
from tunegate.answers.json_strays import Strays
from tunegate.answers.json_style import Style
from tunegate.answers.renaming import Renaming
from tunegate.answers.schemas import (
    DEEPEST,
    JsonForm,
    Schema,
    branches,
    described,
    either,
    fault_finder,
    mapped,
    schema_fields,
    takes_null,
    type_of,
)
from tunegate.answers.spelling import as_text, dotted, fields_of, is_broken_json, json_object
from tunegate.answers.value_scores import ValueScores, is_null, paired_values
from tunegate.errors import InputError
from tunegate.records import Message, Record, answer_of, has_expected_answer, key, serialize, source_of, trained_turns
from tunegate.store.tables import Texts
from tunegate.wording import counted, first_few, quoted

_STRAY_SHARE = 0.02
_INSPECTED_ROWS, _COMPARED_KEYS, _LISTED_ROWS, _LISTED_FIELDS = 20_000, 100, 20, 200


class JsonObjects(Answers):
    kind: Literal["json"] = "json"
    json_schema: Schema = Field(default_factory=dict)
    """In the form of `schemas.py`."""
    is_schema_declared: bool = False
    is_constrained: bool = False
    """False if some rows have plain text, reasoning or calls, and for a version that was judged without a schema."""
    takes_text: bool = False
    """Whether some answers are plain text, such as a question back."""
    style: Style = Style()
    null_share: float = 0.0
    null_calibration: Calibration | None = None
    value_calibration: Calibration | None = None
    """Of one field. A model is sure of its nulls in another way than of its values."""

    file = "fields.json"
    is_structured = must_beat_commonest = True
    value_metric = "field_f1"
    own_metrics = ("field_f1",)
    reported_metrics = ("field_f1", "accuracy")

    # Reading the data

    @classmethod
    def fits(cls, sample: Sequence[Record]) -> bool:
        """Most answers are meant as objects, and some of those are valid."""
        braced = [answer for answer in map(answer_of, sample) if answer.lstrip().startswith("{")]
        return 2 * len(braced) > len(sample) and any(json_object(answer) is not None for answer in braced)

    def for_training(self, sample: Sequence[Record], schema: Schema | None) -> Self:
        objects = _objects(map(answer_of, sample))
        return type(self)(
            json_schema=schema or inferred([value for _, value in objects], with_enums=False),
            is_schema_declared=schema is not None,
            style=Style(is_compact=Style.of([text for text, _ in objects]).is_compact),
        )

    def compared(self, expected: str, given: str) -> tuple[Set[Hashable], Set[Hashable]]:
        return paired_values(expected, given)

    def respellings(self, answers: Iterable[str], served: Collection[str], *, is_declared: bool) -> dict[str, str]:
        objects = (text for text in answers if self.json_schema and json_object(text) is not None)
        return {text: own for text in objects if (own := self.style.written(text, self.json_schema)) != text}

    def validator(self, sample: Sequence[Record], *, is_declared: bool) -> Callable[[str, bool], str | None]:
        """Plain text is a fault if the kind is declared, and in a correction if no other row has that."""
        texts = list(map(answer_of, sample))
        takes_text, is_declared = _has_plain_text(texts), is_declared or self.is_schema_declared
        if self.is_schema_declared:
            misfit = fault_finder(self.json_schema)
        else:
            misfit = Strays([value for _, value in _objects(texts)] if self.json_schema else []).fault

        def fault(answer: str, is_correction: bool) -> str | None:
            if not (sample and answer):
                return None
            if (value := json_object(answer)) is not None:
                return misfit(value)
            needs_json = is_declared or (is_correction and not takes_text)
            if self.is_schema_declared or is_broken_json(answer) or (needs_json and _is_plain_text(answer)):
                return "the answers are JSON objects, and this one is not valid as one"
            return None

        return fault

    def warnings(self, rows: Callable[[], Iterator[tuple[str, str]]], classes: Collection[str]) -> Iterator[str]:
        if invalid := [(where, answer) for where, answer in rows() if answer and json_object(answer) is None]:
            places = first_few([where for where, _ in invalid], _LISTED_ROWS)
            yield (
                f"Most answers are JSON objects, but not those of {counted(len(invalid), 'row')}, "
                f"which would be learnt as written: {places}. The first is: {quoted(invalid[0][1], 200)}"
            )
        unknown = ((where, self._unknown(json_object(answer), self.json_schema)) for where, answer in rows())
        if rare := [f"{quoted(dotted(path), 60)} ({where})" for where, paths in unknown for path in paths]:
            yield (
                f"Hardly any other row has these keys, so no answer will have them: {first_few(rare, _LISTED_ROWS)}. "
                "Correct the rows, or list the keys in data.schema."
            )

    def field_summaries(self, records: Iterable[Record]) -> list[FieldSummary]:
        objects = [value for _, value in _objects(map(answer_of, _some(records)))]
        return [
            FieldSummary(
                path=dotted(path),
                holds=described(inner),
                null_share=sum(is_null(json.dumps(_at(each, path))) for each in objects) / max(1, len(objects)),
            )
            for path, inner in schema_fields(self.json_schema)
        ]

    # Making a version

    def learnt(self, usable: Iterable[Record], trained: Iterable[Record]) -> Self:
        turns = [turn for record in _some(trained) if has_expected_answer(record) for turn in trained_turns(record)]
        texts = [turn[-1]["content"] for turn in turns]
        found = [
            (as_written(text), source_of(turn[:-1]))
            for text, turn in zip(texts, turns, strict=True)
            if json_object(text) is not None
        ]
        objects = [value for value, _ in found]
        schema = self.json_schema if self.is_schema_declared else inferred(objects, with_enums=True)
        nullable = [path for path, inner in schema_fields(schema) if takes_null(inner)]
        nulls = [_at(each, path) is None for each in objects for path in nullable]
        others = sum(not _is_bare_object(turn[-1]) for turn in turns)
        return type(self)(
            json_schema=with_copies_marked(schema, found, is_declared=self.is_schema_declared),
            is_schema_declared=self.is_schema_declared,
            is_constrained=bool(schema) and others <= _STRAY_SHARE * len(turns),
            takes_text=_has_plain_text(texts),
            style=Style.of([text for text, _ in _objects(texts)]),
            null_share=sum(nulls) / max(1, len(nulls)),
        )

    def calibrated(self, held_out: Sequence[Evidenced], scope: ScopeLimit) -> Self:
        """The scope only flags a message, and does not lower the confidence: nulls are right for an off-topic one."""
        whole = self._calibration(held_out, None, TEMPERED_PROBABILITY).model_copy(update={"scope": scope})
        outcomes = []
        for given, expected, _, _, evidence in held_out:
            own, wanted = fields_of(given) or {}, fields_of(expected) or {}
            for path, (is_empty, log_probability) in evidence.items():
                is_right = is_null(wanted.get(path, "null")) if is_empty else own[path] == wanted.get(path)
                outcomes.append((is_empty, log_probability, is_right))
        are_null, log_probabilities, right = np.array(outcomes, float).reshape(-1, 3).T
        nulls, values = (Calibration.fit(log_probabilities[are_null == n], right[are_null == n] > 0) for n in (1, 0))
        return self.model_copy(update={"calibration": whole, "null_calibration": nulls, "value_calibration": values})

    def without(self, is_erased: Callable[[str], bool]) -> Self:
        def kept(branch: Schema) -> Schema:
            if branch.get("type") == "string" and "enum" in branch:
                values = list(filterfalse(is_erased, branch["enum"]))
                return branch | {"enum": values} if values else {"type": "string"}
            return _with_keys(branch, lambda name: None if is_erased(name) else name)

        return self.model_copy(update={"json_schema": mapped(self.json_schema, kept)})

    # Answering

    @property
    def form(self) -> JsonForm | None:
        return JsonForm(self.json_schema, self.style.separators, self.null_share) if self.is_constrained else None

    def renamed(self, rename: Renaming) -> Self:
        return self.model_copy(
            update={"json_schema": mapped(self.json_schema, lambda own: _with_keys(own, rename.key))}
        )

    def own_spellings(self, expected: str, rename: Renaming) -> list[str]:
        if not self.json_schema or json_object(expected) is None:
            return []
        known = {path[-1] for path, _ in schema_fields(self.json_schema)}
        own = self.style.written(rename.with_old_keys(expected, known), self.json_schema)
        return [own] if own != expected.strip() else []

    def field_confidences(self, evidence: Mapping[str, FieldEvidence]) -> dict[str, float]:
        if not (self.null_calibration and self.value_calibration):
            return {}
        return {
            path: (self.null_calibration if is_empty else self.value_calibration).confidence(log_probability)
            for path, (is_empty, log_probability) in evidence.items()
        }

    def correction(self, given: Any) -> Correction:
        """An object is recorded as the rows would spell it.

        An inferred schema knows only what the rows have had so far, so a new key, a new value and a null are taken.
        """
        text = as_text(given)
        if (value := json_object(text)) is None:
            if is_broken_json(text) or not (self.takes_text or text.startswith("{")):
                raise InputError("The answers are JSON objects, and this is not valid as one.")
            return Correction(text)
        new = self._unknown(value, self.json_schema)
        self._refuse_misspelt(value, new)
        schema = self.json_schema if self.is_schema_declared else mapped(self.json_schema, _widened)
        if fault := fault_finder(schema)(value):
            raise InputError(f"This does not fit the answers' schema: {fault}.")
        return Correction(self.style.written(text, self.json_schema), new_keys=tuple(map(dotted, new)))

    def inputs(self, answer: str) -> list[Input]:
        value = json_object(answer)
        is_covered = not (self.takes_text or self._unknown(value, self.json_schema))
        return (list(inputs_of(self.json_schema, value)) if is_covered else []) or super().inputs(answer)

    def entered(self, form: Mapping[str, Sequence[str]]) -> Any:
        given = json_object("".join(form.get("given", ())))
        return super().entered(form) if "answer" in form else value_of(self.json_schema, form, given)

    def _unknown(self, value: Any, schema: Schema, above: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
        """The paths of the value's keys that the schema lacks."""
        shapes = [branch for branch in branches(schema) if branch.get("type") == type_of(value)]
        if isinstance(value, list) and shapes:
            items = shapes[0].get("items") or {}
            return list(dict.fromkeys(path for item in value for path in self._unknown(item, items, above)))
        if not isinstance(value, dict) or len(shapes) != 1 or shapes[0]["additionalProperties"] is not False:
            return []
        known = shapes[0]["properties"]
        inner = (self._unknown(value[name], known[name], (*above, name)) for name in value if name in known)
        return [(*above, name) for name in value if name not in known] + [path for own in inner for path in own]

    def _refuse_misspelt(self, value: dict[str, Any], new: Sequence[tuple[str, ...]]) -> None:
        for *parent, name in new[:_COMPARED_KEYS]:
            siblings = (path[-1] for path, _ in schema_fields(self.json_schema) if list(path[:-1]) == parent)
            absent = [other for other in siblings if other not in _at(value, parent)]
            if meant := get_close_matches(name[:100], absent, n=1, cutoff=0.75):
                raise InputError(
                    f'The answers have no key "{dotted([*parent, name])[:100]}". Did you mean "{meant[0]}"?'
                )

    # Reporting

    def commonest(self, expected: Texts) -> str:
        """Each field's commonest value, which is often null."""
        return json.dumps(_commonest(list(map(json_object, expected))), ensure_ascii=False)

    def headline(self, expected: Texts, given: Texts) -> str | None:
        scores = ValueScores.overall(expected, given)
        if not scores.f1:
            return None
        named = {"precision": scores.precision, "recall": scores.recall}
        parts = " and ".join(f"{name} {share}" for name, share in named.items() if share)
        return f"F1 of the values is {scores.f1}, with {parts}"

    def breakdowns(self, expected: Texts, answers: Mapping[str, Texts]) -> list[Breakdown]:
        _, *other_names = answers
        ours, *others = (
            ValueScores.by_field(expected.tolist(), given.tolist()) | {None: ValueScores.overall(expected, given)}
            for given in answers.values()
        )

        def row(path: str | None) -> list[str]:
            theirs = (own[path].f1 if path in own else None for own in others)
            shares = (ours[path].precision, ours[path].recall, ours[path].f1, *theirs)
            return [
                "All fields" if path is None else path,
                str(ours[path].expected),
                *(str(s or "none") for s in shares),
            ]

        weakest = sorted((path for path in ours if path is not None), key=lambda path: ours[path].f1 or ())
        header = ["Field", "Values", "Precision", "Recall", "F1", *(f"F1 of {name.lower()}" for name in other_names)]
        title = "The values by field, weakest first, with 95% intervals. A right null earns nothing"
        return [Breakdown(title, header, list(map(row, [None, *weakest[:_LISTED_FIELDS]])))]


def _some(records: Iterable[Record]) -> list[Record]:
    """A sample that draws evenly on all files."""
    return heapq.nsmallest(_INSPECTED_ROWS, records, key=lambda record: key(serialize(record)))


def _objects(answers: Iterable[str]) -> list[tuple[str, dict[str, Any]]]:
    return [(text, value) for text in answers if (value := json_object(text)) is not None]


def _at(value: Any, path: Sequence[str]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _commonest(values: list[Any], depth: int = 0) -> Any:
    objects = [each for each in values if isinstance(each, dict)]
    if depth < DEEPEST and (2 * len(objects) > len(values) or not depth):
        names = Counter(name for each in objects for name in each)
        usual = sorted(name for name, count in names.items() if 2 * count >= len(objects))
        return {name: _commonest([each.get(name) for each in objects], depth + 1) for name in usual}
    [(text, _)] = Counter(sorted(json.dumps(each, sort_keys=True) for each in values)).most_common(1)
    return json.loads(text)


def _with_keys(branch: Schema, new_name: Callable[[str], str | None]) -> Schema:
    """An object's branch under other keys, and without those that get None."""
    if "properties" not in branch:
        return branch
    properties = {new: inner for name, inner in branch["properties"].items() if (new := new_name(name)) is not None}
    required = [new for name in branch["required"] if (new := new_name(name)) is not None]
    return branch | {"properties": properties, "required": list(dict.fromkeys(required))}


def _widened(branch: Schema) -> Schema:
    """What a correction may have in place of an inferred branch. A field that was always null may hold anything."""
    if "properties" in branch:
        fields = {
            name: either([*branches(own), {"type": "null"}]) if not takes_null(own) else own
            for name, own in branch["properties"].items()
        }
        fields |= {name: {} for name, own in branch["properties"].items() if own == {"type": "null"}}
        return branch | {"properties": fields, "additionalProperties": branch["additionalProperties"] or {}}
    if branch.get("type") in ("string", "integer", "number"):
        return {"type": branch["type"].replace("integer", "number")}
    return branch


def _is_bare_object(answer: Message) -> bool:
    return not answer.keys() & {"reasoning_content", "tool_calls"} and json_object(answer["content"]) is not None


def _is_plain_text(answer: str) -> bool:
    return bool(answer) and not answer.lstrip().startswith(("{", "["))


def _has_plain_text(answers: list[str]) -> bool:
    return sum(map(_is_plain_text, answers)) > _STRAY_SHARE * len(answers)
