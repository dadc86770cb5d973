"""What the front reports to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """The metrics of one endpoint. No label takes a value that a client could make up."""

    def __init__(self, release: str) -> None:
        self.registry = registry = CollectorRegistry()
        info = Info("enginesmith_release", "The release that is served.", registry=registry)
        info.info({"release": release})
        self.requests = Counter(
            "enginesmith_requests", "HTTP requests.", ["route", "status"], registry=registry
        )
        self.in_flight = Gauge(
            "enginesmith_generations_in_flight", "Answers under way or queued.", registry=registry
        )
        self.prompt_tokens = Counter(
            "enginesmith_prompt_tokens", "Tokens read.", ["model"], registry=registry
        )
        self.completion_tokens = Counter(
            "enginesmith_completion_tokens", "Tokens generated.", ["model"], registry=registry
        )
        self.first_token_seconds = Histogram(
            "enginesmith_time_to_first_token_seconds",
            "Time until an answer's first token.",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.generation_seconds = Histogram(
            "enginesmith_generation_seconds",
            "Time until an answer ended, by how: stop, length, cancelled or error.",
            ["model", "outcome"],
            buckets=_SECONDS,
            registry=registry,
        )
