"""The routes that watch a training script from the inside."""

from dpaudit.core.rounding import up
from dpaudit.reports.routes.base import BEFORE_TRAINING, UNDER_A_SCHEDULE, AuditText, Scope

_NO_ATTACK = "Membership inference: this audit gives no lower bound on epsilon."


class ScriptText(AuditText):
    name = "script check"
    watches = True

    def finding(self) -> str:
        result = self.result
        runs = f"{result.models} runs of the script"
        if result.stopped_after:
            runs = f"the first {result.stopped_after:,} steps of {runs}"
        if result.claim is None:
            return f"{runs[0].upper()}{runs[1:]} {self._measured()}"
        if result.verdict == "consistent":
            is_marked = result.premises["preprocessing"] != "not-checked"
            data = "data" if is_marked else "sampled records"
            return (
                f"In {runs}, the weights depended on the {data} only through noised sums, as in "
                f"{self.claim()}. This is no proof of privacy: other data may take other paths."
            )
        verb = "refuted" if result.verdict == "violated" else "did not settle"
        return f"{result.cause} So {runs} {verb} {self.claim()}."

    def _measured(self) -> str:
        result = self.result
        if result.epsilon_upper is None:
            return "could not explain its weights by noised sums, so they give no epsilon."
        observed = {one.name: one.observed for one in result.inspections}
        rate = observed["sampling rate"]
        law = f"Poisson sampling at the rate {rate if isinstance(rate, str) else f'{rate:.4g}'}"
        return (
            f"measured {observed['steps']:,} noised steps, with a noise multiplier of "
            f"{result.apparent_noise_multiplier:.4g} and "
            f"{law if observed['sampling'] == 'Poisson' else 'no amplification by sampling'}. That "
            f"mechanism has an epsilon of at most {up(result.epsilon_upper)} at delta "
            f"{result.delta:g}."
        )

    def scope(self) -> Scope:
        loaded = "Tuning, and what was spent on weights that it loads."
        is_marked = self.result.premises["preprocessing"] != "not-checked"
        return Scope(
            [
                f"The script itself, on its own model and data, in {self.result.models} runs.",
                "Its weights on other records, with every noised value held the same.",
            ],
            [
                loaded if is_marked else BEFORE_TRAINING,
                "Paths that these runs did not take, and whatever else the script releases.",
                _NO_ATTACK,
            ],
        )


class InspectionsText(AuditText):
    """A stored check that inspected Opacus's objects, and made no paired runs."""

    name = "script check"
    watches = True

    def noise_caption(self) -> str:
        return (
            "This is the deviation of the noise that the optimizer added, over the norm that its "
            f"clipping really used. {UNDER_A_SCHEDULE}"
        )

    def subject(self) -> str:
        count = self.result.models
        return f"The inspections of {'one run' if count == 1 else f'{count} runs'}"

    def refutation(self) -> str:
        if (self.result.p_value or 0) > self.result.false_alarm:
            return f"{self.subject()} refuted {self.claim()}."
        return super().refutation()

    def proven(self) -> str:
        return ""

    def scope(self) -> Scope:
        return Scope(
            [
                "The script itself, on its own model and data.",
                f"The {len(self.result.inspections)} premises of its accountant, in the table.",
            ],
            [
                BEFORE_TRAINING,
                "Paths that this run did not take, and whatever else the script releases.",
                _NO_ATTACK,
            ],
        )
