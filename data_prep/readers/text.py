"""A text file is one document, cut at line ends when it is long."""

from data_prep.inputs import BUFFER_BYTES, InputFile
from data_prep.records import NOT_UTF8, Reading, Records, refusal


def _piece_end(text: bytes, start: int, piece_bytes: int, at_end: bool) -> int:
    """The first line end past the piece's size, or a space where lines are very long; 0 if more text must be read."""
    earliest, latest = start + piece_bytes, start + 4 * piece_bytes
    if end := text.find(b"\n", earliest, latest) + 1:
        return end
    if len(text) >= latest:
        gaps = [gap for gap in (text.find(b" ", earliest), text.find(b"\n", latest) + 1) if gap > 0]
        if gaps:
            return min(gaps)
    return len(text) if at_end else 0


def read_text(file: InputFile, reading: Reading) -> Records:
    line, text = 1, b""
    with file.open() as stream:
        while True:
            block = stream.read(max(BUFFER_BYTES, len(text)))
            if block.endswith(b"\r") and stream.peek(1).startswith(b"\n"):
                block += stream.read(1)
            text += block.replace(b"\r\n", b"\n") if b"\r" in block else block
            start = 0
            while (end := _piece_end(text, start, reading.piece_bytes, at_end=not block)) > start:
                try:
                    yield line, text[start:end].decode()
                except UnicodeDecodeError as error:
                    yield line + text.count(b"\n", start, start + error.start), NOT_UTF8
                line += text.count(b"\n", start, end)
                start = end
            text = text[start:]
            if len(text) > reading.max_record_bytes:
                raise refusal(file, line, reading.too_large.problem)
            if not block:
                return
