"""The `text` task: a transformers causal language model, with the fused loss through `patch`."""

import argparse
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import fastctc
from fastctc._patch.causal_lm import has_stock_causal_loss
from fastctc.train.documents import Window, read_windows
from fastctc.train.pretrained import Pretrained
from fastctc.train.task import Recipe, Task, UserError, digest

_IGNORED = -100


class Batch(NamedTuple):
    """Rows are padded on the right, where no token that counts can see it."""

    tokens: Tensor
    labels: Tensor
    token_weight: Tensor
    total: float


class LanguageModel(nn.Module):
    def __init__(self, lm: Any, ops: str, fused: bool) -> None:
        super().__init__()
        self.lm, self.ops, self.fused = lm, ops, fused
        self.options = {"use_cache": False}
        if getattr(lm.config, "output_router_logits", False):
            self.options["output_router_logits"] = False

    def forward(
        self, batch: Batch | Tensor, normalizers: Sequence[float] = ()
    ) -> dict[str, Tensor]:
        """Bare tokens give their logits: under FSDP, this is the only way into the model."""
        device = self.lm.get_input_embeddings().weight.device
        if isinstance(batch, Tensor):
            return {"logits": self.lm(input_ids=batch.to(device), **self.options).logits}
        tokens, labels, weight = (t.to(device, non_blocking=True) for t in batch[:3])
        normalizer = normalizers[0] or 1.0
        if self.fused:
            # Not every model hands `num_items_in_batch` on to its loss, so rescale its mean.
            mean = self.lm(input_ids=tokens, labels=labels, token_weight=weight, **self.options)
            return {"loss": mean.loss * (batch.total / normalizer)}

        logits = self.lm(input_ids=tokens, **self.options).logits.flatten(0, 1)
        target = F.pad(labels[:, 1:], (0, 1), value=_IGNORED).flatten()
        weight = weight.roll(-1, 1).flatten()
        if self.ops == "torch":
            losses = F.cross_entropy(logits.float(), target, reduction="none")
            return {"loss": (losses * weight).sum() / normalizer}
        loss = fastctc.cross_entropy(logits, target, token_weight=weight, normalizer=normalizer)
        return {"loss": loss}


class Text(Task):
    recipe = Recipe((0, 1), decays=False, betas=(0.9, 0.999), eps=1e-8, loss_scale=2.0**12)

    def __init__(self, options: argparse.Namespace, shards: int = 0) -> None:
        transformers.utils.logging.disable_progress_bar()
        self.name = options.model
        self.source = source = Pretrained(options, shards)
        lm, self.tokenizer = source.lm, source.tokenizer
        config = lm.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or math.inf
        limit = limit if limit > 0 else math.inf
        options.context = options.context or min(1024, limit)
        if options.context > limit:
            raise UserError(f"--context {options.context} is more than the model's {limit} tokens")

        reading = (self.tokenizer, options.context, len(lm.get_input_embeddings().weight))
        self.examples: Sequence[Window] = read_windows(options.data, *reading)
        self.held_out: Sequence[Window] = []
        if options.eval:
            self.held_out = read_windows(options.eval, *reading)
        targets = sum(window.counts["targets"] for window in self.examples)
        self.notes = [f"{options.data}: {len(self.examples):,} windows, {targets:,} targets"]
        if getattr(config, "output_router_logits", False):
            self.notes.append(
                "The routers' balancing loss depends on the microbatch: it is left out"
            )

        fused = False
        if options.ops == "fastctc":
            report = fastctc.patch(lm)
            fused = "" in report.swapped and has_stock_causal_loss(lm)
            self.notes.append(str(report))
        self.blocks = _blocks(lm)
        self.product = "adapter" if options.lora else "model"
        self.lm = source.with_lora() if options.lora else lm
        self.model: nn.Module = LanguageModel(self.lm, options.ops, fused)
        self.data = digest((w.tokens.tolist(), w.first_target, w.weight) for w in self.examples)
        self.once_misread = bool(re.search(r"\.[ct]sv$", options.data.name.lower()))

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.source.weights()

    def collate(self, examples: Sequence[Window], seeds: list[int] | None) -> Batch:
        windows = examples or [Window(self.examples[0].tokens[:2], 1, 0.0)]
        tokens = nn.utils.rnn.pad_sequence([w.tokens for w in windows], batch_first=True).long()
        labels = torch.full_like(tokens, _IGNORED)
        for row, window in enumerate(windows):
            scored = slice(window.first_target, len(window.tokens))
            labels[row, scored] = tokens[row, scored]
        weight = torch.tensor([[w.weight] for w in windows]).expand_as(tokens).contiguous()
        return Batch(tokens, labels, weight, sum(w.totals[0] for w in windows))

    @torch.no_grad()
    def check_model(self) -> None:
        first, other = self.model.eval()(torch.tensor([[3, 4], [3, 5]]))["logits"][:, 0]
        if (first - other).norm() > 1e-4 * first.norm():
            raise UserError(f"--model {self.name} is not causal: it would see its own targets")

    def has_unused_parameters(self) -> bool:
        """Such as an image encoder's, or cross-attention's. A trial's graph does not reach them."""
        loss = self.model.eval()(self.collate([], None), [1.0])["loss"]
        reached: set[Any] = set()
        fresh = {loss.grad_fn}
        while fresh:
            reached |= fresh
            fresh = {node for at in fresh for node, _ in at.next_functions if node} - reached
        used = {getattr(node, "variable", None) for node in reached}
        return any(p.requires_grad and p not in used for p in self.model.parameters())

    def export(self, state: dict[str, Tensor], folder: Path) -> None:
        own = {name.removeprefix("lm."): tensor for name, tensor in state.items()}
        if self.product == "adapter":
            self.lm.save_pretrained(folder, state_dict=own, save_embedding_layers=False)
        else:
            self.lm.save_pretrained(folder, state_dict=own)
        self.tokenizer.save_pretrained(folder)


def _blocks(lm: Any) -> list[nn.Module]:
    """The layers that transformers says belong together, inner ones first."""
    names = getattr(lm, "_no_split_modules", None) or ()
    in_lists = (m for p in lm.modules() if isinstance(p, nn.ModuleList) for m in p)
    return [module for module in dict.fromkeys(in_lists) if type(module).__name__ in names][::-1]
