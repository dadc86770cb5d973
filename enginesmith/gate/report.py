"""What the gate found. Stored as report.json; everything that is shown comes from this."""

from collections.abc import Iterable
from typing import Any, Literal

from enginesmith.values import Value

Verdict = Literal["passed", "wrong", "could_not_run"]
Status = Literal["passed", "wrong", "could_not_run", "not_shown", "skipped"]
"""`not_shown`: nothing was wrong, but the prompts prove nothing. It blocks; `skipped` does not."""


def worst(statuses: Iterable[Status]) -> Verdict:
    """Return the verdict that some checks add up to."""
    found = set(statuses)
    if "wrong" in found:
        return "wrong"
    return "could_not_run" if found & {"could_not_run", "not_shown"} else "passed"


class Sample(Value):
    """One answer, token by token. An answer that stopped has one more token, its end."""

    id: str
    adapter: str | None = None
    prompt: str
    """A long one is shortened in the middle."""
    prompt_tokens: int
    pieces: tuple[str, ...] = ()
    regrets: tuple[float, ...] = ()
    limits: tuple[float, ...] = ()
    first_bad: int | None = None
    expected: str | None = None
    """The reference's choice at `first_bad`."""
    problem: str | None = None
    reference_answer: str | None = None
    """The reference's own answer. Only the first few wrong answers get one."""


class Check(Value):
    """One row of the report for one runtime, such as `chat` or `long prompt`."""

    name: str
    status: Status
    detail: str
    """What was covered, or what went wrong."""
    samples: tuple[Sample, ...] = ()

    @property
    def max_regret(self) -> float | None:
        return max((regret for sample in self.samples for regret in sample.regrets), default=None)


class Measurement(Value):
    """A group's regret against the limits that its noise floor gave, in logits."""

    tokens: int
    noise_floor: float
    max_regret: float
    token_limit: float
    """The lowest; it is higher at positions where the noise is."""
    mean_regret: float
    mean_limit: float
    log_prob_error: float | None = None
    """The root mean square error of the log-probabilities, in floors, if the runtime gave any."""
    log_prob_limit: float | None = None

    def describe(self) -> str:
        """Give the figures and their limits in words."""
        regret = (
            f"Regret reaches {self.max_regret:.3g} (limit {self.token_limit:.2g}) and averages "
            f"{self.mean_regret:.2g} (limit {self.mean_limit:.2g})."
        )
        if self.log_prob_error is None:
            return regret
        return (
            f"{regret} Log-probabilities are off by {self.log_prob_error:.1f} noise floors "
            f"(limit {self.log_prob_limit:g})."
        )

    def describe_change(self, after: "Measurement") -> str:
        """Say how the figures fall from these to those of `after`, as part of a sentence."""
        regret = f"the largest regret goes from {self.max_regret:.3g} to {after.max_regret:.2g}"
        if self.log_prob_error is None:
            return f"{regret} and the mean from {self.mean_regret:.2g} to {after.mean_regret:.2g}"
        return (
            f"{regret} and the error in log-probabilities from {self.log_prob_error:.1f} to "
            f"{after.log_prob_error:.1f} noise floors"
        )


class Finding(Value):
    """The cause of a failure, with the evidence for it and its fix."""

    cause: str
    """A key of `causes.CAUSES`, such as adapter_sliced or unexplained."""
    summary: str
    evidence: str
    fix: str
    stage: Literal["conversion", "runtime"] | None = None
    """Where the fault came in, if known."""
    stage_evidence: str | None = None
    layer: int | None = None
    """The layer that the fault is in, counted from 0, if the evidence is clear."""
    block: Literal["attention", "mlp"] | None = None
    scores_by_layer: dict[str, tuple[float, ...]] = {}
    """For `attention`, `mlp` or `adapter`: how well the errors line up with each layer's."""


class QualityLoss(Value):
    """How a quantized checkpoint's predictions differ from the original's, on the same text."""

    kl_divergence: float
    """The mean over the tokens, in nats."""
    top1_agreement: float
    """The share of tokens at which both models would choose the same one."""
    tokens: int

    def describe(self) -> str:
        """Give the figures in words."""
        return (
            f"a KL divergence of {self.kl_divergence:.2g} and the same first choice at "
            f"{self.top1_agreement:.0%} of {self.tokens:,} tokens"
        )


class Quantization(Value):
    """What became of a quantized engine's checkpoint."""

    format: str
    loss: QualityLoss | None = None
    """Set if the checkpoint was unpacked, and the engine was judged against it."""
    obstacle: str | None = None
    """Otherwise, why it was not."""

    def describe(self) -> str:
        """Say what the verdict proves."""
        if self.loss:
            return (
                f"Judged against its own {self.format} checkpoint. Beside the original, that has "
                f"{self.loss.describe()}."
            )
        return (
            f"Judged against the original and not its own {self.format} checkpoint, because "
            f"{self.obstacle}. The limits must then leave room for all that quantizing changes, "
            "so a pass proves little: at 4 bits, even a lost block or a wrong RoPE base can pass. "
            "The loss in quality was not measured."
        )


