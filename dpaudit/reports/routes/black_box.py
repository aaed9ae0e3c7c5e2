"""The route that searches a function's outputs for a witness."""

from dpaudit.reports.routes.base import BEFORE_TRAINING, ONLY_LOWER, AuditText, Scope, joined

_FOR = {
    "add-remove": "adding or removing a record",
    "replace-one": "replacing a record",
    "given": "the given neighbours",
}


class BlackBoxText(AuditText):
    name = "black-box check"

    def finding(self) -> str:
        result, proven = self.result, self.proven()
        if result.witness is None:
            return proven
        if result.claim is None:
            return f"{proven} {ONLY_LOWER}"
        stated = f"{self.claim()} for {_FOR[result.adjacency or '']}"
        runs = f"{result.models:,} counted runs"
        if result.verdict == "violated":
            words = (
                f"In {runs}, an event's frequencies on two neighbouring data sets differed by more "
                f"than is possible under {stated}."
            )
            return joined(words, self.by_chance(), proven, result.cause)
        words = f"The strongest event that the search found did not refute {stated}, in {runs}."
        if result.verdict == "consistent":
            words += " This is no proof of privacy: other data or other events may leak more."
        return joined(words, result.cause or self.power(), proven)

    def detects(self, shortfall: int) -> str:
        return (
            "We estimate that it would refute the claim, four times in five, if the function had "
            f"{shortfall}% less noise than it has."
        )

    def scope(self) -> Scope:
        is_given = self.result.adjacency == "given"
        pairs = "the given pairs" if is_given else "the pairs that a search tried"
        return Scope(
            [f"Whatever the function returns or raises, on {pairs}."],
            [
                "Other pairs, events too rare for these runs, and stronger attacks than this one.",
                "Its running time, what it prints or writes, and the last bits of its floats.",
                BEFORE_TRAINING,
            ],
        )
