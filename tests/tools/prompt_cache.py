"""Counts the tokens of a request's prompt, and caches it by prefix as the vendors do."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

BYTES_PER_TOKEN = 3.5
IMAGE_TOKENS = 1600
TOOL_PREAMBLE_TOKENS = 350  # The hidden system prompt that explains tool calls to the model.
MIN_CACHED_TOKENS = 1024
LOOKBACK_BLOCKS = 20  # How far before a mark Anthropic looks for a cached prefix.
CACHE_STEP_TOKENS = 128  # Automatic caches hold multiples of this.
FIVE_MINUTES, ONE_HOUR = 300, 3600


@dataclass(frozen=True)
class Prefix:
    """A prompt from its start to the end of one block."""

    digest: bytes
    tokens: int
    ttl: int  # Seconds, from the block's `cache_control` mark. 0 if it has none.


@dataclass(frozen=True)
class CacheUse:
    """Token counts that do not overlap."""

    read: int = 0
    write: int = 0
    write_1h: int = 0


def tokens_in(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)


def as_blocks(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else [content] if content else []


def blocks(body: Json) -> Iterator[tuple[str, Any]]:
    """(Role, block) in the order that the model reads them, for any of the four protocols."""
    for key in ("tools", "system", "instructions", "systemInstruction"):
        for block in as_blocks(body.get(key)):
            yield key, block
    for message in as_blocks(body.get("messages") or body.get("input") or body.get("contents")):
        role, content = message.get("role", ""), message.get("content") or message.get("parts")
        for block in [*as_blocks(content or message), *as_blocks(content and message.get("tool_calls"))]:
            yield role, block


def is_image(block: Json) -> bool:
    is_inline = "data" in block and str(block.get("mimeType")).startswith("image/")
    return is_inline or block.get("type") in ("image", "input_image", "image_url")


def mark_ttl(mark: Any) -> int:
    if not isinstance(mark, dict):
        return 0
    return ONE_HOUR if mark.get("ttl") == "1h" else FIVE_MINUTES


class Block:
    """One block in a single spelling, with its marks taken out and each image replaced by a digest."""

    def __init__(self, value: Any) -> None:
        self.images = 0
        self.ttl = 0
        self.text = json.dumps(self.plain(value), ensure_ascii=False, separators=(",", ":"), sort_keys=True)

    def plain(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.plain(child) for child in value]
        if not isinstance(value, dict):
            return value
        self.ttl = max(self.ttl, mark_ttl(value.get("cache_control")))
        fields = {key: child for key, child in value.items() if key != "cache_control"}
        if is_image(fields):
            self.images += 1
            return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:12]
        if fields.get("type") == "tool_result":
            fields["content"] = as_blocks(fields.get("content"))
        return {key: self.plain(child) for key, child in fields.items()}


def prefixes(model: str, body: Json) -> list[Prefix]:
    """Every prefix of the prompt, shortest first. The last is the whole prompt."""
    digest, tokens = hashlib.sha256(model.encode()), TOOL_PREAMBLE_TOKENS if body.get("tools") else 0
    found = [Prefix(digest.digest(), tokens, 0)]
    for role, value in blocks(body):
        block = Block(value)
        digest.update(f"{role}:{block.text}".encode(errors="replace"))
        tokens += tokens_in(block.text) + block.images * IMAGE_TOKENS
        found.append(Prefix(digest.digest(), tokens, block.ttl))
    if ttl := mark_ttl(body.get("cache_control")):  # A mark on the request stands for one on its last block.
        found[-1] = Prefix(digest.digest(), tokens, ttl)
    return found


@dataclass
class Entry:
    ttl: int
    used_at: float
    is_lapsed: bool = False


class PromptCache:
    """Not thread-safe."""

    def __init__(self) -> None:
        self.entries: dict[bytes, Entry] = {}

    def lapse_all(self) -> None:
        """Each conversation's next request misses in full, even the start that it shares with others."""
        for entry in self.entries.values():
            entry.is_lapsed = True

    def use_marked(self, prompt: list[Prefix], now: float, is_lapsed: bool) -> CacheUse:
        """Anthropic's cache, which holds only the prefixes that end in a mark."""
        marks = [at for at, prefix in enumerate(prompt) if prefix.ttl and prefix.tokens >= MIN_CACHED_TOKENS]
        if not marks:
            return CacheUse()
        near = [prefix for at in marks for prefix in prompt[max(0, at - LOOKBACK_BLOCKS) : at + 1]]
        read = 0 if is_lapsed else self.read(near, now)
        marked = [prompt[at] for at in marks]
        self.entries.update((prefix.digest, Entry(prefix.ttl, now)) for prefix in marked)
        hour_end = max([read, *(prefix.tokens for prefix in marked if prefix.ttl == ONE_HOUR)])
        return CacheUse(read, write=marked[-1].tokens - hour_end, write_1h=hour_end - read)

    def use_automatic(self, prompt: list[Prefix], now: float, is_lapsed: bool) -> CacheUse:
        """OpenAI's and Gemini's cache, which holds every prefix."""
        long_enough = [prefix for prefix in prompt if prefix.tokens >= MIN_CACHED_TOKENS]
        if not long_enough:
            return CacheUse()
        read = 0 if is_lapsed else self.read(long_enough, now)
        self.entries.update((prefix.digest, Entry(FIVE_MINUTES, now)) for prefix in long_enough)
        read, end = (tokens - tokens % CACHE_STEP_TOKENS for tokens in (read, prompt[-1].tokens))
        return CacheUse(read, write=end - read)

    def read(self, candidates: list[Prefix], now: float) -> int:
        """The tokens in the longest candidate that is cached."""
        for prefix in sorted(candidates, key=lambda prefix: -prefix.tokens):
            entry = self.entries.get(prefix.digest)
            if entry and now - entry.used_at < entry.ttl:
                entry.used_at = now
                return 0 if entry.is_lapsed else prefix.tokens
        return 0
