"""A vLLM server that has the base model, and loads each version's adapter by its own routes."""

import asyncio
import math
import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from pathlib import PurePath
from statistics import fmean
from typing import Any

import httpx

from tunegate.engine.completion import Request, Token
from tunegate.errors import InputError, TransientError, brief
from tunegate.methods.scoring import ModelSpec
from tunegate.registry.version import KnownScores
from tunegate.serving.engines.remote import TIMEOUT, UNLIMITED, RefusedError, RemoteEngine
from tunegate.serving.protocol import ApiError, Json
from tunegate.store.files import digest_files
from tunegate.wording import redacted

_UNCHANGED = {"top_k": 0, "min_p": 0, "repetition_penalty": 1}  # vLLM takes its defaults from the model's own
_LIKELIEST = 20  # vLLM's limit, unless it is raised
_MOST_DRIFT = 0.2  # on SmolLM2-135M, bf16 moves them by 0.07 and nf4 by 0.6


class VllmEngine(RemoteEngine):
    def __init__(self, url: str, name: str, spec: ModelSpec, known: KnownScores | None) -> None:
        if not spec.weights:
            raise InputError(f"{name} is a full model, and a running vLLM loads only adapters. Choose another engine.")
        if not known and spec.base.added_quantization == "nf4":
            raise InputError(
                f"{name} was judged on a base in nf4, and has no scores by which vLLM's base could be checked.\n"
                "Train it again with tunegate run --force, or choose another engine."
            )
        self._known, self._loading = known, asyncio.Lock()
        self.server = f"vLLM at {redacted(url)}"
        self._base = spec.base
        # vLLM's prefix cache goes by the adapter's name, so other weights must never come under the same one.
        self._name = f"{name}-{digest_files(spec.weights, ['adapter_*'])[:12]}"
        self._path, self._is_loaded = str(spec.weights), False
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("VLLM_API_KEY")) else {}
        self.http = httpx.AsyncClient(base_url=url, headers=headers, timeout=TIMEOUT, limits=UNLIMITED)

    async def stream(
        self, request: Request, allowed: list[int] | None, schema: Json | None = None
    ) -> AsyncGenerator[Token]:
        for may_reload in (True, False):
            async with self._loading:
                if not self._is_loaded:
                    await self._load()
            try:
                async with aclosing(self._complete(request, allowed, schema)) as tokens:
                    async for token in tokens:
                        yield token
                return
            except RefusedError as error:
                if error.status == 400:
                    raise ApiError(400, str(error)) from None
                if not (error.status == 404 and may_reload):
                    raise
                self._is_loaded = False  # vLLM was restarted, or another endpoint has unloaded the adapter

    def under_schema(self, request: Request, schema: Json) -> AsyncGenerator[Token]:
        return self.stream(request, None, schema)

    async def _complete(
        self, request: Request, allowed: list[int] | None, schema: Json | None = None
    ) -> AsyncGenerator[Token]:
        body = _UNCHANGED | {
            "model": self._name,
            "prompt": request.prompt,
            "max_tokens": request.limit,
            "temperature": request.temperature,
            "top_p": max(request.top_p, 1e-6),
            "seed": request.seed,
            "stop_token_ids": list(request.stops),
            "allowed_token_ids": allowed,
            "structured_outputs": schema and {"json": schema},
            "logit_bias": {str(token): bias for token, bias in request.logit_bias.items()} or None,
            "logprobs": request.alternatives,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        async with aclosing(self.events("/v1/completions", body)) as events:
            async for event in events:
                for token in _tokens(choice := event["choices"][0], request.alternatives or 0):
                    yield token
                if choice["finish_reason"] in ("stop", "length"):
                    return

    def is_alive(self) -> bool:
        return True

    async def unload(self) -> None:
        with suppress(httpx.HTTPError):
            await self.http.post("/v1/unload_lora_adapter", json={"lora_name": self._name}, timeout=5)
        await self.http.aclose()

    async def _load(self) -> None:
        try:
            listing = await self.http.get("/v1/models")
            if listing.is_error:
                raise RefusedError(self.server, listing.status_code, listing.text)
            bases = [card for card in listing.json()["data"] if not card.get("parent")]
            self._require_own_base(bases)
            self.context = min(card.get("max_model_len") or math.inf for card in bases)
            adapter = {"lora_name": self._name, "lora_path": self._path}
            response = await self.http.post("/v1/load_lora_adapter", json=adapter)
        except httpx.HTTPError as error:
            raise TransientError(f"{self.server} does not answer: {brief(error)}") from error
        if response.is_error and "has already been loaded" not in response.text:
            raise InputError(
                f"{RefusedError(self.server, response.status_code, response.text)}\n"
                f"It needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and must be able to read {self._path}"
            )
        if self._known:
            await self._require_known_scores(self._known)
        self._is_loaded = True

    async def _require_known_scores(self, known: KnownScores) -> None:
        """Refuse a server whose log-probabilities on the probe prompts differ from those stored with the version.

        A base of the right name may have another revision or quantization, which only its scores show.
        """
        differences = []
        for prompt, expected in zip(known.prompts, known.likeliest, strict=True):
            if len(prompt) < self.context:
                [token] = [each async for each in self._complete(Request(prompt, 1, alternatives=_LIKELIEST), None)]
                found = dict(token.alternatives)
                differences += [abs(found.get(id_, min(found.values())) - own) for id_, own in expected.items()]
        if differences and not (drift := fmean(differences)) <= _MOST_DRIFT:
            is_nf4 = self._base.added_quantization == "nf4"
            how = "with --quantization bitsandbytes, since it was judged in nf4" if is_nf4 else "without quantization"
            raise InputError(
                f"{self.server} does not compute the model that was judged: its log-probabilities differ by "
                f"{drift:.2f}, and rounding explains {_MOST_DRIFT}.\n"
                f"Start it on the revision {self._base.revision[:12]} of {self._base.name}, {how}."
            )

    def _require_own_base(self, cards: list[Any]) -> None:
        """Refuse a server whose base model has another name.

        vLLM would put the adapter on any model of the same shape.
        """
        names = {PurePath(str(card.get(key))).name for card in cards for key in ("id", "root")}
        if not names & {PurePath(self._base.id).name, self._base.revision}:
            raise InputError(
                f"{self.server} has the model {cards[0]['id']}, and this version was trained on {self._base.name}.\n"
                f"If they are the same, start vLLM with --served-model-name {self._base.name}"
            )


def _tokens(choice: Any, alternatives: int) -> Iterator[Token]:
    for at, token in enumerate(choice.get("token_ids") or []):
        if not (logprobs := choice.get("logprobs")):
            yield Token(token)
            continue
        top = sorted(logprobs["top_logprobs"][at].items(), key=lambda each: -each[1])[:alternatives]
        others = tuple((int(name.removeprefix("token_id:")), logprob) for name, logprob in top)
        yield Token(token, logprobs["token_logprobs"][at], others)
