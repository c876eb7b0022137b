"""Converts the turns of any dialect into the one message type."""

import re
from collections.abc import Iterator
from typing import Any

from tunegate.data.accounting import MARKED_BAD, RowError, malformed
from tunegate.data.shapes.content import (
    ANSWER,
    Content,
    Remark,
    as_one_part,
    flags_of,
    has_parts,
    is_private,
    is_trained,
    kind_of_part,
    said_as_json,
    text_of_content,
)
from tunegate.data.shapes.dialects import PART_KEYS, TURN_KEYS, squashed
from tunegate.data.shapes.turns import Turn, fields, role_of, spelt_roles, structure, unnested
from tunegate.data.shapes.values import as_list, as_object, as_structure, as_text
from tunegate.records import Message, tool_call
from tunegate.wording import quoted

_PLAIN_ROLES = ("system", "user", "assistant")
_CALL_TAGS, _RESULT_TAGS = (
    re.compile(rf"\s*<{tag}>\s*(.*?)\s*</{tag}>\s*", re.DOTALL) for tag in ("tool_call", "tool_response")
)


def convert_turns(turns: list[Any], remark: Remark) -> list[Message]:
    """The conversation up to its last trained answer. What follows that teaches nothing."""
    conversation = _Conversation(remark)
    for turn in turns:
        conversation.add(as_object(turn, "a message"))
    messages = conversation.messages
    while messages and (messages[-1]["role"] != "assistant" or "weight" in messages[-1]):
        messages.pop()
    if not messages and conversation.has_private_notes:
        raise RowError(MARKED_BAD, "its only answers are private notes")
    if not messages:
        raise RowError("empty", "has no answer to train on")
    for message in messages:  # a greeting that opens the conversation answers nothing
        if message["role"] == "user":
            return messages
        if message["role"] == "assistant":
            message["weight"] = 0
    raise RowError("empty", "has no prompt")


def convert_tools(value: Any) -> list[dict[str, Any]]:
    """Each schema keeps its own keys and types. A bare function is wrapped as templates expect."""
    found = structure(value, "the tools")
    tools = [found] if isinstance(found, dict) else as_list(found, "the tools")
    return [converted for tool in tools if tool for converted in _tools_in(as_object(tool, "a tool"))]


def _tools_in(tool: dict[str, Any]) -> Iterator[dict[str, Any]]:
    inner = [tool[key] for key in tool if squashed(key) in ("tools", "functiondeclarations", "toolspec")]
    if "function" in tool:
        yield tool
    elif inner and "name" not in tool:
        yield from convert_tools(inner[0])
    else:
        function = {"parameters" if squashed(key) == "inputschema" else key: value for key, value in tool.items()}
        if isinstance(schema := function.get("parameters"), dict) and schema.keys() == {"json"}:
            function["parameters"] = schema["json"]
        yield {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}


