"""A conversation's history, and the prompt that it makes."""

from collections.abc import Iterator

from data_prep.chat_template import ChatTemplate, Message
from data_prep.errors import require
from pipeline.generate.config import Decoding
from pipeline.generate.generator import Generator
from pipeline.generate.text import Completion, checked


class Conversation:
    """The generator's cache carries over from turn to turn, so each turn reads only what is new."""

    def __init__(self, generator: Generator, settings: Decoding, system: str | None) -> None:
        self.generator, self.settings = generator, settings
        self.template = ChatTemplate(generator.tokenizer)
        self.system: list[Message] = [] if system is None else [{"role": "system", "content": checked(system)}]
        self.history: list[Message] = []

    def reply(self, text: str) -> str:
        *_, completion = self.stream(text)
        return completion.text

    def stream(self, text: str) -> Iterator[Completion]:
        """The turn joins the history once its reply is whole."""
        turns, prompt = self._fitted([*self.history, {"role": "user", "content": checked(text)}])
        for completion in self.generator.stream(prompt, self.settings):
            yield completion
        self.history = [*turns, {"role": "assistant", "content": completion.text}]

    def _fitted(self, turns: list[Message]) -> tuple[list[Message], list[int]]:
        """The oldest exchanges go until there is room for a reply. The system prompt stays."""
        context = self.generator.reader.model.config.context
        room = context - min(self.settings.max_new_tokens, context // 2)
        while len(prompt := self.template.encode([*self.system, *turns], reply_follows=True)) > room and turns[1:]:
            turns = turns[2:]
        require(
            len(prompt) <= context,
            f"This message and the system prompt make {len(prompt)} tokens; the context is {context}. Shorten them.",
        )
        return turns, prompt
