"""The endpoint's figures for Prometheus."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from tunegate.serving.follower import Follower
from tunegate.serving.version import Reply
from tunegate.store.exchanges import Route

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_CONFIDENCES = (0.5, 0.8, 0.9, 0.95, 0.99)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"tunegate_{name}", text, ["pipeline", *labels], registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"tunegate_{name}", text, ["pipeline"], registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"tunegate_{name}", text, ["pipeline", *labels], registry=registry, buckets=buckets)

        self.feedback = counter("feedback", "Corrections and scores.", "kind")
        self.unlogged = counter("unlogged_requests", "Requests that the traffic log did not take at once.")
        self._unseen = counter(
            "unseen_system_prompts", "Requests with a system prompt that is new to their version.", "was"
        )
        self._out_of_scope = counter("out_of_scope_requests", "Requests that are unlike their version's training rows.")
        self._requests = counter("requests", "Chat requests. The status 499 is a hang-up.", "version", "status")
        self._tokens = counter("tokens", "Tokens in prompts and in answers.", "kind")
        self._seconds = histogram("request_seconds", "Time until an answer was complete.", _SECONDS)
        self._routes = counter("fallback_requests", "Requests that went to the fallback, by the reason.", "route")
        self._fallback_seconds = histogram("fallback_seconds", "Time until its answer was complete.", _SECONDS)
        self._confidence = histogram("confidence", "Confidence of whole answers.", _CONFIDENCES)
        self._by_field = histogram("field_confidence", "Confidence of each JSON field.", _CONFIDENCES, "field")
        self._nulls = counter("null_fields", "JSON fields that were answered as null or empty.", "field")
        self._active = gauge("requests_in_progress", "Requests that are being answered or waiting.")
        self._champion = gauge("champion_version", "The version that is served, or 0.")
        self._canary = gauge("canary_version", "The version that is the canary, or 0.")

    def count(self, pipeline: str, status: int, seconds: float, answer: Reply | None, route: Route | None) -> None:
        other = "" if not route else "correction" if route == "corrected" else "fallback"
        self._requests.labels(pipeline, answer.version.number if answer else other, status).inc()
        if route and route != "corrected":
            self._routes.labels(pipeline, route).inc()
        if other == "fallback" and not answer and status == 200:
            self._fallback_seconds.labels(pipeline).observe(seconds)
        if answer and answer.unseen_prompt:
            self._unseen.labels(pipeline, answer.unseen_prompt).inc()
        if answer and status == 200:
            self._seconds.labels(pipeline).observe(seconds)
            for kind, count in zip(("prompt", "completion"), answer.token_counts(), strict=True):
                self._tokens.labels(pipeline, kind).inc(count)
            for path, own in answer.field_confidence.items():
                if path in answer.version.fields:
                    self._by_field.labels(pipeline, path).observe(own)
                    self._nulls.labels(pipeline, path).inc(answer.field_evidence[path].is_null)
            if (confidence := answer.confidence) is not None:
                self._confidence.labels(pipeline).observe(confidence)
            if answer.out_of_scope is not None:
                self._out_of_scope.labels(pipeline).inc(answer.out_of_scope)

    def page(self, followers: Iterable[Follower]) -> bytes:
        for each in followers:
            self._active.labels(each.pipeline.name).set(each.requests)
            for gauge, loaded in ((self._champion, each.champion), (self._canary, each.canary)):
                gauge.labels(each.pipeline.name).set(loaded.version.number if loaded else 0)
        return generate_latest(self._registry)
