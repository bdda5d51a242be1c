"""Conversations as ids: each reply after exactly the ids that `chat` would give the model before it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from data_prep.chat_template import ChatTemplate, Message
from data_prep.tokenizer import Tokenizer

# It adds no token, whose embedding LoRA could not train. A base model knows its end-of-text id, so it learns to stop.
PLAIN_TEMPLATE = (
    "{{ bos_token or eos_token }}"
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + '\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant\\n' }}{% endif %}"
)


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]  # the targets

    @property
    def inputs(self) -> list[int]:
        return (self.prompt + self.reply)[:-1]


class Item(NamedTuple):
    """Turns laid out in one stretch of a row."""

    tokens: np.ndarray  # for each slot: its id and its position
    targets: np.ndarray  # for each target: the slot that predicts it, its id, and the number of its turn


class TurnEncoder:
    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        self.template = ChatTemplate(tokenizer)
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
        closing = self.template.control.search(self.template.render(probe, False).rpartition("\ue000")[2])
        self.turn_end = self.template.control_ids[closing[0]] if closing else tokenizer.end_id
        self.end_ids = {*end_ids, self.turn_end}

    def last_turn(self, messages: Sequence[Message]) -> Turn:
        """Its reply ends with its stop token, and with nothing that the template prints after that."""
        prompt, whole = self.template.encode(messages[:-1], True), self.template.encode(messages, False)
        if whole[: len(prompt)] == prompt:
            reply = whole[len(prompt) :]
        else:  # the reply's first token has merged with the prompt's last, or the template writes them differently
            reply = self.template.tokenizer.encode_documents([messages[-1]["content"]])[0]
        stop = next((index for index, token in enumerate(reply) if token in self.end_ids), None)
        return Turn(prompt, [*reply, self.turn_end] if stop is None else reply[: stop + 1])

    def to_score(self, messages: Sequence[Message]) -> Turn:
        """Its one target marks the token that a reward model reads: as in transformers, the last but for padding."""
        tokenizer, ids = self.template.tokenizer, self.template.encode(messages, False)
        padding = tokenizer.backend.token_to_id(tokenizer.named.get("pad_token", ""))
        while ids[-1] == padding:
            ids.pop()
        return Turn(ids, [tokenizer.end_id])


def shared_start(one: Sequence[int], other: Sequence[int]) -> int:
    unequal = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unequal, min(len(one), len(other)))


def lay_out_turns(turns: Sequence[Turn], branch: bool) -> Item:
    """A turn reuses the slots of the start that it shares with the one before; `pipeline.model.positions` has the rule.

    Without `branch`, it does so only if it continues the whole of it.
    """
    tokens: list[tuple[int, int]] = []
    targets: list[tuple[int, int, int]] = []
    path: list[int] = []  # the slots of the latest sequence
    for number, turn in enumerate(turns):
        inputs = turn.inputs
        shared = shared_start(inputs, [tokens[slot][0] for slot in path])
        if shared < len(inputs):
            shared = shared if branch or shared == len(path) else 0
            path[shared:] = range(len(tokens), len(tokens) + len(inputs) - shared)
            tokens += zip(inputs[shared:], range(shared, len(inputs)), strict=True)
        targets += ((path[place], token, number) for place, token in enumerate(turn.reply, len(turn.prompt) - 1))
    return Item(np.array(tokens, np.int32), np.array(targets, np.int32))
