"""From the data and tokenizer keys to a corpus: what exists is reused, and what is missing is made."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_prep import hub
from data_prep.artifacts import Store, digest_of
from data_prep.config import DataConfig, TokenizerConfig
from data_prep.errors import require
from data_prep.files import typed_path
from data_prep.inputs import InputFile
from data_prep.mixtures import separated
from data_prep.progress import say
from data_prep.records import Reading
from data_prep.sampling import training_sample
from data_prep.sharding import Inputs, ShardBuilder
from data_prep.shards import Corpus, ShardSet, is_shard_folder
from data_prep.sources import Source, resolve, short_name
from data_prep.splitting import held_out_tokens
from data_prep.tokenizer import Tokenizer

MIN_AUTO_TOKENS = 1 << 20
FETCHED_BYTES_PER_TOKEN = 10  # of text; twice the usual, so that cleaning and odd packing leave enough


def prepare(data: DataConfig, tokenizer: TokenizerConfig, root: Path, needed_tokens: int) -> Corpus:
    """`needed_tokens` is the run's budget, which bounds a Hub corpus under data.max_tokens=auto."""
    tokenizer_folder, sets = _plan(data, tokenizer, root, needed_tokens)
    folders = [each.path if isinstance(each, ShardSet) else each.obtain() for each in sets]
    return Corpus.open(separated(Corpus.open(folders).sets, root), tokenizer_folder)


def prepare_part(
    data: DataConfig, tokenizer: TokenizerConfig, root: Path, needed_tokens: int, part: int, parts: int
) -> None:
    """One task of a SLURM array. `prepare` then finishes, with the shards that it would have made alone."""
    for each in _plan(data, tokenizer, root, needed_tokens)[1]:
        if isinstance(each, ShardBuilder):
            each.run_part(part, parts)


def fetch(data: DataConfig, tokenizer: TokenizerConfig, root: Path, needed_tokens: int) -> None:
    """Makes later calls work with HF_HUB_OFFLINE=1. A tokenizer's sample spans a Hub corpus, so it trains here."""
    if tokenizer.reuse:
        Tokenizer.load(tokenizer.reuse)
    inputs = [each for each in _gather(data, root, needed_tokens) if isinstance(each, Inputs)]
    if not any(file.is_remote for each in inputs for file in each.files + each.validation + each.evaluation):
        return
    for each in _plan(data, tokenizer, root, needed_tokens)[1]:
        if isinstance(each, ShardBuilder) and not each.store.find(each.digest):
            room = (each.inputs.max_tokens or math.inf) * FETCHED_BYTES_PER_TOKEN
            needed = [*each.inputs.validation, *each.inputs.evaluation]
            for file in each.inputs.files:
                if room > 0:
                    needed.append(file)
                room -= file.likely_text_bytes
            for file in needed:
                if file.is_remote:
                    say(f"Downloading {file.location}")
                    hub.download(file.location)


def _plan(
    data: DataConfig, config: TokenizerConfig, root: Path, needed_tokens: int
) -> tuple[Path, list[ShardSet | ShardBuilder]]:
    gathered = _gather(data, root, needed_tokens)
    reused = Tokenizer.load(config.reuse) if config.reuse else None
    if prepared := [each for each in gathered if isinstance(each, ShardSet)]:
        folder = prepared[0].tokenizer
        require(
            reused is None or reused.digest == prepared[0].manifest["tokenizer"],
            f"{prepared[0].path} was made with another tokenizer than {config.reuse}. Name its text as the source.",
        )
    elif reused:
        folder = _keep_tokenizer(reused, Path(str(config.reuse)).absolute().name, root)
    else:
        folder = _train_tokenizer([each for each in gathered if isinstance(each, Inputs)], config, root)
    tokenizer = reused or Tokenizer.load(folder)
    return folder, [each if isinstance(each, ShardSet) else ShardBuilder(each, folder, tokenizer) for each in gathered]


def _gather(data: DataConfig, root: Path, needed_tokens: int) -> list[ShardSet | Inputs]:
    """One entry for each weighted source, or one for all."""

    def sources(names: Sequence[str]) -> list[Source]:
        return [resolve(name, data.python_bytes, root / "artifacts" / "listings") for name in names]

    def files(found: Sequence[Source]) -> tuple[InputFile, ...]:
        return tuple(file for source in found for file in source.files)

    evaluation = files(sources(data.clean.overlap))
    groups = [(data.source, data.validation)]
    if data.weights:
        groups = [((name,), data.validation[n : n + 1]) for n, name in enumerate(data.source)]
    gathered: list[ShardSet | Inputs] = []
    for names, validation in groups:
        if any(is_shard_folder(typed_path(name)) for name in names):
            require(len(names) == 1, "A shard folder cannot be joined to other sources. Mix them with data.weights.")
            require(not validation, f"{names[0]} is already split. Leave out data.validation, or name its text.")
            gathered.append(ShardSet.open(typed_path(names[0])))
            continue
        found = sources(names)
        cap = data.max_tokens
        if cap == "auto":
            cap = _auto_cap(needed_tokens) if any(file.is_remote for file in files(found)) else None
        name = "+".join(source.name for source in found)[:48]
        gathered.append(
            Inputs(name, ", ".join(names), files(found), files(sources(validation)), evaluation, cap, data, root)
        )
    return gathered


def _auto_cap(needed_tokens: int) -> int:
    """Rounded up to three binary digits, so that similar budgets share their shards. No weight changes it."""
    tokens = max(int(1.02 * needed_tokens) + 3 * held_out_tokens(needed_tokens), MIN_AUTO_TOKENS)
    step = 1 << tokens.bit_length() - 3
    return math.ceil(tokens / step) * step


def _keep_tokenizer(tokenizer: Tokenizer, name: str, root: Path) -> Path:
    def build(folder: Path) -> dict[str, Any]:
        tokenizer.save(folder)
        return {"vocab_size": tokenizer.vocab_size}

    digest = digest_of([tokenizer.digest, tokenizer.named, tokenizer.chat_template])
    return Store(root, "tokenizers").obtain(short_name(name), digest, build)


def _train_tokenizer(inputs: Sequence[Inputs], config: TokenizerConfig, root: Path) -> Path:
    """Each set has an equal share of the sample, so that a new weight changes nothing here."""
    budget = config.vocab_size * config.sample_bytes_per_entry // len(inputs)
    validation = [file for each in inputs for file in each.validation]
    recipe = {"vocab_size": config.vocab_size, "sample_bytes": budget, "inputs": [each.recipe for each in inputs]}

    def build(folder: Path) -> dict[str, Any]:
        sample = [
            text
            for each in inputs
            for text in training_sample(each.files, validation, Reading.of(each.data), each.cleaner, budget)
        ]
        say(f"Training a tokenizer of {config.vocab_size:,} entries on {sum(map(len, sample)) / 1e6:.1f} MB of text")
        tokenizer = Tokenizer.train(sample, config.vocab_size)
        if tokenizer.vocab_size < config.vocab_size:
            say(f"The text fills only {tokenizer.vocab_size:,} entries")
        tokenizer.save(folder)
        return {"vocab_size": tokenizer.vocab_size, "recipe": recipe}

    return Store(root, "tokenizers").obtain(inputs[0].name, digest_of(recipe), build)
