"""The engines that compute a version's answers. They take and give token ids, so the prompt is always training's."""

from collections.abc import AsyncGenerator
from typing import Protocol

from tunegate.config.endpoint import Vllm
from tunegate.config.schema import Pipeline
from tunegate.engine.completion import Request, Token
from tunegate.methods.scoring import ModelSpec
from tunegate.registry.version import KnownScores
from tunegate.serving.engines.builtin import BuiltinEngine
from tunegate.serving.engines.vllm import VllmEngine
from tunegate.store.home import Home


class Engine(Protocol):
    """One version's weights, loaded."""

    context: float
    """The most tokens that it can hold of one conversation, whatever the model could read. Its first answer tells."""

    def generate(self, request: Request) -> AsyncGenerator[Token]:
        """Closing the generator cancels the request."""

    def is_alive(self) -> bool: ...

    async def unload(self) -> None: ...


def load_engine(pipeline: Pipeline, name: str, spec: ModelSpec, known: KnownScores | None) -> Engine:
    spec = spec.as_loaded()
    match pipeline.endpoint.engine:
        case Vllm(vllm=url):
            return VllmEngine(url, name, spec, known)
        case "llama.cpp":
            from tunegate.serving.engines.llama_cpp import LlamaCppEngine  # the other engines run without gguf

            return LlamaCppEngine(spec, Home.of(pipeline))
    return BuiltinEngine(spec)
