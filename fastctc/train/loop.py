"""The training loop."""

import argparse
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_
from tqdm import tqdm

import fastctc
from fastctc.train.batches import Share, global_batch, seed_for
from fastctc.train.checkpoint import State
from fastctc.train.parallel import World, accumulating, reshard, whole
from fastctc.train.run_folder import RunFolder
from fastctc.train.stopwatch import Stopwatch
from fastctc.train.task import Task

_AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def _is_due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)


class Trainer:
    def __init__(
        self, options: argparse.Namespace, task: Task, world: World, folder: RunFolder
    ) -> None:
        self.options, self.task, self.world, self.folder = options, task, world, folder
        self.model = world.wrap(task)
        self.parameters = [p for p in task.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.parameters,
            betas=task.recipe.betas,
            eps=task.recipe.eps,
            weight_decay=options.weight_decay,
            fused=True,
        )
        self.scaler = torch.amp.GradScaler(
            world.device.type, task.recipe.loss_scale, enabled=options.precision == "fp16"
        )
        self.state = State(task.model, self.optimizer, self.scaler)
        task.check_model()
        reshard(self.model)

    def run(self) -> None:
        options, folder = self.options, self.folder
        done = folder.restore(self.state)
        if options.eval and done == 0:
            self.evaluate(0)
        bar = tqdm(initial=done, total=max(options.steps, done), disable=self.world.rank > 0)
        with bar, ThreadPoolExecutor(1) as loader:
            upcoming = loader.submit(self.load, done + 1)
            for step in range(done + 1, options.steps + 1):
                clock = Stopwatch(self.world.device)
                share, microbatches = upcoming.result()
                upcoming = loader.submit(self.load, step + 1)
                record = self.step(step, share, microbatches, clock)
                folder.log("metrics", {"step": step} | record | share.counts | clock.seconds())
                bar.set_postfix(loss=record["loss"], refresh=False)
                bar.update()
                if options.eval and _is_due(step, options.eval_every, options.steps):
                    self.evaluate(step)
                if _is_due(step, options.save_every, options.steps):
                    folder.save(step, self.state, options.keep)
        folder.export(self.task, self.state)

    def share_of(self, examples: Sequence[Any], seed: int | None) -> Share:
        size = self.options.microbatch_size or -(-self.options.batch_size // self.world.size)
        return Share(self.task, examples, self.world, size, seed)

    def load(self, step: int) -> tuple[Share, list[Any]]:
        options = self.options
        examples = global_batch(self.task.examples, options.seed, step, options.batch_size)
        share = self.share_of(
            examples, None if options.no_augment else seed_for(options.seed, step)
        )
        return share, list(share.microbatches())

    def step(
        self, step: int, share: Share, microbatches: list[Any], clock: Stopwatch
    ) -> dict[str, Any]:
        options = self.options
        lr = options.lr * self.task.recipe.share_of_peak(step, options.warmup)
        normalizers = self.normalizers(share)
        clock.lap("data")
        if not any(normalizers):
            return dict(loss=0.0, grad_norm=0.0, skipped=True, skip_reason="no targets", lr=lr)

        torch.manual_seed(seed_for("dropout", options.seed, step, self.world.rank))
        self.model.train()
        results = []
        for number, batch in enumerate(microbatches, 1):
            with accumulating(self.model, last=number == len(microbatches)):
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
                clip_grads_with_norm_(self.parameters, options.clip, norm)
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

    def forward(self, batch: Any, normalizers: list[float]) -> dict[str, Tensor]:
        dtype = _AUTOCAST[self.options.precision]
        with torch.autocast(self.world.device.type, dtype, enabled=dtype is not None):
            result: dict[str, Tensor] = self.model(batch, normalizers)
        return result

    def gradient_norm(self) -> Tensor:
        grads = [p.grad for p in self.parameters if p.grad is not None]
        if self.world.device.type == "cpu":
            # torch's float32 norm of a whole embedding is off by 1e-3 here, and a shard's by less.
            grads = [(g.norm(dim=-1) if g.dim() > 1 else g).double() for g in grads]
        return whole(torch.nn.utils.get_total_norm(grads))

    def add_up(self, results: Iterable[dict[str, Tensor]]) -> dict[str, float]:
        """Over the microbatches and the ranks. As with gradients, losses are the ranks' mean."""
        rows = list(results)
        values = torch.stack([torch.stack([v.double() for v in row.values()]) for row in rows])
        sums = zip(rows[0], self.world.add_up(values.sum(0)).tolist(), strict=True)
        return {name: v / self.world.size if name.startswith("loss") else v for name, v in sums}

    @torch.no_grad()
    def evaluate(self, step: int) -> None:
        self.model.eval()
        share = self.share_of(self.task.held_out, None)
        normalizers = self.normalizers(share)
        sums = self.add_up(self.forward(batch, normalizers) for batch in share.microbatches())
        sums["loss"] = sums["loss"] if any(normalizers) else math.nan
        results = self.task.summarize(sums | share.counts)
        self.folder.log("eval", {"step": step} | results)
        if self.world.rank == 0:
            shown = ", ".join(f"{name} {value:.4g}" for name, value in results.items())
            tqdm.write(f"evaluation at step {step}: {shown}")
