"""A row of a tuning set as a conversation. Its layout is recognised from its fields."""

import ast
import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from data_prep.errors import UserError, require
from data_prep.records import match_name

Messages = list[dict[str, Any]]  # role and content; `weight` 0 marks a reply that is not to be learned

# The names under which each part is looked for. `instruction` leads, since a `prompt` beside it often holds the reply.
NAMES = {
    "system": ("system", "system_prompt"),
    "prompt": ("instruction", "prompt", "question", "query"),
    "input": ("input", "context"),
    "history": ("history",),
    "reply": ("output", "completion", "response", "answer"),
    "messages": ("messages", "conversations", "conversation"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
SIDES = ("chosen", "rejected")
ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant")
LISTED_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")  # as a CSV cell holds them
TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass(frozen=True)
class FieldNames:
    system: str | None
    prompt: str | None
    input: str | None
    reply: str | None
    messages: str | None
    chosen: str | None
    rejected: str | None


class Skip(Exception):
    """A row with nothing to learn. Its text follows a count in the summary."""


class Row:
    def __init__(self, record: Mapping[str, Any], mapped: FieldNames) -> None:
        self.record = record
        chosen = {part: name for part, name in asdict(mapped).items() if name is not None}
        for part, name in chosen.items():
            if part not in ("system", "input") and match_name(record, name) is None:
                raise UserError(f"there is no field '{name}' for data.fields.{part}. {self._found()}")
        taken = {name.casefold() for name in chosen.values()}
        self.parts: dict[str, Any] = {}
        for part, usual in NAMES.items():
            names = [chosen[part]] if part in chosen else [name for name in usual if name not in taken]
            if values := [record[found] for name in names if (found := match_name(record, name)) is not None]:
                self.parts[part] = next((value for value in values if not _is_blank(value)), None)
        if "prompt" in chosen and "messages" not in chosen:
            self.parts.pop("messages", None)

    def conversation(self) -> Messages:
        """For `instruct`: it ends with a reply."""
        messages = self._opening()
        if not self.parts.get("messages"):
            self._require_parts("reply" in self.parts or "messages" in self.parts, "prompt", "reply")
        if "reply" in self.parts and (not self.parts.get("messages") or messages[-1]["role"] != "assistant"):
            messages += _as_messages(self.parts["reply"], "assistant")
        while messages and messages[-1]["role"] != "assistant":
            messages.pop()
        if not reply_ends(messages):
            raise Skip("without a reply")
        return _checked(messages)

    def pair(self) -> tuple[Messages, Messages]:
        """Two conversations that differ in their last reply alone: the chosen one, then the rejected one."""
        self._require_parts({"chosen", "rejected"} <= self.parts.keys(), "prompt", "chosen", "rejected")
        sides = []
        for side in SIDES:
            messages = _as_messages(_transcript(self.parts[side]), "assistant")
            if messages[0]["role"] == "assistant":
                messages = _without_last_reply(self._opening()) + messages
            require(messages[-1]["role"] == "assistant", f"{side} does not end with a reply. Mend the row")
            sides.append(_checked(self._with_system(messages)))
        chosen, rejected = sides
        if chosen[-1]["content"].strip() == rejected[-1]["content"].strip():
            raise Skip("with two equal sides")
        if chosen[:-1] != rejected[:-1]:
            raise Skip("whose sides differ before the last reply")
        return chosen, rejected

    def prompt(self) -> Messages:
        """For `reinforce`: a reply is to follow it."""
        has_prompt = self.parts.keys() & {"prompt", "input", "messages"} or "chosen" not in self.parts
        messages = self._opening() if has_prompt else _as_messages(_transcript(self.parts["chosen"]), "assistant")
        return _checked(_without_last_reply(messages))

    def _opening(self) -> Messages:
        parts = self.parts
        if parts.get("messages"):
            return self._with_system(_as_messages(parts["messages"], None))
        # `input` alone is a prompt, but not beside text of an unknown name, which is more likely the instruction.
        has_prompt = parts.keys() & {"prompt", "messages"} or ("input" in parts and not self._has_other_text())
        self._require_parts(has_prompt, "prompt", "reply")
        messages = [message | {"weight": 0} for message in _as_messages(parts.get("prompt"), "user")]
        if extra := _text(parts.get("input")):
            asked = messages[-1]["content"]
            messages[-1]["content"] = f"{asked}\n\n{extra}" if asked else extra
        return self._with_system(_history(parts.get("history")) + messages)

    def _has_other_text(self) -> bool:
        texts = [value for value in self.record.values() if isinstance(value, str) and " " in value.strip()]
        return any(text not in self.parts.values() for text in texts)

    def _with_system(self, messages: Messages) -> Messages:
        system = _text(self.parts.get("system"))
        return [_message("system", system), *messages] if system and messages[0]["role"] != "system" else messages

    def _require_parts(self, condition: object, *parts: str) -> None:
        if not condition:
            mapping = " ".join(f"data.fields.{part}=NAME" for part in parts)
            raise UserError(f"the row is in no known layout. {self._found()}. Name the columns with {mapping}")

    def _found(self) -> str:
        return f"Fields found: {', '.join(str(name)[:40] for name in list(self.record)[:20]) or 'none'}"


def reply_ends(messages: Messages) -> list[int]:
    """The length of the conversation after each reply that is to be learned. An opening greeting is none."""
    return [end for end, each in enumerate(messages[1:], 2) if each["role"] == "assistant" and each["weight"]]


def _is_blank(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    empty = not (value.strip() if isinstance(value, str) else value) if isinstance(value, str | list) else False
    return empty or value is None or (isinstance(value, float) and math.isnan(value))


def _text(value: Any) -> str:
    if _is_blank(value):
        return ""
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)
    require(isinstance(value, str | int | float), f"a {type(value).__name__} stands where text should. Mend the row")
    return value if isinstance(value, str) else json.dumps(value)


def _message(role: str, content: Any, weight: Any = None) -> dict[str, Any]:
    return {"role": role, "content": _text(content), "weight": int(weight != 0)}


def _parsed(text: str) -> Any:
    """A list in a cell, as JSON or as Python prints it; None for other text."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _as_messages(value: Any, role: str | None) -> Messages:
    """Text is one message of `role`."""
    if isinstance(value, str) and (role is None or LISTED_MESSAGES.match(value)):
        parsed = _parsed(value)
        entries = parsed if isinstance(parsed, list) else [parsed]
        # A reply may itself be JSON with a key such as `content`.
        value = parsed if role is None or all(map(_speaker, entries)) else value
    if role is not None and (_is_blank(value) or not isinstance(value, list | dict)):
        return [_message(role, value)]
    messages = []
    for entry in value if isinstance(value, list) and value else [value]:
        speaker = _speaker(entry)
        require(speaker, "a message needs `role` and `content`, or `from` and `value`. Mend the row")
        require(speaker in ROLES, f"the role '{speaker[:40]}' is unknown. Use system, user or assistant")
        require(_is_blank(entry.get("tool_calls")), "tool calls are not supported. Write them as the reply's text")
        content = entry["value"] if entry.get("content") is None and "value" in entry else entry["content"]
        messages.append(_message(ROLES[speaker], content, entry.get("weight")))
    return messages


def _speaker(entry: Any) -> str:
    if not isinstance(entry, dict) or not entry.keys() & {"content", "value"}:
        return ""
    return str(entry.get("role") or entry.get("from") or "").strip().lower()


def _history(value: Any) -> Messages:
    """Alpaca's earlier turns, as [prompt, reply] pairs."""
    pairs = _parsed(value) if isinstance(value, str) else value or []
    require(
        isinstance(pairs, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs),
        "history must be a list of [prompt, reply] pairs. Mend the row",
    )
    return [_message(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)]


def _transcript(value: Any) -> Any:
    """The messages of a dialogue written as in Anthropic's HH-RLHF; any other value as it is."""
    if not (isinstance(value, str) and value.startswith("\n\nHuman:")):
        return value
    pieces = TRANSCRIPT_TURN.split(value)[1:]
    return [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]


def _without_last_reply(messages: Messages) -> Messages:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _checked(messages: Messages) -> Messages:
    if any(message["role"] == "assistant" and not message["content"] for message in messages):
        raise Skip("with an empty reply")
    if not any(message["role"] == "user" and message["content"] for message in messages):
        raise Skip("with an empty prompt")
    return messages