class GroupResult(Value):
    """The checks of one group of requests, as they are cached."""

    format_version: int = 1
    name: str
    checks: tuple[Check, ...]
    measurement: Measurement | None = None
    finding: Finding | None = None
    acceptance_rate: float | None = None
    quantization: Quantization | None = None
    cached: bool = False

    @property
    def verdict(self) -> Verdict:
        return worst(check.status for check in self.checks)


class RuntimeReport(Value):
    """All that the gate found in one runtime."""

    verdict: Verdict
    passed: bool
    diagnosis: str | None
    """The causes in words; `findings` has the detail."""
    findings: tuple[Finding, ...]
    advisory: bool
    executes_engine: bool
    reproduce: str
    groups: tuple[GroupResult, ...]
    log: str = ""
    """The end of its output, when it did not pass."""
    details: dict[str, Any] = {}

    @property
    def checks(self) -> dict[str, Check]:
        return {check.name: check for group in self.groups for check in group.checks}

    @property
    def blocking_verdict(self) -> Verdict:
        """The verdict that counts. An advisory runtime must run, but may answer as it likes."""
        if not self.advisory:
            return self.verdict
        statuses = (check.status for check in self.checks.values())
        return "could_not_run" if "could_not_run" in statuses else "passed"

    @property
    def tokens(self) -> int:
        """How many of its tokens were judged."""
        return sum(group.measurement.tokens for group in self.groups if group.measurement)

    @property
    def has_log_probs(self) -> bool | None:
        """Whether its log-probabilities were judged too. None if it answered nothing."""
        measured = [group.measurement for group in self.groups if group.measurement]
        return any(each.log_prob_error is not None for each in measured) if measured else None

    def checks_by_outcome(self) -> dict[str, str]:
        """List the checks that failed and those that passed."""
        statuses = {name: check.status for name, check in self.checks.items()}
        failed = [name for name in statuses if statuses[name] not in ("passed", "skipped")]
        passed = [name for name in statuses if statuses[name] == "passed"]
        return {"failed": ", ".join(failed) or "none", "passed": ", ".join(passed) or "none"}

    @property
    def acceptance_rate(self) -> float | None:
        rates = (group.acceptance_rate for group in self.groups)
        return next((rate for rate in rates if rate is not None), None)


class Report(Value):
    """The gate's verdict on an engine, over all of its runtimes."""

    format_version: int = 1
    title: str
    verdict: Verdict
    passed: bool
    runtimes: dict[str, RuntimeReport]
    engine: str
    """Toolchain, dtype and layout, in words."""
    rule: str
    settings: dict[str, Any]
    notes: tuple[str, ...] = ()
    quantization: Quantization | None = None
    judged_at: str = ""
    """The time in UTC, in ISO 8601."""
    sources: dict[str, str] = {}
    """What was judged, by label: the model, each adapter, and the engine's key."""
    timings: dict[str, float] = {}
    """Seconds spent in each runtime and in the reference. Empty if every verdict was cached."""
    stages: dict[str, dict[str, float]] = {}
    """The pipeline's `wall_seconds` and `gpu_seconds` for each stage so far."""

    @property
    def status(self) -> Status:
        """The verdict for a heading, which tells checks that proved nothing from a failed run."""
        seen = {check.status for each in self.runtimes.values() for check in each.checks.values()}
        only_unproven = "not_shown" in seen and "could_not_run" not in seen
        return "not_shown" if self.verdict == "could_not_run" and only_unproven else self.verdict

    def reason(self) -> str:
        """Say why the engine did not pass, for an error message."""
        lines = []
        for name, runtime in self.runtimes.items():
            if runtime.blocking_verdict == "passed":
                continue
            for finding in runtime.findings:
                lines += [f"{name}: {finding.summary} {finding.evidence}", f"  Fix: {finding.fix}"]
            lines += [
                f"  Checks {how}: {them}" for how, them in runtime.checks_by_outcome().items()
            ]
            lines.append(f"  Reproduce: {runtime.reproduce}")
        return "\n".join([*lines, *self.notes])

    def summary(self) -> dict[str, Any]:
        """Return the part of the report that a release's manifest keeps."""
        return {
            "verdict": self.verdict,
            "suite": self.settings["suite"],
            "judge": self.settings["judge"],
            "tolerance": self.settings["tolerance"],
            **({"quantization": self.quantization.model_dump()} if self.quantization else {}),
            "runtimes": {
                name: {
                    **runtime.model_dump(include={"verdict", "passed", "advisory", "diagnosis"}),
                    "checks": {check.name: check.status for check in runtime.checks.values()},
                    "acceptance_rate": runtime.acceptance_rate,
                }
                for name, runtime in self.runtimes.items()
            },
        }
