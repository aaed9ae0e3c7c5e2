"""The baseline: a real record with a wrong label, found by its loss."""

from dpaudit.adversaries.base import Adversary, Setup, Strategy
from dpaudit.core.errors import AuditError
from dpaudit.core.events import sensitivity
from dpaudit.core.training import Canary


class MislabelledLoss(Adversary):
    """A training record with a wrong label, scored by minus its final loss."""

    name: str = "loss"

    def prepare(self, setup: Setup) -> Strategy:
        from dpaudit.attacks.loss import LowLoss
        from dpaudit.engine.network import NetworkRecords

        shared, classes = setup.problem.shared, setup.problem.classes
        if not isinstance(shared, NetworkRecords) or classes is None:
            raise AuditError("adversary.name: 'loss' needs a task whose records have classes.")
        row = int(setup.rng.integers(len(shared)))
        true = int(shared.targets[row])
        wrong = (true + int(setup.rng.integers(1, classes))) % classes
        labels = [wrong, true][: sensitivity(setup.mechanism.adjacency)]
        records = NetworkRecords(
            shared.network, shared.inputs[[row] * len(labels)], shared.targets.new_tensor(labels)
        )
        return Strategy(
            Canary(records),
            LowLoss(records),
            f"The canary is a copy of training record {row}, labelled {wrong} instead of {true}. "
            "The score is minus its loss.",
        )