class _Conversation:
    def __init__(self, remark: Remark) -> None:
        self.messages: list[Message] = []
        self._remark = remark
        self._calls = 0
        self._reasoning = ""
        self._has_tags = self._has_parts = self.has_private_notes = False
        self._unanswered: list[tuple[Any, dict[str, Any]]] = []  # the id that the data gave each call, and the call

    def add(self, turn: Turn) -> None:
        role, content = turn.get("role"), turn.get("content")
        if len(turn) == 2 and role in _PLAIN_ROLES and type(content) is str and content.strip() and not self._reasoning:
            self.messages.append({"role": role, "content": as_text(content)})  # the fast path for plain turns
            return
        turn = {"role": "user", **turn} if turn.keys() == {"parts"} else unnested(turn)  # Gemini's default
        if is_private(turn):  # it is no context either, since the model will never be given one
            self.has_private_notes = True
            self._remark("a private note is left out of the conversation")
            return
        role = role_of(turn)
        has = fields(turn, TURN_KEYS)
        content = has.get("content")
        if has.get("media"):
            raise RowError("not_text", "a message has a picture, a sound or a file, and only text is trained")
        if "parts" in turn and content is turn["parts"]:
            content = {"parts": content if isinstance(content, list) else [content]}
        match role:
            case None:
                raise _without_role(turn)
            case "call":
                calls = turn if content is None else structure(content, "a tool call")
                self._assistant(
                    turn, Content(calls=calls if isinstance(calls, list) else [calls]), is_item=calls is turn
                )
            case "assistant" if turn.get("channel") == "analysis" and not has.get("calls"):
                self._reasoning += text_of_content(content, "reasoning", self._remark)
            case "assistant":
                said = self._answer(content or has.get("refusal") or content)
                calls = as_structure(
                    turn.get("tool_calls") or turn.get("function_call") or has.get("calls"), "tool_calls"
                )
                said.calls += [calls] if isinstance(calls, dict) else as_list(calls, "tool_calls")
                said.reasoning = as_text(has.get("reasoning")) or said.reasoning
                self._assistant(turn, said)
            case "reasoning":
                self._reasoning += text_of_content(content or turn.get("summary") or "", "reasoning", self._remark)
            case "tool":
                self._tool_turn(has)
            case _:
                content = as_one_part(content)
                said = Content.of(content, f"a {role} message", self._remark)
                self._has_parts |= has_parts(content)
                self._results(said.results)
                if said.text.strip():
                    self.messages.append(Message(role=role, content=said.text))
                elif role == "user" and not said.results:
                    raise RowError("empty", "the prompt is empty")

    def _answer(self, content: Any) -> Content:
        """An answer's content. {"text": …} is a content part if earlier turns used parts, and otherwise JSON."""
        parts = content if isinstance(content, list) else [content]
        if not self._has_parts and all(isinstance(part, dict) and part.keys() == {"text"} for part in parts):
            return Content(said_as_json(content, ANSWER, self._remark))
        return Content.of(as_one_part(content) if self._has_parts else content, ANSWER, self._remark)

    def _assistant(self, turn: Turn, said: Content, *, is_item: bool = False) -> None:
        """Add an assistant turn. `is_item` marks a tool call that is logged separately from its answer."""
        message = Message(role="assistant", content=said.text)
        if reasoning := said.reasoning or self._reasoning:
            message["reasoning_content"] = reasoning
            self._reasoning = ""
        last = self.messages[-1] if self.messages else message
        if said.calls:
            calls = [self._call(as_object(call, "a tool call")) for call in said.calls]
            if (
                last is not message
                and last["role"] == "assistant"
                and (is_item or "tool_calls" in last)
                and not said.text
            ):
                self._unanswered += calls
                last.setdefault("tool_calls", []).extend(call for _, call in calls)
                return
            self._unanswered = calls
            message["tool_calls"] = [call for _, call in calls]
        elif not said.text.strip():
            raise RowError("empty", "the answer is empty")
        if not is_trained(turn):
            message["weight"] = 0
        else:
            for flag in flags_of(turn):
                self._remark(flag)
        self.messages.append(message)

    def _call(self, call: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        function = fields(as_object(call.get("function") or call, "a tool call"), PART_KEYS)
        if not (name := as_text(function.get("name"))):
            raise malformed("a tool call has no name")
        arguments = as_structure(function.get("arguments"), "a tool call's arguments")
        self._calls += 1
        converted = tool_call(self._calls, name, as_object(arguments or {}, "a tool call's arguments"))
        return fields(call, PART_KEYS).get("id"), converted

    def _tool_turn(self, has: dict[str, Any]) -> None:
        content = has.get("content")
        about = {"id": has.get("call_id"), "name": has.get("name")}
        parts = content.get("parts") if isinstance(content, dict) else content
        if (
            isinstance(parts, list)
            and parts
            and all(isinstance(p, dict) and kind_of_part(p) == "result" for p in parts)
        ):
            self._results(Content.of(parts, "a tool result", self._remark).results)
            return
        self._take_tagged_calls()
        is_tagged = self._has_tags and isinstance(content, str) and not _RESULT_TAGS.sub("", content)
        self._results(
            [about | {"result": each} for each in (_RESULT_TAGS.findall(has["content"]) if is_tagged else [content])]
        )

    def _take_tagged_calls(self) -> None:
        """Parse the last answer's <tool_call> tags into tool calls. This is done only when a tool result follows."""
        last = self.messages[-1] if self.messages else Message(role="user", content="")
        if last["role"] == "assistant" and "tool_calls" not in last and (tagged := _CALL_TAGS.findall(last["content"])):
            self._unanswered = [self._call(as_object(structure(call, "a tool call"), "a tool call")) for call in tagged]
            last.update(
                {"content": _CALL_TAGS.sub("", last["content"]), "tool_calls": [c for _, c in self._unanswered]}
            )
            self._has_tags = True

    def _results(self, results: list[dict[str, Any]]) -> None:
        """A result answers the call with its id, or else the first open call to its tool."""
        for result in results:
            given, name = result.get("id"), result.get("name")
            by_id = [(id_, call) for id_, call in self._unanswered if given and id_ == given]
            others = [
                (id_, call)
                for id_, call in self._unanswered
                if not (given and id_) and name in (None, "", call["function"]["name"])
            ]
            if not (matches := by_id or others):
                raise malformed("a tool result answers no tool call")
            self._unanswered.remove(matches[0])
            call = matches[0][1]
            text = self._result_text(result.get("result"))
            message = Message(role="tool", content=text, tool_call_id=call["id"], name=call["function"]["name"])
            # Most templates print no ids, so only their order ties results to calls.
            at = len(self.messages)
            while self.messages[at - 1].get("tool_call_id", "") > call["id"]:
                at -= 1
            self.messages.insert(at, message)

    def _result_text(self, result: Any) -> str:
        """A tool may return any JSON, so a result has parts only if they all look like parts."""
        parts = result if isinstance(result, list) and all(isinstance(part, dict) for part in result) else [{}]
        if parts and all(part.keys() == {"json"} for part in parts):
            return "".join(as_text(part["json"]) for part in parts)
        is_parts = set(map(kind_of_part, parts)) in ({"text"}, {"text", "media"})
        return text_of_content(result, "a tool result", self._remark) if is_parts or not parts else as_text(result)


def _without_role(turn: Turn) -> RowError:
    if roles := spelt_roles(turn):
        return malformed(f"a message has the unknown role {quoted(as_text(roles[0]), 40)}. Call it user or assistant")
    return malformed(f"a message has no role among its keys {quoted(', '.join(list(turn)[:10]), 200)}")
