"""Bills model-stub's requests as a vendor would. It shares no code with Remuda, whose ledger it checks."""

from __future__ import annotations

import math
import random
import re
import threading
import time
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from prompt_cache import Json, PromptCache, prefixes


class Rates(NamedTuple):
    """Dollars per million tokens, which is also micro-dollars per token."""

    input: float
    output: float
    cache_read: float
    cache_write: float = 0  # 0: a write is ordinary input.


PRICES = {
    "claude-haiku-4-5": Rates(1, 5, 0.1, 1.25),
    "claude-haiku-5-5": Rates(0.1, 0.5, 0.01, 0.125),
    "claude-opus-5-5": Rates(4, 20, 0.2, 5),
    "claude-opus-5-6": Rates(4, 20, 0.2, 5),
    "claude-sonnet-4-5": Rates(3, 15, 0.3, 3.75),
    "claude-sonnet-5-5": Rates(2, 10, 0.1, 2.5),
    "claude-sonnet-5-6": Rates(2, 10, 0.1, 2.5),
    "gemini-2.5-flash": Rates(0.3, 2.5, 0.03),
    "gemini-2.5-flash-lite": Rates(0.1, 0.4, 0.01),
    "gemini-3-flash-preview": Rates(0.5, 3, 0.05),
    "gemini-3.1-flash-lite": Rates(0.25, 1.5, 0.025),
    "gemini-3.1-pro-preview": Rates(2, 12, 0.2),
    "gemini-3.1-pro-preview-customtools": Rates(2, 12, 0.2),
    "gemini-3.5-flash": Rates(1.5, 9, 0.15),
    "gemini-3.5-flash-lite": Rates(0.3, 2.5, 0.03),
    "gemini-3.8-flash": Rates(1.5, 7.5, 0.15),
    "gpt-4.1": Rates(2, 8, 0.5),
    "gpt-5": Rates(1.25, 10, 0.125),
    "gpt-5-mini": Rates(0.25, 2, 0.025),
    "gpt-5-nano": Rates(0.05, 0.4, 0.005),
    "gpt-5-pro": Rates(15, 120, 15),
    "gpt-5.4": Rates(2.5, 15, 0.25),
    "gpt-5.4-mini": Rates(0.75, 4.5, 0.075),
    "gpt-5.4-nano": Rates(0.2, 1.25, 0.02),
    "gpt-5.5": Rates(5, 30, 0.5),
    "gpt-6.3-astra": Rates(8, 40, 0.4, 10),
}
# The rates for the whole of a request whose input, cached or not, passes so many tokens.
LONG_CONTEXT = {
    "claude-haiku-5-5": (100_000, Rates(0.5, 2.5, 0.05, 0.625)),
    "gemini-3.1-pro-preview": (200_000, Rates(4, 18, 0.4)),
    "gemini-3.1-pro-preview-customtools": (200_000, Rates(4, 18, 0.4)),
    "gpt-5.4": (272_000, Rates(5, 22.5, 0.5)),
    "gpt-5.5": (272_000, Rates(10, 45, 1)),
    "gpt-6.3-astra": (272_000, Rates(16, 60, 0.8, 20)),
}
DATE_SUFFIX = re.compile(r"-(20\d{6}|20\d\d-\d\d-\d\d|\d\d-20\d\d)$")
DATES = {"anthropic": "-20260115", "openai": "-2026-01-15", "gemini": "-01-2026"}

MEDIAN_OUTPUT_TOKENS = 350
LONG_OUTPUT_TOKENS = (2000, 20_000)
SEARCHES_PER_REQUEST = 2
SEARCH_RESULT_TOKENS = 3000  # Anthropic bills a search's results as input.
SEARCH_MICROS = 10_000
GEMINI_QUERY_MICROS = 14_000
GEMINI_2_GROUNDING_MICROS = 35_000  # For the request, however many queries it makes.


class Refusal(Exception):
    """A request that the vendor turns down, free of charge. `kind` is as in [[status: KIND]]."""

    def __init__(self, kind: str, message: str = "") -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message


