"""A trained model in Python, with neither Lightning nor Hydra.

from pipeline.api import load

model = load("my-run")
print(model.generate("Once upon a time"), model.score("Some text.").perplexity)
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, overload

import yaml

from data_prep.errors import require
from pipeline.config import convert
from pipeline.evaluate.documents import encoded
from pipeline.evaluate.perplexity import Perplexity, Windows, document_losses, summarize
from pipeline.evaluate.scorer import Scorer
from pipeline.experiments.models import find_model
from pipeline.experiments.serving import load_generator
from pipeline.generate.config import Decoding, DeviceConfig
from pipeline.generate.conversation import Conversation
from pipeline.generate.generator import Generator
from pipeline.generate.text import Completion, pieces

CONF = Path(__file__).parents[1] / "conf"


def _defaults(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / f"{name}.yaml").read_bytes())


def load(model: str | Path, root: str | Path = ".", **hardware: Any) -> "Model":
    """A run under `root`, NAME@STEP, a folder or a Hub id. `hardware` takes accelerator, precision and compile."""
    device = convert(DeviceConfig, _defaults("inference")["hardware"] | hardware)
    return Model(load_generator(find_model(str(model), Path(root).expanduser()), device))


class Model:
    """`settings` are the keys of conf/decoding.yaml, such as max_new_tokens, temperature, stop and seed.

    A model has one cache, so only one thread may use it at a time.
    """

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._decoding = _defaults("decoding")
        self._batch_size: int = _defaults("generate")["batch_size"]
        self.tokenizer = generator.tokenizer
        self.config = generator.reader.model.config

    @overload
    def generate(self, prompt: str = "", **settings: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str], **settings: Any) -> list[str]: ...
    def generate(self, prompt: str | list[str] = "", **settings: Any) -> str | list[str]:
        """The text that follows a prompt, or each prompt of a list."""
        texts = [each.text for each in self.complete([prompt] if isinstance(prompt, str) else prompt, **settings)]
        return texts[0] if isinstance(prompt, str) else texts

    def complete(self, prompts: list[str], batch_size: int | None = None, **settings: Any) -> list[Completion]:
        """As `generate`, with each text's token ids and the reason why it ended."""
        require(not isinstance(prompts, str), "complete takes a list of prompts. For one, use generate.")
        ids = list(map(self._generator.encode, prompts))
        return self._generator.complete(ids, self._settings(settings), batch_size or self._batch_size)

    def stream(self, prompt: str = "", **settings: Any) -> Iterator[str]:
        """Pieces of text as they are made; joined, they are what `generate` gives."""
        stream = self._generator.stream(self._generator.encode(prompt), self._settings(settings))
        return (piece for piece, _ in pieces(stream) if piece)

    def chat(self, system: str | None = None, **settings: Any) -> Conversation:
        """A conversation, whose `reply(text)` answers and remembers."""
        return Conversation(self._generator, self._settings(settings), system)

    def score(self, text: str | Iterable[str], context: int | None = None, stride: int | None = None) -> Perplexity:
        """Loss, perplexity and bits per byte of a document or of several, as `gptpipe evaluate` gives them."""
        documents = encoded([text] if isinstance(text, str) else text, self.tokenizer)
        windows = Windows.within(self.config.context, context, stride)
        return summarize([document_losses(Scorer(self._generator.reader.model), documents, windows)])

    def _settings(self, settings: dict[str, Any]) -> Decoding:
        return convert(Decoding, self._decoding | settings)
