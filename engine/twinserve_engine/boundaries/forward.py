"""Runs a checked plan. On one rank that is only add + norm between the blocks."""

import torch
from torch import Tensor

from twinserve_engine.boundaries.check import check_plan
from twinserve_engine.boundaries.fused import open_fused_entries
from twinserve_engine.boundaries.plan import Policy, Stack, build_plan
from twinserve_engine.boundaries.rows import StepRows
from twinserve_engine.boundaries.steps import (
    AddAndNormalize,
    AllGather,
    AllReduce,
    Compute,
    FoldResidual,
    KeepResidualRows,
    KeepRows,
    MixAndNormalize,
    Normalize,
    ReduceAddAndNormalize,
    ReduceScatter,
    SpreadOverWorld,
    StartStreams,
)
from twinserve_engine.loading import LoadedModel
from twinserve_engine.ranks.communicator import Communicator
from twinserve_engine.ranks.topology import Scope
from twinserve_kernels.batch import Batch


class Forward:
    def __init__(
        self, loaded: LoadedModel, communicator: Communicator, stack: Stack, policy: Policy
    ) -> None:
        self._plan = build_plan(stack, policy)
        check_plan(self._plan, stack)
        self._scopes = stack.stages
        self._model = model = loaded.model
        self._caches = loaded.pool.shard.layer_caches
        self._communicator = communicator
        fuses = loaded.fuses_all_reduce
        self._fused_entries = open_fused_entries(model, communicator) if fuses else []

    def __call__(self, rows: StepRows) -> Tensor:
        """A rank with no rows runs no kernel, but joins every collective that has any."""
        model, ranks = self._model, self._communicator
        x = residual = model.embed(rows.batch)
        # With residual streams, the weights with which the running block's output will join them.
        mixing = None
        for step in self._plan:
            match step:
                case Compute(stage):
                    x = model.run_stage(stage, x, rows.of(self._scopes[stage]), self._caches[stage])
                case Normalize(scope, stage):
                    residual = x
                    if len(x):
                        x = model.kernels.norm(x, model.norms[stage], rows.of(scope).batch)
                case AddAndNormalize(scope, stage):
                    x = self._add_and_normalize(residual, x, stage, rows.of(scope).batch)
                case StartStreams(scope, stage) | MixAndNormalize(scope, stage) if len(x):
                    kernels, batch = model.kernels, rows.of(scope).batch
                    streams = None if mixing is None else residual
                    residual = kernels.write_streams(streams, mixing, x, batch)
                    reader = model.connections[stage], model.norms[stage]
                    x, mixing = kernels.read_streams(residual, *reader, batch)
                case AllReduce(scope):
                    x = ranks.all_reduce(x, scope)
                case ReduceAddAndNormalize(scope, stage):
                    if entry := next((e for e in self._fused_entries if e.takes(x)), None):
                        x = entry(residual, x, model.config.residual_scale, model.norms[stage])
                    else:
                        x = ranks.all_reduce(x, scope)
                        x = self._add_and_normalize(residual, x, stage, rows.of(scope).batch)
                case ReduceScatter(scope, padded):
                    x = ranks.reduce_scatter(x, scope, rows.counts(scope), padded)
                case AllGather(scope):
                    x = ranks.all_gather(x, scope, rows.counts(scope))
                case KeepRows(source, target):
                    x = x[rows.span(target, within=source)]
                case KeepResidualRows(source, target):
                    span = rows.span(target, within=source)
                    residual, mixing = residual[span], None if mixing is None else mixing[span]
                case FoldResidual(scope):
                    x *= model.config.residual_scale
                    own = residual[rows.span(Scope.RANK, within=scope)]
                    x[rows.span(Scope.RANK, within=Scope.REPLICA)].add_(own)
                case SpreadOverWorld():
                    span = rows.span(Scope.REPLICA, within=Scope.WORLD)
                    after = sum(rows.counts(Scope.WORLD)) - span.stop
                    x = torch.nn.functional.pad(x, (0, 0, span.start, after))
        return x

    def logits(self, x: Tensor, batch: Batch, out: Tensor) -> None:
        """Every rank of the replica gets them all, and so samples the same tokens."""
        vocabulary = self._communicator.topology.attention
        if vocabulary.size == 1:
            self._model.logits(x, batch, out)
            return
        own = out.new_empty((len(x), self._model.shard.vocab_size))
        self._model.logits(x, batch, own)
        parts = self._communicator.all_gather(own, vocabulary.scope).unflatten(0, (-1, len(x)))
        out.copy_(parts.transpose(0, 1).flatten(1)[:, : out.shape[1]])

    def _add_and_normalize(self, residual: Tensor, x: Tensor, stage: int, batch: Batch) -> Tensor:
        model = self._model
        if not len(x):
            return x
        scale, norm = model.config.residual_scale, model.norms[stage]
        return model.kernels.add_norm(residual, x, scale, norm, batch)
