"""The training loop.

A step's loss is the weighted mean over all of its targets, however they are divided among the
processes and their microbatches:

    loss = sum(weight * target's loss) / sum(weight)

Averaging the microbatches' own means would be wrong, as a target in a short microbatch would count
for more than one in a long microbatch. So the divisor is found first, from the labels alone, and
every microbatch divides its *sum* by that same number. Gradients then simply add up.

DDP, FSDP and HSDP all average the gradients over the processes, where we want their sum. To make up
for that, `fastctc.global_normalizer` gives the step's total weight divided by the number of
processes. The same loop is therefore right under each of them, and in a single process.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

import fastctc
from fastctc.train.optimizer import Optimizer
from fastctc.train.options import Options
from fastctc.train.parallel.batches import Share, global_batch, seed_for, share_of
from fastctc.train.parallel.processes import World, rank
from fastctc.train.parallel.strategies import accumulating, parallelize, reshard
from fastctc.train.run.checkpoint import State
from fastctc.train.run.folder import RunFolder
from fastctc.train.stopwatch import Stopwatch
from fastctc.train.task import AnyTask

_AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class StepResult(NamedTuple):
    losses: dict[str, float]
    grad_norm: float
    lr: float
    skip_reason: str | None = None

    def for_log(self) -> dict[str, object]:
        fields: dict[str, object] = dict(self.losses)
        fields["grad_norm"] = self.grad_norm
        fields["skipped"] = self.skip_reason is not None
        if self.skip_reason is not None:
            fields["skip_reason"] = self.skip_reason
        fields["lr"] = self.lr
        return fields


class Trainer:
    """Every rank has one, and calls the same methods in the same order."""

    def __init__(self, options: Options, task: AnyTask, world: World, folder: RunFolder) -> None:
        self.options = options
        self.task = task
        self.world = world
        self.folder = folder
        self.microbatch_size = options.microbatch_size or math.ceil(options.batch_size / world.size)

        self.module = parallelize(task.model, world)
        self.optimizer = Optimizer(task.model.module, options, task.recipe, world.device)
        self.state = State(task.model.module, self.optimizer)
        task.model.check()
        # If the check ran the model, FSDP still holds the weights that it gathered, and would use
        # them in place of a checkpoint's.
        reshard(self.module)

    def run(self) -> None:
        options = self.options
        done = self.folder.restore(self.state)
        if options.eval and done == 0:
            self.evaluate(0)

        steps = range(done + 1, options.steps + 1)
        progress = tqdm(steps, initial=done, total=done + len(steps), disable=rank() > 0)
        with progress, ThreadPoolExecutor(1) as loader:
            upcoming = loader.submit(self.load, done + 1)
            for step in progress:
                clock = Stopwatch(self.world.device)
                share, microbatches = upcoming.result()
                upcoming = loader.submit(self.load, step + 1)

                result = self.step(step, share, microbatches, clock)

                line = {"step": step, **result.for_log(), **share.counts, **clock.seconds()}
                self.folder.log("metrics", line)
                progress.set_postfix(loss=result.losses["loss"], refresh=False)
                if options.eval and self.is_due(step, options.eval_every):
                    self.evaluate(step)
                if self.is_due(step, options.save_every):
                    self.folder.save(step, self.state, options.keep)

        self.folder.export(self.task.model, self.state.gather())

    def is_due(self, step: int, every: int) -> bool:
        return step == self.options.steps or (every > 0 and step % every == 0)

    def load(self, step: int) -> tuple[Share, list[object]]:
        """This rank's share of a step's examples, and the microbatches that they make."""
        options = self.options
        data = self.task.data
        examples = global_batch(data.examples, options.seed, step, options.batch_size)
        seed = None if options.no_augment else seed_for(options.seed, step)
        share = share_of(examples, self.world.size, self.microbatch_size, seed)
        return share, [data.collate(part.examples, part.seeds) for part in share.parts]

    def step(
        self, step: int, share: Share, microbatches: Sequence[object], clock: Stopwatch
    ) -> StepResult:
        lr = self.optimizer.learning_rate(step)

        # 1. Agree on the divisors, before any microbatch runs.
        normalizers = self.normalizers(share)
        clock.lap("data")
        if not any(normalizers):
            return StepResult({"loss": 0.0}, grad_norm=0.0, lr=lr, skip_reason="no targets")

        # 2. Add up the microbatches' gradients. Nothing here divides by their number.
        torch.manual_seed(seed_for("dropout", self.options.seed, step, rank()))
        self.module.train()
        measurements = []
        for number, batch in enumerate(microbatches, 1):
            with accumulating(self.module, is_last=number == len(microbatches)):
                measured = self.forward(batch, normalizers)
                clock.lap("forward")
                self.optimizer.backward(measured["loss"])
                clock.lap("backward")
            measurements.append({name: value.detach() for name, value in measured.items()})

        # 3. Update the weights. The norm and the loss are the same on every rank, so either all
        # of them skip the update or none does.
        norm = self.optimizer.unscale_and_measure()
        losses = self.add_up(measurements)
        is_finite = math.isfinite(norm) and math.isfinite(losses["loss"])
        if is_finite:
            self.optimizer.update(lr, norm)
        self.optimizer.finish_step()
        clock.lap("optimizer")
        return StepResult(losses, float(norm), lr, skip_reason=None if is_finite else "not finite")

    def normalizers(self, share: Share) -> list[float]:
        """For each mean in the loss, the total weight on all ranks, divided by their number."""
        totals = torch.tensor(share.totals, dtype=torch.float64)
        return [float(fastctc.global_normalizer(total)) for total in totals]

    def forward(self, batch: object, normalizers: list[float]) -> dict[str, Tensor]:
        dtype = _AUTOCAST_DTYPES[self.options.precision]
        with torch.autocast(self.world.device.type, dtype, enabled=dtype is not None):
            return self.task.objective.measure(self.module, batch, normalizers)

    def add_up(self, measurements: list[dict[str, Tensor]]) -> dict[str, float]:
        """Adds what was measured over the microbatches, and over the ranks."""
        rows = []
        for measured in measurements:
            rows.append(torch.stack([value.double() for value in measured.values()]))
        summed = torch.stack(rows).sum(0)
        if dist.is_initialized():
            dist.all_reduce(summed)

        sums: dict[str, float] = dict(zip(measurements[0], summed.tolist(), strict=True))
        for name in sums:
            if name.startswith("loss"):
                sums[name] /= self.world.size  # Like its gradient, a loss is the ranks' mean.
        return sums

    @torch.no_grad()
    def evaluate(self, step: int) -> None:
        """Measures the held-out data as one large step, loading a microbatch at a time."""
        data = self.task.data
        share = share_of(data.held_out, self.world.size, self.microbatch_size)
        normalizers = self.normalizers(share)
        self.module.eval()
        batches = (data.collate(part.examples, part.seeds) for part in share.parts)
        sums = self.add_up([self.forward(batch, normalizers) for batch in batches])
        if not any(normalizers):
            sums["loss"] = math.nan

        results = self.task.objective.summarize({**sums, **share.counts})
        self.folder.log("eval", {"step": step, **results})
        if rank() == 0:
            shown = ", ".join(f"{name} {value:.4g}" for name, value in results.items())
            tqdm.write(f"evaluation at step {step}: {shown}")
