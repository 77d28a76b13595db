"""Run folders get shared, so the addresses in them lose their passwords and tokens."""

import re
from typing import Any

SECRETS = (
    (re.compile(r"(?<=://)([^\s/:]*:[^\s?]*|[^\s/?]*)@"), ""),  # ray://user:password@host, or token@host
    (re.compile(r"(?<![^\s='\"])[^\s/='\"]+@(?=[\w.-]+:\d+)"), ""),  # user:password@host:6379
    (re.compile(r"(://[^\s?#]*)[?#][^\s'\"]*"), r"\1"),  # https://host/photo.png?signature=...
)


def redacted(value: Any) -> Any:
    """Of text, or of the lists and dicts that hold it."""
    if isinstance(value, dict):
        return _redacted_dict(value)
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if isinstance(value, str):
        for secret, rest in SECRETS:
            value = secret.sub(rest, value)
    return value


def _redacted_dict(entries: dict[Any, Any]) -> dict[Any, Any]:
    """Keys that differed only in their secrets stay apart, since files are counted by them."""
    kept = {}
    for place, (key, item) in enumerate(entries.items(), 1):
        name = redacted(key)
        kept[f"{name} ({place})" if name in kept else name] = redacted(item)
    return kept
