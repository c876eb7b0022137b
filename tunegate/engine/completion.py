"""What a model is asked to write, and what it has written so far, in tokens. Every engine speaks in these terms."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int64]


class Guess(NamedTuple):
    token: int
    chance: float


class Guide(Protocol):
    """One answer's way through a constraint."""

    @property
    def allowed(self) -> TokenIds:
        """The tokens that may come next, in rising order. There are none once the answer is complete."""

    @property
    def is_forced(self) -> bool:
        """Whether one token is allowed, and is written without asking the model."""

    def add(self, token: int) -> None: ...

    def fork(self) -> Self: ...

    def guess(self) -> Guess | None:
        """The allowed token that the model is likely to choose, if that can be told without it."""


class Constraint(Protocol):
    def start(self) -> Guide: ...


class Choices:
    """The only answers that may be written, as a prefix tree of their tokens."""

    def __init__(self, answers: Iterable[list[int]]) -> None:
        self._next: dict[tuple[int, ...], set[int]] = {}
        self.longest = 0
        for answer in answers:
            self.longest = max(self.longest, len(answer))
            for at, token in enumerate(answer):
                self._next.setdefault(tuple(answer[:at]), set()).add(token)

    def start(self) -> "_Choosing":
        return _Choosing(self._next)


@dataclass
class _Choosing:
    tree: Mapping[tuple[int, ...], set[int]]
    written: tuple[int, ...] = ()

    @property
    def allowed(self) -> TokenIds:
        return np.array(sorted(self.tree.get(self.written, ())), np.int64)

    @property
    def is_forced(self) -> bool:
        return len(self.tree.get(self.written, ())) == 1

    def add(self, token: int) -> None:
        self.written += (token,)

    def fork(self) -> Self:
        return copy(self)

    def guess(self) -> None:
        return None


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
    constraint: Constraint | None = None
    alternatives: int | None = None
    """If set, every token gets its log-probability, and this many of the likeliest tokens in its place."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty)


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    """Under the model itself: before any bias and the temperature, and among all tokens."""
    alternatives: tuple[tuple[int, float], ...] = ()
    is_forced: bool = False
    """Whether the constraint wrote it, so that it says nothing of how sure the model is."""


def log_probability(tokens: Iterable[Token]) -> float:
    """Of the tokens that the model has chosen. The forced ones follow from those."""
    return sum(token.logprob or 0.0 for token in tokens if not token.is_forced)


class Completion:
    """An answer in progress. It includes the token that stopped it.

    Where the constraint leaves one way to go on, the tokens are written without asking the model.
    """

    def __init__(self, request: Request) -> None:
        self.request, self.tokens, self.ids = request, list[Token](), list[int]()
        self._guide = request.constraint.start() if request.constraint else None
        self._add_forced()

    @property
    def allowed(self) -> TokenIds | None:
        """The tokens that may come next. None stands for all."""
        return self._guide.allowed if self._guide else None

    def allows(self, token: int) -> bool:
        return (allowed := self.allowed) is None or token in allowed

    @property
    def is_done(self) -> bool:
        if len(self.ids) >= self.request.limit or (self.ids and self.ids[-1] in self.request.stops):
            return True
        return self._guide is not None and not len(self._guide.allowed)

    def biases(self) -> Mapping[int, float]:
        """What to add to the next logits. The penalties are OpenAI's, and count only the answer's own tokens."""
        request = self.request
        found = dict(request.logit_bias)
        for token, count in Counter(self.ids).items() if request.has_penalties else ():
            found[token] = found.get(token, 0) - request.presence_penalty - count * request.frequency_penalty
        return found

    def add(self, token: Token) -> None:
        self._add(token)
        self._add_forced()

    def draft(self, pass_tokens: float) -> list[list[int]]:
        """Guesses at how the answer goes on. Each is a token that the model has to confirm, and those that it forces.

        A right guess saves a pass, which costs as much as reading `pass_tokens`. A wrong one wastes its own tokens and
        all later ones. So the draft ends where the expected waste exceeds the expected saving.
        """
        found, chance, ahead = list[list[int]](), 1.0, self
        while ahead._guide and (guess := ahead._guide.guess()):
            chance *= guess.chance
            if chance * pass_tokens < 1 - chance:
                break
            before, ahead = len(ahead.ids), ahead._fork() if ahead is self else ahead
            ahead.add(Token(guess.token))
            if ahead.is_done or chance * pass_tokens < (1 - chance) * (len(ahead.ids) - before):
                break
            found.append(ahead.ids[before:])
        return found

    def _fork(self) -> Self:
        twin = copy(self)
        twin.tokens, twin.ids, twin._guide = self.tokens[:], self.ids[:], self._guide and self._guide.fork()
        return twin

    def _add(self, token: Token) -> None:
        self.tokens.append(token._replace(is_forced=self._guide is not None and self._guide.is_forced))
        self.ids.append(token.id)
        if self._guide:
            self._guide.add(token.id)

    def _add_forced(self) -> None:
        while self._guide and self.request.alternatives is None and not self.is_done and self._guide.is_forced:
            self._add(Token(int(self._guide.allowed[0])))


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
