"""The runs of a correct script as plain values, for a test to spoil in one way."""

from dataclasses import replace
from pathlib import Path

from dpaudit.tracing import design, evidence
from dpaudit.tracing.ledger import Dependency, Ledger, NoisedStep, Output, RunSpec, SampledTable
from dpaudit.tracing.pairs import PairedRun, Runs
from dpaudit.verdicts.claim import ClaimSettings

CLAIM = {"noise_multiplier": 1.0, "sample_rate": 0.01, "steps": 14}


def ledger(squares=lambda index: [0.0], weights=b"w", deviations=(1.0,), seed=1):
    steps = [
        NoisedStep(("draw", i), "train.py:9", (("draw", i),), ("data",), 0.01, 30, entries=10)
        for i in range(14)
    ]
    steps = [replace(s, deviations=[*deviations], squares=squares(s.key[1])) for s in steps]
    rows = frozenset([Dependency("rows", "data")] * (weights != b"w"))
    saved = Output({"fc": weights}, {}, {"fc": (10,)}, {"fc": rows}, {"fc": ""}, is_noised=True)
    tables, outputs = {"data": SampledTable(3000)}, {"model.pt": saved}
    return Ledger(steps, tables, outputs, has_backward=True, is_amplified=True, seeds={seed << 50})


def runs(shift=lambda role: [1.0], weights=b"w", deviations=(1.0,)):
    """`shift(role)` gives the squared shifts of a step from which a record is left out.

    `weights` stands for what the script saves on other data.
    """
    watch, reference = ledger(deviations=deviations), ledger(deviations=deviations, seed=2)
    spec = RunSpec(Path(), (), Path(), roles=design.roles(watch, 1e-5))

    def squares(index):
        role = spec.roles["draw", index]
        return [0.0] * len(deviations) if role.place is None else shift(role)

    others = ledger(lambda _: [9.0] * len(deviations), weights, deviations)
    found = Runs(watch, private=frozenset(["data"]), other_data=PairedRun(reference, others, spec))
    found.left_out = [PairedRun(reference, ledger(squares, deviations=deviations), spec)]
    return found


def paired(found, other=None, **how):
    """A further run beside the reference of `found`. By default it shows no difference."""
    return PairedRun(found.reference, other or ledger(), replace(found.other_data.spec, **how))


def judged(found, repeats=True, claim=CLAIM):
    return evidence.evidence(found, ClaimSettings.of(**claim), lambda pair, repeat: repeats)[0]
