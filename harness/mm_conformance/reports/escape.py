"""Escapes text from users and models, so that no terminal, log or markdown page acts on it."""

import re

# Matches control characters, text-direction overrides, and what XML 1.0 or UTF-8 cannot hold.
_INVISIBLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufdd0-\ufdef\ufffe\uffff"
    + "".join(f"{chr(plane << 16 | 0xFFFE)}{chr(plane << 16 | 0xFFFF)}" for plane in range(1, 17))
    + "]"
)


def visible(text: str) -> str:
    r"""Replace each character that could disturb a display by its escape, such as `\x1b`.

    These are control characters, Unicode's line separators and text-direction overrides, and what
    XML or UTF-8 cannot hold. Tabs and line feeds are kept.
    """
    return _INVISIBLE.sub(lambda match: ascii(match.group())[1:-1], text)


def one_line(text: str) -> str:
    """Return the text on one line, with line feeds, tabs and control characters as escapes.

    Text-direction overrides, and characters that XML or UTF-8 cannot hold, are escaped too.
    """
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def log_safe(text: str) -> str:
    """Escape text so that no terminal and no GitHub Actions runner reads a command in it."""
    return re.sub(r"(?m)^(\s*)::", r"\1: :", visible(text)).replace("##[", "## [")


def code_span(text: str, *, in_table: bool = False) -> str:
    """Return text as inline markdown code, in which GitHub makes no links and no mentions."""
    content = one_line(text)
    if in_table:
        content = content.replace("|", "\\|")
    fence = "`" * (_longest_backtick_run(content) + 1)
    return f"{fence} {content} {fence}" if content.strip() else "` `"


def code_block(text: str, language: str = "text") -> str:
    """Return text as a markdown code block, with a fence that the text cannot close."""
    content = visible(text)
    fence = "`" * max(3, _longest_backtick_run(content) + 1)
    return f"{fence}{language}\n{content}\n{fence}"


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
