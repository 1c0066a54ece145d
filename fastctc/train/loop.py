"""The training loop."""

import math
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

import fastctc
from fastctc.train.batches import Share, global_batch, seed_for
from fastctc.train.checkpoint import State
from fastctc.train.parallel import World, rank, whole
from fastctc.train.run_folder import RunFolder
from fastctc.train.stopwatch import Stopwatch
from fastctc.train.task import Task


def _is_due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)


class Trainer:
    def __init__(self, options: Namespace, task: Task, world: World, folder: RunFolder) -> None:
        self.options, self.task, self.world, self.folder = options, task, world, folder
        self.model = world.wrap(task)
        self.microbatch_size = options.microbatch_size or -(-options.batch_size // world.size)
        self.parameters = [p for p in task.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.parameters, weight_decay=options.weight_decay, fused=True, **task.adam
        )
        scaled = options.precision == "fp16"
        self.scaler = torch.amp.GradScaler(world.device.type, task.loss_scale, enabled=scaled)
        self.state = State(task, self.optimizer, self.scaler)
        task.check_model()
        if world.shards:  # or the root would keep its gathered weights, and miss a checkpoint's
            self.model.reshard()

    def run(self) -> None:
        options, folder = self.options, self.folder
        done = folder.restore(self.state)
        if options.eval and done == 0:
            self.evaluate(0)
        steps = range(done + 1, options.steps + 1)
        bar = tqdm(steps, initial=done, total=done + len(steps), disable=rank() > 0)
        with bar, ThreadPoolExecutor(1) as loader:
            upcoming = loader.submit(self.load, done + 1)
            for step in bar:
                clock = Stopwatch(self.world.device)
                share, upcoming = upcoming.result(), loader.submit(self.load, step + 1)
                record = self.step(step, share, clock)
                folder.log("metrics", {"step": step} | record | share.counts | clock.seconds())
                bar.set_postfix(loss=record["loss"], refresh=False)
                if options.eval and _is_due(step, options.eval_every, options.steps):
                    self.evaluate(step)
                if _is_due(step, options.save_every, options.steps):
                    folder.save(step, self.state, options.keep)
        folder.export(self.task, self.state.gather())

    def load(self, step: int) -> Share:
        options = self.options
        examples = global_batch(self.task.examples, options.seed, step, options.batch_size)
        seed = None if options.no_augment else seed_for(options.seed, step)
        share = Share(self.task, examples, self.world.size, self.microbatch_size, seed)
        share.microbatches = list(share.microbatches)
        return share

    def step(self, step: int, share: Share, clock: Stopwatch) -> dict[str, Any]:
        options = self.options
        lr = options.lr * self.task.share_of_peak(step, options.warmup)
        normalizers = self.normalizers(share)
        clock.lap("data")
        if not any(normalizers):
            return dict(loss=0.0, grad_norm=0.0, skipped=True, skip_reason="no targets", lr=lr)

        torch.manual_seed(seed_for("dropout", options.seed, step, rank()))
        self.model.train()
        results = []
        for number, batch in enumerate(share.microbatches, 1):
            # Replicas exchange gradients after the last microbatch only. Shards do after each, so
            # that no rank holds whole gradients.
            last = number == len(share.places)
            if self.world.shards:
                self.model.set_requires_all_reduce(last)
            with nullcontext() if last else getattr(self.model, "no_sync", nullcontext)():
                result = self.forward(batch, normalizers)
                clock.lap("forward")
                self.scaler.scale(result["loss"]).backward()
                clock.lap("backward")
            results.append({name: value.detach() for name, value in result.items()})

        # Both are the same on every rank, so all of them skip or none does.
        self.scaler.unscale_(self.optimizer)
        norm, losses = self.gradient_norm(), self.add_up(results)
        skipped = not (math.isfinite(norm) and math.isfinite(losses["loss"]))
        if not skipped:
            if 0 < options.clip < norm:
                torch.nn.utils.clip_grads_with_norm_(self.parameters, options.clip, norm)
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
        clock.lap("optimizer")
        reason = {"skip_reason": "not finite"} if skipped else {}
        return losses | dict(grad_norm=float(norm), skipped=skipped, **reason, lr=lr)

    def normalizers(self, share: Share) -> list[float]:
        """With these as divisors, the ranks' mean gradient is that of the global batch's mean."""
        totals = torch.tensor(share.totals, dtype=torch.float64)
        return [float(fastctc.global_normalizer(total)) for total in totals]

    def forward(self, batch: Any, normalizers: list[float]) -> Any:
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.options.precision)
        with torch.autocast(self.world.device.type, dtype, enabled=dtype is not None):
            return self.model(batch, normalizers)

    def gradient_norm(self) -> Tensor:
        grads = [p.grad for p in self.parameters if p.grad is not None]
        if self.world.device.type == "cpu":
            # torch's float32 norm of a whole embedding is off by 1e-3 here, and a shard's by less.
            grads = [(g.norm(dim=-1) if g.dim() > 1 else g).double() for g in grads]
        return whole(torch.nn.utils.get_total_norm(grads))

    def add_up(self, rows: list[dict[str, Tensor]]) -> dict[str, float]:
        """Over the microbatches and the ranks. As with gradients, losses are the ranks' mean."""
        values = torch.stack([torch.stack([v.double() for v in r.values()]) for r in rows]).sum(0)
        if dist.is_initialized():
            dist.all_reduce(values)
        sums = zip(rows[0], values.tolist(), strict=True)
        return {name: v / self.world.size if name.startswith("loss") else v for name, v in sums}

    @torch.no_grad()
    def evaluate(self, step: int) -> None:
        self.model.eval()
        share = Share(self.task, self.task.held_out, self.world.size, self.microbatch_size)
        normalizers = self.normalizers(share)
        sums = self.add_up([self.forward(batch, normalizers) for batch in share.microbatches])
        sums["loss"] = sums["loss"] if any(normalizers) else math.nan
        results = self.task.summarize(sums | share.counts)
        self.folder.log("eval", {"step": step} | results)
        if rank() == 0:
            shown = ", ".join(f"{name} {value:.4g}" for name, value in results.items())
            tqdm.write(f"evaluation at step {step}: {shown}")
