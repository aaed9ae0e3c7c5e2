"""The routes that attack trained models."""

from dpaudit.reports.routes.base import BEFORE_TRAINING, STRONGER, AuditText, Scope

_OBSERVERS = {
    "final-model": "sees only the final weights",
    "known-directions": "sees the final weights and each step's random directions",
    "transcript": "sees every step's noisy sum",
}
_ALSO_SEEN = {
    "known-directions": ", with their directions known,",
    "transcript": ", with every step seen,",
}


class RecipeText(AuditText):
    name = "trained models"

    def subject(self) -> str:
        return super().subject() + _ALSO_SEEN.get(self.result.threat_model, "")

    def scope(self) -> Scope:
        result = self.result
        return Scope(
            [
                f"{result.models:,} models that dpaudit trained, each with or without a canary by "
                f"a fair coin, under {result.adjacency} adjacency.",
                f"An attack that {_OBSERVERS.get(result.threat_model, result.threat_model)}.",
            ],
            ["Any other implementation of this mechanism, such as a training script.", STRONGER],
        )


class ProbesText(AuditText):
    name = "function check"

    def subject(self) -> str:
        return "The probes"

    def refutation(self) -> str:
        if (self.result.p_value or 0) > self.result.false_alarm:
            return f"Paired runs of the code refuted {self.claim()}."
        return super().refutation()

    def detects(self, shortfall: int) -> str:
        if self.result.noise_is_measured:
            return f"Paired runs would detect noise that is {shortfall}% too small."
        return super().detects(shortfall)

    def scope(self) -> Scope:
        return Scope(
            [f"The code's final models on crafted records, by {len(self.result.probes)} probes."],
            ["The code on its real model and data, or with other settings.", BEFORE_TRAINING],
        )


class GaugeText(AuditText):
    name = "gauge"

    def finding(self) -> str:
        limit = "Only the gauge's own tensor was measured, and not the model's other tensors."
        return f"{super().finding()} {limit}"

    def subject(self) -> str:
        return f"The gauge in {self.models()}"

    def scope(self) -> Scope:
        gauge = self.result.gauge
        assert gauge is not None
        return Scope(
            [
                f"The noise on {gauge.weights:,} added weights, against the push of "
                f"{gauge.records:,} planted records, in one trained model."
            ],
            [
                "The noise on the model's other tensors, and the clipping of real records.",
                "The sampling rate and steps apart from the noise, and how batches were drawn.",
                BEFORE_TRAINING,
            ],
        )


class MembershipText(AuditText):
    name = "membership"

    def scope(self) -> Scope:
        count = self.result.members + self.result.non_members
        tested = f"Membership inference on {count:,} records of {self.models()}."
        return Scope([tested], [STRONGER, BEFORE_TRAINING])


class CanariesText(MembershipText):
    name = "canaries"


class ScoresText(AuditText):
    name = "supplied scores"

    def scope(self) -> Scope:
        return Scope(
            ["How well the given scores or guesses tell members from non-members."],
            [
                "How they were made, and whether membership was drawn as the bounds assume.",
                STRONGER,
            ],
        )
