"""What a request adds to plain decoding: passages before the prompt, and a grammar for the text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from data_prep.errors import require
from pipeline.generate.config import Request
from pipeline.generate.passages import Passage, cut
from pipeline.generate.text import Completion, checked

if TYPE_CHECKING:
    from pipeline.generate.generator import Generator

SHORTEST_EXCERPT = 30  # characters


@dataclass(frozen=True)
class Grounded:
    ids: list[int]
    passages: list[Passage]  # those that the ids hold, the best first


def quoted(passages: Sequence[Passage]) -> str:
    """The best comes last, next to the prompt."""
    return "".join(f"{passage.text}\n\n" for passage in reversed(passages))


class Guide:
    """Needs no model, so a bad schema or source is refused before weights are read."""

    def __init__(self, request: Request, root: Path) -> None:
        self.request, self.grammar, self.index = request, None, None
        if request.has_form:
            from pipeline.generate.grammar import choices_grammar, schema_grammar

            self.grammar = schema_grammar(request.schema) if request.schema else choices_grammar(request.choices)
        if request.documents:
            from pipeline.generate.index import Index

            self.index = Index(request, root)

    def prompt(self, generator: "Generator", text: str, query: str) -> Grounded:
        room = self.request.prompt_room(generator.reader.model.config.context)
        return self.grounded(query, room, lambda passages: generator.encode(text, quoted(passages)))

    def grounded(self, query: str, room: int, encode: Callable[[list[Passage]], list[int]]) -> Grounded:
        """With as many of the best passages as `room` tokens hold, or else with a part of the best."""
        fitted = Grounded(encode([]), [])
        if self.index is None:
            return fitted
        require(query.strip(), "documents= needs a prompt, by which to find passages.")
        found = self.index.search(checked(query), self.request.passages)
        for count in range(1, len(found) + 1):
            if len(ids := encode(found[:count])) > room:
                break
            fitted = Grounded(ids, found[:count])
        if found and not fitted.passages:
            for excerpt in _excerpts(found[0], query):
                if len(ids := encode([excerpt])) <= room:
                    return Grounded(ids, [excerpt])
        return fitted

    def complete(
        self,
        generator: "Generator",
        prompts: Sequence[Grounded],
        batch_size: int,
        report: Callable[[int], None] = lambda done: None,
    ) -> list[Completion]:
        made = generator.complete([each.ids for each in prompts], self.request, batch_size, report, self.grammar)
        return [replace(each, passages=prompt.passages) for each, prompt in zip(made, prompts, strict=True)]

    def stream(self, generator: "Generator", prompt: Grounded) -> Iterator[Completion]:
        for completion in generator.stream(prompt.ids, self.request, self.grammar):
            yield replace(completion, passages=prompt.passages)


def _excerpts(passage: Passage, query: str) -> Iterator[Passage]:
    """Ever shorter parts, each the one that holds most of the query."""
    from pipeline.generate.index import key_words, words_of

    wanted, size = set(key_words(query)), len(passage.text)
    while (size := size * 3 // 4) >= SHORTEST_EXCERPT:
        parts = (text for _, text in cut(passage.text, size))
        yield replace(passage, text=max(parts, key=lambda text: len(wanted.intersection(words_of(text)))))