@dataclass(frozen=True)
class Settings:
    key: str = ""
    seed: int = 0
    long_replies: float = 0.0
    lapse: float = 0.0
    lapse_after: int = -1
    rename: bool = False
    latency: float = 0.0
    log: bool = True

    @classmethod
    def parse(cls, given: Json) -> Settings:
        """Null stands for the default. Raises ValueError, so that a misspelt setting fails its test."""
        types = {setting.name: type(setting.default) for setting in fields(cls)}
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if name not in types:
                raise ValueError(f"unknown setting {name}")
            if type(value) not in ((int, float) if types[name] is float else (types[name],)):
                raise ValueError(f"{name} must be of type {types[name].__name__}")
        return cls(**given)


@dataclass
class Usage:
    """What a reply reports. The four input counts do not overlap."""

    input: int
    cache_read: int
    output: int
    cache_write: int = 0
    cache_write_1h: int = 0
    searches: int = 0
    reasoning: int = 0  # The hidden part of `output`.
    search_results: int = 0  # The part of `input` that is unknown when the reply starts.
    tier: Json = field(default_factory=dict)  # The request's pricing options, to be echoed.

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write + self.cache_write_1h


@dataclass(frozen=True)
class Request:
    vendor: str
    path: str
    model: str
    body: Json


@dataclass
class Charge:
    """One line of the bill."""

    model: str
    path: str
    usd_micros: float
    usage: Usage
    limit: int | None
    cut: bool
    abandoned: bool = False
    in_flight: bool = True

    def settle(self, abandoned: bool) -> None:
        """Ends the request. Only the first call counts."""
        if self.in_flight:
            self.abandoned = abandoned
            self.in_flight = False

    def to_json(self) -> Json:
        counts = ("input", "cache_read", "cache_write", "cache_write_1h", "output", "searches")
        usage = asdict(self.usage)
        return {
            "model": self.model,
            "path": self.path,
            "usd_micros": self.usd_micros,
            **{name: usage[name] for name in counts},
            "limit": self.limit,
            "cut": self.cut,
            "abandoned": self.abandoned,
        }


def undated(model: str) -> str:
    return DATE_SUFFIX.sub("", model)


def rates_for(model: str, prompt_tokens: int) -> Rates:
    if model in LONG_CONTEXT and prompt_tokens > LONG_CONTEXT[model][0]:
        return LONG_CONTEXT[model][1]
    return PRICES[model]


def output_limit(request: Request) -> int | None:
    """Reads only the fields that the request's own protocol has."""
    body = request.body
    limit: Any
    if request.vendor == "gemini":
        limit = (body.get("generationConfig") or {}).get("maxOutputTokens")
    elif request.vendor == "anthropic":
        limit = body.get("max_tokens")
    elif request.path.endswith("/responses"):
        limit = body.get("max_output_tokens")
    else:
        limit = body.get("max_completion_tokens")
        limit = body.get("max_tokens") if limit is None else limit
    if limit is None:
        return None
    if type(limit) is not int or limit < 1:
        raise Refusal("400", "The limit on output tokens must be an integer of at least 1.")
    budget = (body.get("thinking") or {}).get("budget_tokens") or 0
    if request.vendor == "anthropic" and limit <= budget:
        raise Refusal("400", "`max_tokens` must be greater than `thinking.budget_tokens`.")
    return limit


def tier_of(request: Request) -> tuple[float, Json]:
    """The multiplier of the token rates, and the fields in which the reply names it."""
    if request.vendor == "anthropic":
        speed = request.body.get("speed") or "standard"
        geo = request.body.get("inference_geo") or "global"
        multiplier = (2 if speed == "fast" else 1) * (1.1 if geo == "us" else 1)
        return multiplier, {"service_tier": "standard", "speed": speed, "inference_geo": geo}
    if request.vendor == "gemini":
        return 1, {}
    tier = request.body.get("service_tier")
    if tier in ("priority", "fast"):
        return 2.5 if undated(request.model) == "gpt-5.5" else 2, {"service_tier": tier}
    return (0.5, {"service_tier": tier}) if tier == "flex" else (1, {"service_tier": "default"})


