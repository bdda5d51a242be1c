"""Tuning examples made from the built-in corpus: a docstring as the request, and its function as the reply."""

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path

from data_prep.inputs import InputFile

REQUEST_CHARS, CODE_CHARS = range(15, 100), range(60, 260)  # so that an example fits the context of size=tiny


def python_examples(file: InputFile) -> Iterator[tuple[int, dict[str, str]]]:
    """Rows that serve every stage. The rejected reply is the function broken off halfway."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(Path(file.location).read_bytes())
    except (SyntaxError, ValueError):  # the standard library's tests hold such files
        return
    tops = [node for top in tree.body for node in (top.body if isinstance(top, ast.ClassDef) else [top])]
    for function in (node for node in tops if isinstance(node, ast.FunctionDef) and len(node.body) > 1):
        request = " ".join((ast.get_docstring(function) or "").partition("\n\n")[0].split())
        if len(request) in REQUEST_CHARS and request.isprintable():
            function.body, function.decorator_list = function.body[1:], []
            if len(code := ast.unparse(function)) in CODE_CHARS:
                row = {"prompt": f"Write a Python function: {request}", "completion": code}
                yield function.lineno, row | {"chosen": code, "rejected": code[: len(code) // 2]}
