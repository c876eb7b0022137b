"""A stand-in for a hosted model, with both of OpenAI's routes, streams, schemas and calls."""

import asyncio
import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Thread

import tiny
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from tunegate.store.process import listen, url_of

KEY, ROUTING, OTHER = "sk-of-the-large-model", "You route messages. Answer with the topic.", "Reply politely."
USAGE = {"prompt_tokens": 400, "completion_tokens": 10, "total_tokens": 410}


def conversation(text, system=ROUTING):
    return [{"role": "system", "content": system}, {"role": "user", "content": text}]


def usual_answer(system, text):
    return tiny.topic_of(text) if system == ROUTING else f"Thank you for saying\u2028{text}"


@dataclass
class LargeModel:
    """`fault` is a status, a finish_reason, "slow", or "drop" for a stream that just ends."""

    answer: object = usual_answer
    fault: object = None
    requests: list = field(default_factory=list)
    headers: list = field(default_factory=list)

    @contextmanager
    def serving(self):
        routes = [Route(f"/v1/{path}", self._respond, methods=["POST"]) for path in ("chat/completions", "responses")]
        listener = listen()
        server = uvicorn.Server(uvicorn.Config(Starlette(routes=routes), log_level="error", log_config=None))
        (thread := Thread(target=server.run, args=[[listener]])).start()
        self.settings = {"url": f"{url_of(listener)}/v1", "model": "big"}
        try:
            yield self
        finally:
            server.should_exit = True
            thread.join()

    async def _respond(self, request):
        self.requests.append(body := await request.json())
        self.headers.append(request.headers)
        if isinstance(self.fault, int):
            error = {"error": {"message": f"No for {request.headers.get('authorization')}", "code": "theirs"}}
            return JSONResponse(error, self.fault, {"Retry-After": "7"})
        await asyncio.sleep(1 if self.fault == "slow" else 0)
        if "messages" in body:
            return self._chat(body)
        return self._response(body, self.answer(body.get("instructions"), body["input"]))

    def _chat(self, body):
        system = body["messages"][0]["content"] if body["messages"][1:] else None
        said = body["messages"][-1]["content"]
        text = self.answer(system, said if isinstance(said, str) else said[0]["text"])
        if "response_format" in body or "tools" in body:
            text = json.dumps({"topic": text})
        halves = text[:3], text[3:]
        message, deltas = {"role": "assistant", "content": text}, [{"content": each} for each in halves]
        if "tools" in body:
            call = {"id": "call_1", "type": "function", "function": {"name": body["tools"][0]["function"]["name"]}}
            whole = call | {"function": call["function"] | {"arguments": text}}
            message = {"role": "assistant", "content": None, "tool_calls": [whole]}
            pieces = [call, *({"function": {"arguments": each}} for each in halves)]
            deltas = [{"tool_calls": [{"index": 0} | each]} for each in pieces]
        head, ending = {"id": "theirs", "model": "big-2027", "created": 1}, {"finish_reason": self.fault or "stop"}
        if not body.get("stream"):
            return JSONResponse(head | {"choices": [{"index": 0, "message": message} | ending], "usage": USAGE})
        head["object"] = "chat.completion.chunk"
        events = [head | {"choices": [{"index": 0, "delta": each}]} for each in [{"role": "assistant"}, *deltas]]
        last = [head | {"choices": [{"index": 0, "delta": {}} | ending]}, head | {"choices": [], "usage": USAGE}]
        return _stream(events if self.fault == "drop" else [*events, *last, "[DONE]"])

    def _response(self, body, text):
        part = {"type": "output_text", "text": text, "annotations": []}
        item = {"id": "msg_1", "type": "message", "role": "assistant", "content": [part]}
        begun = {"id": "resp_theirs", "model": "big-2027", "status": "in_progress", "output": [], "error": None}
        done = begun | {"status": "completed", "output": [item], "usage": {"input_tokens": 400, "output_tokens": 10}}
        events = [
            {"type": "response.created", "response": begun},
            {"type": "response.output_text.delta", "delta": text},
            {"type": "response.completed", "response": done},
        ]
        return _stream(events) if body.get("stream") else JSONResponse(done)


def _stream(events):
    async def lines():
        for each in events:
            yield f"data: {each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)}\n\n"
            await asyncio.sleep(0)

    return StreamingResponse(lines(), media_type="text/event-stream")
