"""A conversation as text and as ids, by the tokenizer's Jinja template, as transformers renders it."""

import json
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from data_prep.errors import UserError, require
from data_prep.tokenizer import Tokenizer

Message = Mapping[str, str]  # role and content
# transformers' own tags, which mark the assistant's text and print nothing
GENERATION_TAG = re.compile(r"(?<=\{%)([-\s]*)(end)?generation(?=[-\s]*%\})")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        require(tokenizer.chat_template, "This model has no chat template. Use generate, or a model tuned to chat.")
        self.tokenizer = tokenizer
        added = tokenizer.backend.get_added_tokens_decoder()
        self.control_ids = {token.content: index for index, token in added.items() if token.special}
        spellings = "|".join(map(re.escape, sorted(self.control_ids, key=len, reverse=True)))
        self.control = re.compile(f"({spellings or '(?!)'})")
        # A template comes with a downloaded model, so it runs in a sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime, **tokenizer.named}
        try:
            self.template = environment.from_string(GENERATION_TAG.sub(r"\1\2with", tokenizer.chat_template or ""))
        except TemplateError as error:
            raise UserError(f"The model's chat template is damaged ({error}). Restore it.") from error

    def render(self, messages: Sequence[Message], reply_follows: bool) -> str:
        try:
            return self.template.render(messages=messages, add_generation_prompt=reply_follows)
        except Exception as error:  # a template is a program, and can fail as Python does
            raise UserError(f"The model's chat template refuses this conversation: {error}") from error

    def encode(self, messages: Sequence[Message], reply_follows: bool) -> list[int]:
        """Only the template can write a control token: in a message, its spelling is ordinary text."""
        mark = uuid.uuid4().hex
        defused = [
            {**message, "content": self.control.sub(lambda found: mark.join(found[0]), message["content"])}
            for message in messages
        ]
        text = self.render(defused, reply_follows)
        if mark not in text:
            return self.tokenizer.backend.encode(text, add_special_tokens=False).ids
        ids = []
        for piece in self.control.split(text):
            is_control = piece in self.control_ids
            ids += (
                [self.control_ids[piece]]
                if is_control
                else self.tokenizer.encode_documents([piece.replace(mark, "")])[0]
            )
        return ids


def _refuse(message: Any) -> NoReturn:
    raise TemplateError(str(message))
