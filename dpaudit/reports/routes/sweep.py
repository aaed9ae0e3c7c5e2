"""Several audits under one verdict."""

from dataclasses import dataclass

from dpaudit.reports.routes.base import AuditText, Scope, Text
from dpaudit.reports.wording import percent
from dpaudit.results.schema import Collection


@dataclass(frozen=True)
class SweepText(Text):
    result: Collection
    points: list[AuditText]

    def explanation(self) -> str:
        result, count = self.result, len(self.points)
        if result.verdict is None:
            return f"These {count} audits give lower bounds only."
        level = f"One false-alarm level of {percent(result.false_alarm)} covers all {count} audits."
        if result.verdict == "violated":
            return f"At least one claim was refuted. {level}"
        if result.verdict == "consistent":
            return f"No claim was refuted, which is no proof of privacy. {level}"
        unsettled = sum(point.verdict not in ("consistent", None) for point in result.points)
        return f"No claim was refuted, but {unsettled} of the audits settled too little. {level}"

    def scope(self) -> Scope:
        each = [point.scope() for point in self.points]
        tested = dict.fromkeys(words for one in each for words in one.tested)
        untested = dict.fromkeys(words for one in each for words in one.untested)
        count = f"{len(each)} settings, each by an audit of its own:"
        return Scope([count, *tested], [*untested, "Any setting between or beyond those."])
