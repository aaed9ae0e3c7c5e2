"""Operations among ranks. Labels and noise travel with the tensors, and a sum stays one release."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from dpaudit.core.errors import AuditError
from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.labels import GRADIENT
from dpaudit.tracing.watch.messages import Known, Messages
from dpaudit.tracing.watch.state import WatchState

aten = torch.ops.aten
_KINDS = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "reduce": ("reduce_",),
    "reduce_scatter": (
        "reduce_scatter_",
        "_reduce_scatter_base_",
        "reduce_scatter_tensor_coalesced_",
    ),
    "broadcast": ("broadcast_",),
    "scatter": ("scatter_",),
    "gather": ("gather_",),
    "all_gather": ("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    "barrier": ("barrier", "monitored_barrier_"),
}
_KIND = {name: kind for kind, names in _KINDS.items() for name in names}
_SUM, _AVERAGE = 0, 1


class Collectives:
    def __init__(self, state: WatchState, messages: Messages) -> None:
        self.state, self.messages, self.linear = state, messages, messages.linear
        self.compute: Callable[..., Any]
        """What runs one of torch's operations under the watch."""

    def handle(self, func: Any, name: str, args: Sequence[Any]) -> Any:
        if name not in _KIND:
            raise AuditError(
                f"torch.distributed's {name.strip('_')} at {self.state.line()} cannot be followed. "
                f"These can: {', '.join(_KINDS)}."
            )
        kind = _KIND[name]
        named = dict(zip((one.name for one in func._schema.arguments), args, strict=False))
        group = dist.ProcessGroup.unbox(named["process_group"])
        members, own, root = (
            dist.get_process_group_ranks(group),
            group.rank(),
            named.get("root_rank"),
        )
        outputs = [*labels.tensors_in(args[0])]
        inputs = [*labels.tensors_in(args[1])] if "scatter" in kind or "gather" in kind else outputs
        if kind == "barrier" or (kind == "broadcast" and own != root):
            inputs = []
        message = self.messages.packed(kind, inputs)
        if kind in ("broadcast", "scatter") and own == root:
            message.draws = self.messages.batches.unshared_draws()
        theirs = self.messages.exchange(message, members)
        is_sent = [self._is_gradient(one) for one in message.tensors]
        self.state.ledger.joins_gradients |= any(is_sent) and kind != "broadcast"

        def known(rank: int, place: int) -> Known:
            if rank == own:
                return Known(labels.label_of(inputs[place]), self.linear.spans(inputs[place]) or [])
            return self.messages.unpacked(theirs[members[rank]], place, members[rank])

        if "reduce" in kind:
            parts = [[known(rank, at) for rank in range(len(members))] for at in range(len(inputs))]
            how = named["reduce_op"].op()
            totals = [self._total(*both, group, how) for both in zip(inputs, parts, strict=True)]
            result = _waited(func(*args))
            self._reduced(kind, totals, inputs, outputs, own, root in (None, own))
            return _done(result, outputs) if kind == "reduce_scatter" else result
        result = _waited(func(*args))
        if kind in ("broadcast", "scatter"):
            assert root is not None
            for place, output in enumerate(outputs if kind == "scatter" or own != root else ()):
                self._write(output, known(root, own if kind == "scatter" else place))
                for described, rows in theirs[members[root]].draws if own != root else ():
                    self.messages.batches.adopt_draw(described, rows, output)
        elif kind != "barrier" and outputs:
            pieces = outputs
            if len(outputs) < len(inputs) * len(members):
                pieces = [p for one in outputs for p in one.view(len(members), -1)]
            found = [known(rank, at) for at in range(len(inputs)) for rank in range(len(members))]
            for output in outputs:
                self.linear.write(output, [], None)
            for piece, one in zip(pieces, found, strict=True):
                self._write(piece, one)
        if "gather" in kind or kind == "scatter":
            self._hand_over(inputs)
        return result

    def _is_gradient(self, known: Known) -> bool:
        is_noised = any(span.form.sums and span.form.is_bare for span in known.spans)
        return is_noised or bool(
            known.label and known.label.batches and known.label.flags & GRADIENT
        )

    def _write(self, tensor: Tensor, known: Known) -> Tensor:
        return self.linear.write(tensor, known.spans, known.label)

    def _total(self, own: Tensor, parts: list[Known], group: Any, how: int) -> Tensor | Known:
        """The ranks' tensors added under the watch, or only their label if none has noise."""
        if not any(one.spans for one in parts):
            return Known(functools.reduce(labels.join, (one.label for one in parts)), [])
        tensors = [torch.empty_like(own, memory_format=torch.contiguous_format) for _ in parts]
        dist.all_gather(tensors, own.contiguous(), group)
        tensors = [torch.empty_like(own).copy_(one) for one in tensors]
        tensors = [self._write(*both) for both in zip(tensors, parts, strict=True)]
        if how not in (_SUM, _AVERAGE):
            for one in tensors:
                self.linear.use(one)
            return Known(functools.reduce(labels.join, map(labels.label_of, tensors)), [])
        self.state.is_in_collective = True
        try:
            total = functools.reduce(lambda a, b: self.compute(aten.add.Tensor, a, b), tensors)
        finally:
            self.state.is_in_collective = False
        return self.compute(aten.div.Tensor, total, len(parts)) if how == _AVERAGE else total

    def _reduced(
        self,
        kind: str,
        totals: list[Tensor | Known],
        inputs: list[Tensor],
        outputs: list[Tensor],
        own: int,
        is_receiver: bool,
    ) -> None:
        if kind != "all_reduce":
            self._hand_over(inputs)
        if len(totals) > len(outputs):  # One input for each rank.
            totals, own = [totals[own]], 0
        for total, output in zip(totals, outputs, strict=True):
            if isinstance(total, Known):
                self._write(output, total)
            elif not is_receiver:
                self.linear.write(output, [], labels.label_of(total))
            elif total.shape == output.shape:
                self.compute(aten.copy_.default, output, total)
            else:
                part = total.view(-1, output.numel())[own]
                self.compute(aten.copy_.default, output, part.view(output.shape))

    def _hand_over(self, tensors: Sequence[Tensor]) -> None:
        """The rank that receives these releases measures them."""
        for span in (span for tensor in tensors for span in self.linear.spans(tensor) or ()):
            for one, *_ in span.form.sums:
                one.is_used = True


def _waited(result: Any) -> Any:
    if (work := result[-1] if isinstance(result, tuple) else result) is not None:
        dist.Work.unbox(work).wait()
    return result


def _done(result: Any, outputs: list[Tensor]) -> Any:
    """The result with a handle that is finished. Gloo's own would write the outputs again."""
    (future := torch.futures.Future[Any]()).set_result(outputs)
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
    return (*result[:-1], work) if isinstance(result, tuple) else work
