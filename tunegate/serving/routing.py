"""Answers a request to a pipeline that has a fallback: here if the champion is proven on it, and otherwise there.

A sampled request goes to the fallback whatever it is, while the champion answers it too, unknown to the client.
"""

import asyncio
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass

from starlette.responses import Response

from tunegate.chat_server import is_stock_refusal, read_answer
from tunegate.personal_data import has_placeholder
from tunegate.serving.completions import ChatResponse, Prepare
from tunegate.serving.fallback import FallbackError
from tunegate.serving.follower import Follower, canary_draw
from tunegate.serving.incoming import Incoming
from tunegate.serving.loaded import Loaded
from tunegate.serving.metrics import Metrics
from tunegate.serving.protocol import ApiError, Json, Sampling, as_api_error
from tunegate.serving.takeover_watch import Allowance
from tunegate.serving.version import Reply
from tunegate.store.exchanges import FALLBACK, Route

_SAMPLE_WHILE_UNPROVEN = 0.3
"""All requests go to the fallback then, so a larger sample costs nothing, and brings the first threshold sooner."""


@dataclass
class _Plan:
    """Why a request goes to the fallback, and what the champion has made of it."""

    route: Route
    trial: "asyncio.Future[Reply | None] | None" = None
    draw: Json | None = None


