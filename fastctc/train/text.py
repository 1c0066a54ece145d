"""The `text` task: a transformers causal language model, with the fused loss through `patch`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import fastctc
from fastctc._ops.tokens.cross_entropy import plain_cross_entropy
from fastctc.train.documents import Window, read_windows
from fastctc.train.notes import Notes
from fastctc.train.parallel import say
from fastctc.train.pretrained import Pretrained
from fastctc.train.task import UserError, digest


class Text(Pretrained):
    adam, loss_scale = dict(betas=(0.9, 0.999), eps=1e-8), 2.0**12

    def __init__(self, options: argparse.Namespace, shards: int = 0) -> None:
        transformers.utils.logging.disable_progress_bar()
        super().__init__(options, shards)
        lm, config = self.lm, self.lm.config.get_text_config()

        reading = (self.tokenizer, options.context, len(lm.get_input_embeddings().weight))
        notes = Notes()
        held_out_notes = Notes()
        self.examples = read_windows(options.data, *reading, notes)
        self.held_out = read_windows(options.eval, *reading, held_out_notes) if options.eval else []
        self.data = digest((w.tokens.tolist(), w.first_target, w.weight) for w in self.examples)
        self.reading = notes.reading
        targets = sum(window.counts["targets"] for window in self.examples)
        say(f"{options.data}: {len(self.examples):,} windows, {targets:,} targets")
        notes.report(options.data, "documents")
        held_out_notes.report(options.eval, "documents")

        self.keywords = {"use_cache": False}
        if any(getattr(c, "output_router_logits", False) for c in (config, lm.config)):
            self.keywords["output_router_logits"] = False
            say("The routers' balancing loss depends on the microbatch: it is left out")
        self.loss = plain_cross_entropy
        if options.ops == "fastctc":
            say(str(fastctc.patch(lm)))  # its head then runs as a part of this loss
            self.loss = fastctc.cross_entropy
        # The layers that transformers says belong together, inner ones first.
        names = getattr(lm, "_no_split_modules", None) or ()
        in_lists = (m for p in lm.modules() if isinstance(p, nn.ModuleList) for m in p)
        self.blocks = [m for m in dict.fromkeys(in_lists) if type(m).__name__ in names][::-1]
        if options.lora:
            self.add_lora()

    def share_of_peak(self, step: int, warm_up: int) -> float:
        return step / max(step, warm_up)

    def forward(self, batch: Any, normalizers: Sequence[float] = ()) -> dict[str, Tensor]:
        """Bare tokens give their logits: under FSDP, this is the only way into the model."""
        device = self.lm.get_input_embeddings().weight.device
        if isinstance(batch, Tensor):
            return {"logits": self.lm(input_ids=batch.to(device), **self.keywords).logits}
        normalizer = normalizers[0] or 1.0
        tokens, labels, weight = (t.to(device, non_blocking=True) for t in batch)
        logits = self.lm(input_ids=tokens, **self.keywords).logits.flatten(0, 1)
        # A row's first label is never a target, so its last token gets none.
        target, weight = labels.roll(-1, 1).flatten(), weight.roll(-1, 1).flatten()
        return {"loss": self.loss(logits, target, token_weight=weight, normalizer=normalizer)}

    def collate(self, examples: Sequence[Window], seeds: list[int] | None) -> Any:
        """Rows are padded on the right, where no token that counts can see it."""
        windows = examples or [Window(self.examples[0].tokens[:2], 1, 0.0, [0.0], {})]
        tokens = nn.utils.rnn.pad_sequence([w.tokens for w in windows], batch_first=True).long()
        labels = torch.full_like(tokens, -100)  # which the loss ignores
        for row, window in enumerate(windows):
            scored = slice(window.first_target, len(window.tokens))
            labels[row, scored] = tokens[row, scored]
        weight = torch.tensor([[w.weight] for w in windows]).expand_as(tokens).contiguous()
        return tokens, labels, weight

    @torch.no_grad()
    def check_model(self) -> None:
        first, other = self.eval()(torch.tensor([[3, 4], [3, 5]]))["logits"][:, 0]
        if (first - other).norm() > 1e-4 * first.norm():
            raise UserError(f"--model {self.options.model} is not causal: it sees its own targets")

    def has_unused_parameters(self) -> bool:
        """Such as an image encoder's. A backward pass would count as `patch`'s first step."""
        loss = self.eval()(self.collate([], None), [1.0])["loss"]
        fresh, reached = {loss.grad_fn}, set[Any]()
        while fresh:
            reached |= fresh
            fresh = {node for at in fresh for node, _ in at.next_functions if node} - reached
        used = {getattr(node, "variable", None) for node in reached}
        return any(p.requires_grad and p not in used for p in self.parameters())

    def export(self, state: dict[str, Tensor], folder: Path) -> None:
        own = {name.removeprefix("lm."): tensor for name, tensor in state.items()}
        lean = dict(save_embedding_layers=False) if self.product == "adapter" else {}
        self.lm.save_pretrained(folder, state_dict=own, **lean)
        self.tokenizer.save_pretrained(folder)
