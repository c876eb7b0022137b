"""What a model is asked to write, and what it has written so far, in tokens. Every engine speaks in these terms."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Choices:
    """The only answers that may be written, as a prefix tree of their tokens."""

    def __init__(self, answers: Iterable[list[int]]) -> None:
        self._next: dict[tuple[int, ...], list[int]] = {}
        self.longest = 0
        for answer in answers:
            self.longest = max(self.longest, len(answer))
            for at, token in enumerate(answer):
                if token not in (known := self._next.setdefault(tuple(answer[:at]), [])):
                    known.append(token)

    def after(self, written: list[int]) -> list[int]:
        return self._next.get(tuple(written), [])

    def __contains__(self, answer: list[int]) -> bool:
        return all(token in self.after(answer[:at]) for at, token in enumerate(answer))

    def log_probability(self, tokens: list["Token"]) -> float:
        """The summed log-probability of the tokens that decided between answers. The others follow from those."""
        ids = [token.id for token in tokens]
        return sum(token.logprob or 0.0 for at, token in enumerate(tokens) if len(self.after(ids[:at])) > 1)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    limit: int
    """The most tokens in the answer."""
    stops: Collection[int] = ()
    shared: int = 0
    """How many tokens at the start of the prompt other requests are likely to have too."""
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    """With a seed, a sampled answer is the same whatever else is in the batch."""
    choices: Choices | None = None
    alternatives: int | None = None
    """If set, every token gets its log-probability, and this many of the likeliest tokens in its place."""


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    """Under the model itself: before the temperature, and among all tokens."""
    alternatives: tuple[tuple[int, float], ...] = ()


class Completion:
    """An answer in progress. It includes the token that stopped it.

    Where `choices` leaves one way to go on, the tokens are written without asking the model.
    """

    def __init__(self, request: Request) -> None:
        self.request, self.tokens, self.ids = request, list[Token](), list[int]()
        self._add_forced()

    @property
    def allowed(self) -> list[int] | None:
        """The tokens that may come next. None stands for all."""
        return self.request.choices.after(self.ids) if self.request.choices else None

    @property
    def is_done(self) -> bool:
        if len(self.ids) >= self.request.limit:
            return True
        return not self.allowed if self.request.choices else bool(self.ids and self.ids[-1] in self.request.stops)

    def add(self, token: Token) -> None:
        self.tokens.append(token)
        self.ids.append(token.id)
        self._add_forced()

    def _add_forced(self) -> None:
        while self.request.alternatives is None and not self.is_done and len(allowed := self.allowed or []) == 1:
            self.tokens.append(Token(allowed[0]))
            self.ids.append(allowed[0])


def may_start(size: int, running: Sequence[int], waiting: Sequence[int], room: float) -> bool:
    """Whether a request may start in a KV cache with `room` tokens, beside those that run and past those that wait.

    Sizes are in tokens. A request may pass one of at least twice its size, so a large one holds up no small one. The
    small ones that run must leave room for it, so it starts as soon as the other large ones end.
    """
    for large in waiting:
        passing = size + sum(each for each in running if 2 * each <= large)
        if 2 * size > large or passing + large > room:
            return False
    has_peers = any(2 * each > size for each in running)
    left_for_smaller = size / 2 if has_peers else 0
    return not running or sum(running) + size + left_for_smaller <= room
