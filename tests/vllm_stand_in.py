"""A stand-in for vLLM's OpenAI server that follows the source of vLLM 0.36, and computes with transformers and peft."""

import json
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

import torch
import uvicorn
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from peft import PeftModel
from projects import wait_for
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from transformers import AutoModelForCausalLM, AutoTokenizer

from tunegate.store.process import listen, url_of


def refusal(status, message):
    return JSONResponse({"error": {"message": message, "type": "Error", "param": None, "code": status}}, status)


class Vllm:
    def __init__(self, base):
        self.base, self.root, self.adapters, self.cut_after = str(base), str(base), {}, None
        self.max_model_len, self.schemas = 256, []

    async def models(self, request):
        cards = [{"id": self.root, "root": self.root, "parent": None, "max_model_len": self.max_model_len}]
        return JSONResponse(
            {"data": cards + [{"id": name, "root": name, "parent": self.root} for name in self.adapters]}
        )

    async def load(self, request):
        name, path = map((await request.json()).get, ("lora_name", "lora_path"))
        if name in self.adapters:
            return refusal(400, f"The lora adapter '{name}' has already been loaded.")
        if not Path(path, "adapter_config.json").exists():
            return refusal(404, f"Loading lora {name} failed: No adapter found for {path}")
        self.adapters[name] = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(self.base), path).eval()
        return Response(f"Success: LoRA adapter '{name}' added successfully.")

    async def unload(self, request):
        if self.adapters.pop(name := (await request.json())["lora_name"], None) is None:
            return refusal(404, f"The lora adapter '{name}' cannot be found.")
        return Response(f"Success: LoRA adapter '{name}' removed successfully.")

    async def complete(self, request):
        body = await request.json()
        if body["model"] not in self.adapters:
            return refusal(404, f"The model `{body['model']}` does not exist.")
        if len(body["prompt"]) + body["max_tokens"] > self.max_model_len:
            return refusal(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        assert body["stream"]
        assert body["temperature"] == 0
        return StreamingResponse(self._events(self.adapters[body["model"]], body), media_type="text/event-stream")

    def _events(self, model, body):
        tokens, matcher = body["prompt"][:], None
        if wanted := body["structured_outputs"]:
            self.schemas.append(wanted["json"])
            vocabulary = from_tokenizer(AutoTokenizer.from_pretrained(self.base))
            matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_json_schema(wanted["json"]))
        for count in range(1, body["max_tokens"] + 1):
            if count == self.cut_after:
                return
            with torch.no_grad():
                logprobs = model(input_ids=torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
            scores, allowed = logprobs.clone(), body["allowed_token_ids"]
            for token, bias in (body["logit_bias"] or {}).items():
                scores[int(token)] += bias
            if matcher:
                allowed = [token for token, is_allowed in enumerate(matcher.compute_logit_bias()) if is_allowed]
            tokens.append(token := max(allowed or [int(scores.argmax())], key=scores.__getitem__))
            if matcher:
                matcher.consume_token(token)
            reason = "stop" if token in body["stop_token_ids"] else "length" if count == body["max_tokens"] else None
            choice = {"index": 0, "text": "", "finish_reason": reason, "logprobs": None}
            choice["token_ids"] = [token] if body["return_token_ids"] else None
            if body["logprobs"] is not None:
                assert body["return_tokens_as_token_ids"]
                top = {f"token_id:{n}": float(logprobs[n]) for n in [token, *logprobs.topk(body["logprobs"]).indices]}
                choice["logprobs"] = {"token_logprobs": [float(logprobs[token])], "top_logprobs": [top]}
            yield f"data: {json.dumps({'choices': [choice]})}\n\n"
            if reason:
                break
        yield "data: [DONE]\n\n"

    @contextmanager
    def serving(self):
        posts = {"load_lora_adapter": self.load, "unload_lora_adapter": self.unload, "completions": self.complete}
        routes = [Route("/v1/models", self.models), *(Route(f"/v1/{p}", h, methods=["POST"]) for p, h in posts.items())]
        server, listener = uvicorn.Server(uvicorn.Config(Starlette(routes=routes), log_config=None)), listen()
        (thread := Thread(target=server.run, args=[[listener]])).start()
        try:
            wait_for(lambda: server.started)
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()
