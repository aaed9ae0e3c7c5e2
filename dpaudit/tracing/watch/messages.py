"""What ranks tell each other: their steps, and all that is known of the tensors that they send.

A batch, a step and a sum have one key on every rank, and a draw is known by its generator's state.
The first rank counts everyone's releases, and counts once those that several have made alike.
"""

import collections
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpaudit.core.errors import AuditError
from dpaudit.tracing.ledger import Key
from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.draws import DrawWatch
from dpaudit.tracing.watch.forms import Draw, Span
from dpaudit.tracing.watch.labels import CONSTANT, Label
from dpaudit.tracing.watch.ranks import Ranks
from dpaudit.tracing.watch.releases import DataSum, ReleaseUse
from dpaudit.tracing.watch.state import WatchState, as_array

_REMEMBERED = 10_000
_END, _STOPPED = "end", "stopped"
_FIELDS = operator.attrgetter("site", "line", "state", "seed", "is_early")


class Known(NamedTuple):
    """A tensor's label and spans, with plain values in place of batches, draws and sums."""

    label: Label | None
    spans: list[Span]


@dataclass
class Message:
    operation: str
    tensors: Sequence[Known] = ()
    sums: dict[Any, Any] = field(default_factory=dict)
    """For each sum in those, its noise's deviation, its age and its values."""
    draws: Sequence[Any] = ()
    """Poisson draws, for ranks that are sent their rows."""
    steps: Sequence[Any] = ()
    releases: Sequence[ReleaseUse] = ()