class RoutedResponse(ChatResponse):
    def __init__(
        self, incoming: Incoming, prepare: Prepare, follower: Follower, metrics: Metrics, *, asks_fallback: bool
    ) -> None:
        super().__init__(incoming.wire, prepare, follower, None, metrics)
        assert follower.fallback
        self._incoming, self._fallback, self._asks_fallback = incoming, follower.fallback, asks_fallback
        self._allowed = follower.takeover.now

    async def _respond(self) -> None:
        if plan := await self._answer_here_or_plan():
            await self._answer_there(plan)

    async def _answer_there(self, plan: _Plan) -> None:
        self._route = plan.route
        try:
            await self._pass_on(plan)
        except FallbackError as error:
            may_stand_in = error.is_outage and self._fallback.settings.on_error == "champion" and not self._has_begun
            if may_stand_in and not self._asks_fallback and await self._stand_in(plan, str(error)):
                return
            if not error.response:
                raise
            if error.is_refusal:
                self._incoming.relay.ending = "content_filter"
                await self._log_passed_on(plan)
            await self._send_whole(error.response)
        finally:
            if plan.trial:
                plan.trial.cancel()

    async def _answer_here_or_plan(self) -> _Plan | None:
        """Have the champion answer if it may, and otherwise say why it has not."""
        allowed, share = self._allowed, self._fallback.settings.sample
        if self._asks_fallback:
            return _Plan("asked")
        with suppress(ApiError):  # a schema that only the fallback can read
            champion = allowed.champion if allowed and self._knows_the_call(allowed) else None
            if self._incoming.chat and await self._has_sent_correction(champion, self._incoming.call):
                return None
        if random.random() < (share if allowed and allowed.takes_over else max(share, _SAMPLE_WHILE_UNPROVEN)):
            is_tried = allowed and allowed.champion.version.answers.has_confidence and self._knows_the_call(allowed)
            return _Plan("sampled", asyncio.create_task(self._try(allowed.champion)) if allowed and is_tried else None)
        if not (allowed and (allowed.takes_over or allowed.canary_share)):
            return _Plan("broken" if allowed and allowed.watch.breach else "unproven")
        if not self._knows_the_call(allowed):
            return _Plan("other_call" if self._incoming.chat else "unreadable")
        if allowed.watch.threshold is None:
            return await self._write_here(allowed)
        trial = asyncio.ensure_future(self._try(allowed.champion))
        if not (reply := await trial) or self._asked.n > 1:
            return _Plan("unreadable", trial)
        if reply.out_of_scope or (reply.confidence or 0) < allowed.watch.threshold:
            return _Plan("out_of_scope" if reply.out_of_scope else "unsure", trial)
        await self._deliver(reply)
        return None

    def _knows_the_call(self, allowed: Allowance) -> bool:
        incoming, proof = self._incoming, allowed.takeover.proof
        if not incoming.chat:
            return False
        if proof and proof.calls:
            return incoming.call in proof.calls
        return not incoming.extras and allowed.champion.version.profile.has_seen(incoming.chat)

    async def _try(self, champion: Loaded) -> Reply | None:
        """The answer that the proof is about, which is the greedy one. None if there is no whole one."""
        asked, chat = self._asked, self._incoming.chat
        assert chat
        options = Sampling(logprobs=asked.logprobs, top_logprobs=asked.top_logprobs)
        try:
            with champion.in_use() as version:
                [reply] = await self._prepare(lambda: [version.answer(chat, options, asked.output(), may_not_fit=True)])
                await reply.complete()
        except Exception as error:
            as_api_error(error)  # which logs a failure that is not the request's
            return None
        self._count_scope(reply)
        lacks_a_value = version.redacted and has_placeholder(reply.masks.restore(reply.parts.content))
        return reply if reply.confidence is not None and not lacks_a_value else None

    async def _deliver(self, reply: Reply, route: Route | None = None) -> None:
        self._answer, self._route, reply.unseen_prompt = reply, route, None
        await self._log_reply(reply, {"call": self._incoming.call, "route": route})
        await self._send_finished([reply])

    async def _write_here(self, allowed: Allowance) -> _Plan | None:
        """Free text, which a person has let take over whole, or as a canary."""
        user, loaded = self._asked.user or self._wire.id, allowed.champion
        if self._incoming.relay.may_be_continued:
            return _Plan("unreadable")
        if allowed.takeover.is_approved:
            loaded, draw = await self._follower.choose(None, user)
        else:
            is_drawn, draw = canary_draw(FALLBACK, loaded.version, allowed.canary_share, user)
            if not is_drawn:
                return _Plan("unproven", draw=draw)
        return None if await self._has_generated(loaded, draw) else _Plan("unreadable")

    async def _has_generated(self, loaded: Loaded, about: Json, fallback_error: str | None = None) -> bool:
        """False if it has failed before anything was sent."""
        try:
            await self._generate(loaded, about | {"call": self._incoming.call}, fallback_error)
        except Exception as error:
            if self._has_begun or self._status == 200:
                raise
            as_api_error(error)
            self._answer = None
            return False
        return True

    async def _stand_in(self, plan: _Plan, error: str) -> bool:
        """Have the champion answer while the fallback is down. An application's other calls get the error."""
        if not (self._allowed and self._knows_the_call(self._allowed)):
            return False
        champion = self._allowed.champion
        if not champion.version.answers.has_confidence or self._asked.n > 1:
            self._route = "outage"
            return await self._has_generated(champion, {"route": "outage"}, error)
        if reply := await (plan.trial or self._try(champion)):
            reply.fallback_error = error
            await self._deliver(reply, "outage")
        return bool(reply)

    async def _pass_on(self, plan: _Plan) -> None:
        async with self._fallback.asking(self._incoming.relay) as reply:
            ending = reply if isinstance(reply, Response) else await self._relay_events(reply)
        relay = self._incoming.relay
        if not (relay.is_finished or relay.has_failed):
            raise FallbackError(502, "The fallback's stream has ended before its answer did.")
        await self._log_passed_on(plan)
        await (self._send_whole(ending) if isinstance(ending, Response) else self._end_events(ending))

    async def _relay_events(self, events: AsyncGenerator[bytes]) -> bytes:
        """Send the events on, except for those that end the answer, which wait until it is logged."""
        ending = b""
        async with aclosing(events):
            async for some in events:
                if self._incoming.relay.is_finished:
                    ending += some
                elif some:
                    await self._send_events(some)
        return ending

    async def _log_passed_on(self, plan: _Plan) -> None:
        incoming, relay = self._incoming, self._incoming.relay
        read = read_answer(relay.message, relay.ending)
        message = relay.message | {"content": read.text or relay.message["content"]}
        problem: str | None = "refused" if is_stock_refusal(read.text) else read.problem
        is_evidence = plan.route == "sampled"
        if relay.is_unreadable or not incoming.chat:
            problem, is_evidence = "unreadable", False
        elif relay.has_failed or relay.ending in ("error", "abort") or (self._has_begun and not relay.ending):
            problem, is_evidence = "cut_off", False
        prompt_tokens, answer_tokens = (
            each if isinstance(each, int) and 0 <= each < 2**40 else None for each in relay.tokens
        )
        reply = await plan.trial if plan.trial else None
        await self._log(
            version=FALLBACK,
            fallback=self._fallback.settings.model,
            route=plan.route,
            call=incoming.call,
            sampled_at=self._wire.at if is_evidence else None,
            chat=incoming.logged,
            answer=message,
            problem=problem,
            prompt_tokens=prompt_tokens,
            answer_tokens=answer_tokens,
            tried=self._allowed.champion.version.number if plan.trial and self._allowed else None,
            threshold=self._allowed.watch.proven if plan.trial and self._allowed else None,
            **(self._compared(reply, None if problem else message) if reply else {}),
            **(plan.draw or {}),
        )

    def _compared(self, reply: Reply, theirs: Json | None) -> Json:
        """What the log keeps of the champion's own answer. Any differs from one that was refused or cut off."""
        form, version = self._incoming.form, reply.version
        ours = reply.masks.restore(reply.parts.content)
        wanted = version.rename(form.bare(form.content(theirs))) if theirs else None
        differs = wanted is None or not version.answers.agree(form.bare(ours), wanted)
        return {
            "tried_answer": ours,
            "confidence": reply.confidence,
            "out_of_scope": reply.out_of_scope,
            "differs": differs,
        }
