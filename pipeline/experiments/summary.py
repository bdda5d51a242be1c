"""What a finished run says about itself."""

from collections.abc import Mapping
from typing import Any

from pipeline.console import duration, printable, short, table
from pipeline.model.config import ModelConfig
from pipeline.model.stock import OWN_TYPE, model_type


def scores(result: Mapping[str, Any]) -> dict[str, str]:
    return {
        "validation loss": f"{result['val_loss']:.4f}",
        **{f"  on {key[9:]}": f"{loss:.4f}" for key, loss in result.items() if key.startswith("val_loss/")},
        "perplexity": f"{result['val_perplexity']:.2f}",
        "bits per byte": f"{result['val_bits_per_byte']:.4f}",
    }


def closing_summary(result: Mapping[str, Any]) -> str:
    speed = f"{short(result['tokens_per_second'])} tokens/s, MFU {result['mfu']:.0%}"
    rows = scores(result) | {"training": f"{duration(result['seconds'])} at {speed}", "model": result["model"]}
    sample = "\n".join(f"  | {line}" for line in printable(result["sample"]).strip("\n").split("\n"))
    return f"\nSample\n{sample}\n\nResult\n{table(rows)}"


def model_card(name: str, config: ModelConfig, result: Mapping[str, Any]) -> str:
    """It names no path and quotes no text, so it is safe to upload."""
    trust = ", trust_remote_code=True" if model_type(config) == OWN_TYPE else ""
    facts = {
        "parameters": f"{result['parameters']:,}",
        "layers, width, context": f"{config.layers}, {config.width}, {config.context}",
        "training tokens": f"{result['tokens']:,}",
    } | {label: value for label, value in scores(result).items() if not label.startswith(" ")}
    lines = [
        *("---", "library_name: transformers", "pipeline_tag: text-generation", "tags: [gptpipe]", "---", ""),
        *(f"# {name}", "", "A language model trained with gptpipe.", "", "| | |", "|---|---|"),
        *(f"| {label} | {value} |" for label, value in facts.items()),
        *("", "```python", "from transformers import AutoModelForCausalLM, AutoTokenizer", ""),
        f"model = AutoModelForCausalLM.from_pretrained(folder{trust})",
        f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})",
        "```",
    ]
    return "\n".join(lines) + "\n"
