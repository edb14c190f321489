"""Finds the names that the harness's own sentences put between backticks, to show them as code."""

import html
import re

# A quotation is matched too, and then passed over, since its backticks are a model's or a user's.
_QUOTATION_OR_CODE = re.compile(
    r"""(?<!\w)(['"])(?:(?!\1)[^\\\n]|\\.)*\1(?!\w)|(?<![\w`])`([^`\n]+)`(?![\w`])"""
)


def code_apart(text: str) -> list[str]:
    """Split a sentence into plain text and code, which take turns and begin with plain text."""
    parts, start = list[str](), 0
    for match in _QUOTATION_OR_CODE.finditer(text):
        if match[2]:
            parts += text[start : match.start()], match[2]
            start = match.end()
    return [*parts, text[start:]]


def as_html(text: str) -> str:
    """Escape a sentence for HTML, with a `code` element in place of each pair of backticks."""
    parts = map(html.escape, code_apart(text))
    return "".join(f"<code>{part}</code>" if n % 2 else part for n, part in enumerate(parts))
