"""Messages for people. They go to stderr, so that stdout holds results alone."""

from data_prep.progress import say as say


def table(rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"  {label:<{width}}  {text}" for label, text in rows.items())


def printable(text: str) -> str:
    """A model's text without control characters, which a terminal would obey."""
    return "".join("\ufffd" if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f" else c for c in text)


def short(number: float) -> str:
    """Three digits and a suffix: 1.25M."""
    for suffix in ("", "k", "M", "B"):
        if number < 999.5:
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number:.3g}T"


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{whole:02d}"