class Messages:
    def __init__(self, state: WatchState, ranks: Ranks, draws: DrawWatch) -> None:
        self.state, self.ranks, self.draws, self.linear = state, ranks, draws, draws.linear
        self.batches, self.releases = draws.batches, draws.linear.releases
        self.told: collections.Counter[int] = collections.Counter()
        """The number of steps that each peer has been sent."""
        self.ended: dict[int, str] = {}
        self.outbox: list[ReleaseUse] = []
        self.counted: collections.OrderedDict[int, list[tuple[int, ReleaseUse]]]
        self.counted = collections.OrderedDict()
        """By the state of each draw, the releases that used it, with their ranks."""

    def watch(self) -> None:
        count = self.releases.count

        def post(release: ReleaseUse) -> None:
            if self.state.rank:
                self.outbox.append(release)
            if self.state.rank or self._is_new(release, 0):
                count(release)

        self.count, self.releases.count = count, post  # type: ignore[method-assign]

    def exchange(self, message: Message, group: Sequence[int]) -> dict[int, Message]:
        """The messages of the group's other ranks, which must be at the same operation."""
        state, peers = self.state, sorted(set(group) - {self.state.rank})
        sending = self.ranks.send({peer: self._for(peer, message) for peer in peers})
        found = {peer: self._from(peer) for peer in peers}
        for peer, other in found.items():
            if other.operation == _STOPPED:
                state.stop()
            if other.operation != message.operation:
                theirs = "has ended" if other.operation == _END else f"is in {other.operation}"
                raise AuditError(
                    f"The script's ranks are out of step, and would hang: rank {state.rank} waits "
                    f"in {message.operation} at {state.line()}, but rank {peer} {theirs}."
                )
        sending.join()
        return found

    def finish(self) -> None:
        """Wait for every rank's last message."""
        last = Message(_STOPPED if self.state.ledger.stopped else _END)
        sending = self.ranks.send({peer: self._for(peer, last) for peer in self.ranks.peers})
        for peer in sorted(self.ranks.peers):
            while peer not in self.ended:
                self._from(peer)
        sending.join()

    def _for(self, peer: int, message: Message) -> Message:
        steps = self.state.ledger.steps
        new, self.told[peer] = steps[max(0, self.told[peer] - 1) :], len(steps)
        told = [
            (one.key, one.line, self._chain(one.chain), [*map(self.batches.described, one.batches)])
            for one in new
        ]
        releases, self.outbox = ([], self.outbox) if peer else (self.outbox, [])
        return replace(message, steps=told, releases=releases)

    def _from(self, peer: int) -> Message:
        if peer in self.ended:
            return Message(self.ended[peer])
        message: Message = self.ranks.receive(peer)
        if message.operation in (_END, _STOPPED):
            self.ended[peer] = message.operation
        for key, line, first, batches in message.steps:
            chains = [self.releases.steps[first].chain] if first in self.releases.steps else []
            step = self.releases.step_of(key, chains, line)
            self.batches.count_in(step, frozenset(filter(None, map(self.batches.named, batches))))
        for release in message.releases:
            if self._is_new(release, peer):
                self.count(release)
        return message

    def _is_new(self, release: ReleaseUse, rank: int) -> bool:
        """Whether no other rank has made it too. Noise that they share otherwise is a fault."""
        ledger, alike, shared = self.state.ledger, set(), []
        for draw, start in release.noise:
            for other in (one for by, one in self.counted.get(draw, ()) if by != rank):
                for by in (at - start for one, at in other.noise if one == draw):
                    if -other.length < by < release.length:
                        is_same_noise = other.noise == _shifted(release.noise, by)
                        if is_same_noise and other.content == _shifted(release.content, by):
                            alike.add((max(0, by), min(release.length, by + other.length)))
                        else:
                            shared.append(is_same_noise)
        if sum(stop - start for start, stop in alike) >= release.length:
            return False
        if shared or alike:
            found = any(shared), release.line
            ledger.shared_noise = max(ledger.shared_noise or found, found)
        for draw, _ in release.noise:
            self.counted.setdefault(draw, []).append((rank, release))
        while len(self.counted) > _REMEMBERED:
            self.counted.popitem(last=False)
        return True

    def _chain(self, chain: int) -> Key:
        return self.releases.firsts[self.releases.chain(chain)]

    def packed(self, operation: str, tensors: Sequence[Tensor]) -> Message:
        message = Message(operation)

        def named(one: DataSum) -> Any:
            if (name := (one.key, one.checksum)) not in message.sums:
                values = None if one.values is None else as_array(one.values)
                message.sums[name] = one.step.deviations[one.group], one.age, values
            return name

        def known(tensor: Tensor) -> Known:
            spans = _renamed(self.linear.spans(tensor) or [], _FIELDS, named)
            if label := labels.label_of(tensor):
                batches = frozenset(self.batches.described(one.key) for one in label.batches)
                chains: Any = frozenset(map(self._chain, label.chains))
                label = label._replace(batches=batches, chains=chains)
            return Known(label, spans)

        message.tensors = [known(tensor) for tensor in tensors]
        return message

    def unpacked(self, message: Message, place: int, rank: int) -> Known:
        """One tensor of `rank`'s message, in this rank's own terms."""
        label, theirs = message.tensors[place]
        spans = _renamed(theirs, self._draw, lambda name: self._sum(name, message, rank))
        if label is not None:
            batches = frozenset(filter(None, map(self.batches.named, label.batches)))
            chains = frozenset(self.releases.steps[key].chain for key in label.chains)
            label = label._replace(batches=batches, chains=chains)
        return Known(CONSTANT if label == CONSTANT else label, spans)

    def _draw(self, fields: Any) -> Draw:
        return self.draws.by_state.get(fields[2]) or self.draws.keep(Draw(*fields))

    def _sum(self, name: Any, message: Message, rank: int) -> DataSum:
        (key, checksum), (deviation, age, values) = name, message.sums[name]
        found = self.releases.opened(key[0])
        for one in found.sums:
            if (one.key[:4], one.checksum) == (key[:4], checksum):
                return one
        group = self.releases.group(found.step, deviation)
        one = DataSum((*key[:4], key[4] if key[4:] else rank), found.step, group, found.places, age)
        one.values, one.checksum = None if values is None else torch.from_numpy(values), checksum
        found.sums.append(one)
        return one


def _shifted(terms: frozenset[tuple[Any, int]], by: int) -> frozenset[tuple[Any, int]]:
    return frozenset((one, at + by) for one, at in terms)


def _renamed(
    spans: list[Span], of_draw: Callable[[Any], Any], of_sum: Callable[[Any], Any]
) -> list[Span]:
    found = []
    for span in spans:
        noise = {(of_draw(draw), at, order): c for (draw, at, order), c in span.form.noise.items()}
        sums = {(of_sum(one), at, version): c for (one, at, version), c in span.form.sums.items()}
        found.append(span._replace(form=replace(span.form, noise=noise, sums=sums)))
    return found