def searches_of(request: Request, is_asked: bool) -> tuple[int, int]:
    """How many web searches the request makes, and their fee in micro-dollars."""
    tools = request.body.get("tools") or []
    if request.vendor == "gemini":
        if not any("googleSearch" in tool or "google_search" in tool for tool in tools):
            return 0, 0
        if request.model.startswith("gemini-2"):
            return SEARCHES_PER_REQUEST, GEMINI_2_GROUNDING_MICROS
        return SEARCHES_PER_REQUEST, SEARCHES_PER_REQUEST * GEMINI_QUERY_MICROS
    tool = next((tool for tool in tools if str(tool.get("type")).startswith("web_search")), None)
    if tool is None:
        return 0, 0
    if request.vendor == "anthropic":
        wanted, allowed = SEARCHES_PER_REQUEST, tool.get("max_uses")
    else:
        wanted = int(is_asked and request.path.endswith("/responses"))
        allowed = request.body.get("max_tool_calls")
    count = wanted if allowed is None else max(0, min(wanted, allowed))
    return count, count * SEARCH_MICROS


def token_micros(model: str, usage: Usage) -> float:
    rates = rates_for(model, usage.prompt)
    return float(
        usage.input * rates.input
        + usage.cache_read * rates.cache_read
        + usage.cache_write * rates.cache_write
        + usage.cache_write_1h * rates.input * 2
        + usage.output * rates.output
    )


class Account:
    """The bill and the caches since the last POST /stub/vendor. Shared by the server's threads."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lock = threading.Lock()
        self.random = random.Random(settings.seed)
        self.cache = PromptCache()
        self.charges: list[Charge] = []
        self.unauthorized = 0

    def check(self, request: Request, keys: set[str]) -> None:
        """Raises the vendor's Refusal, if any. `keys` are all the credentials that the request carries."""
        if self.settings.key and keys != {self.settings.key}:
            with self.lock:
                self.unauthorized += 1
            raise Refusal("401")
        if undated(request.model) not in PRICES:
            raise Refusal("404")
        output_limit(request)

    def reply_name(self, request: Request) -> str:
        if self.settings.rename and not DATE_SUFFIX.search(request.model):
            return request.model + DATES[request.vendor]
        return request.model

    def accept(self, request: Request, visible: int, output: int | None, search: bool) -> Charge:
        """Bills a checked request in full. The scripted reply shows `visible` tokens.

        `output` and `search` are the directives of those names.
        """
        model, limit = undated(request.model), output_limit(request)
        prompt = prefixes(model, request.body)
        multiplier, tier = tier_of(request)
        searches, search_fee = searches_of(request, search)
        results = searches * SEARCH_RESULT_TOKENS if request.vendor == "anthropic" else 0
        with self.lock:
            if len(self.charges) == self.settings.lapse_after:
                self.cache.lapse_all()
            use = self.cache.use_marked if request.vendor == "anthropic" else self.cache.use_automatic
            cached = use(prompt, time.monotonic(), self.random.random() < self.settings.lapse)
            write = cached.write if PRICES[model].cache_write else 0
            wanted = max(visible, self.random_output()) if output is None else output
            billed = min(wanted, limit or wanted)
            usage = Usage(
                input=prompt[-1].tokens - cached.read - write - cached.write_1h + results,
                cache_read=cached.read,
                cache_write=write,
                cache_write_1h=cached.write_1h,
                output=billed,
                searches=searches,
                reasoning=max(0, billed - visible),
                search_results=results,
                tier=tier,
            )
            micros = token_micros(model, usage) * multiplier + search_fee
            charge = Charge(request.model, request.path, micros, usage, limit, cut=billed < wanted)
            self.charges.append(charge)
        return charge

    def random_output(self) -> int:
        if self.random.random() < self.settings.long_replies:
            return self.random.randint(*LONG_OUTPUT_TOKENS)
        ordinary = self.random.lognormvariate(math.log(MEDIAN_OUTPUT_TOKENS), 0.6)
        return min(math.ceil(ordinary), LONG_OUTPUT_TOKENS[0] - 1)

    def bill(self) -> Json:
        with self.lock:
            return {
                "usd_micros": round(math.fsum(charge.usd_micros for charge in self.charges)),
                "in_flight": sum(charge.in_flight for charge in self.charges),
                "unauthorized": self.unauthorized,
                "requests": [charge.to_json() for charge in self.charges],
            }
