"""The language model with its loss, which `patch` fuses into its head, and with any adapter."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

import fastctc
from fastctc.train.errors import UserError, explaining
from fastctc.train.ops import OPS
from fastctc.train.options import TextOptions
from fastctc.train.parallel.processes import say
from fastctc.train.task import Model
from fastctc.train.text.data import TextBatch
from fastctc.train.text.pretrained import Pretrained


class CausalLM(nn.Module):
    """The loss is a part of `forward`, since under FSDP the head's weight is whole only there."""

    def __init__(self, lm: PreTrainedModel, ops: str) -> None:
        super().__init__()
        self.lm = lm
        self.ops = ops
        self.keywords = {"use_cache": False}
        configs = (lm.config.get_text_config(), lm.config)
        if any(getattr(config, "output_router_logits", False) for config in configs):
            self.keywords["output_router_logits"] = False
            say("The routers' balancing loss depends on the microbatch: it is left out")

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        weight: Tensor | None = None,
        normalizer: float = 1.0,
    ) -> Tensor:
        """The weighted sum of the labels' losses over `normalizer`, or without them the logits."""
        device = self.lm.get_input_embeddings().weight.device
        tokens = tokens.to(device, non_blocking=True)
        logits: Tensor = self.lm(input_ids=tokens, **self.keywords).logits
        if labels is None or weight is None:
            return logits
        return OPS[self.ops].cross_entropy(
            logits.flatten(0, 1),
            labels.to(device, non_blocking=True).flatten(),
            token_weight=weight.to(device, non_blocking=True).flatten(),
            normalizer=normalizer,
        )


class _AdapterWeight(NamedTuple):
    owner: nn.Module
    name: str
    value: Tensor


class TextModel(Model):
    module: CausalLM

    def __init__(
        self, pretrained: Pretrained, options: TextOptions, trial_batch: TextBatch
    ) -> None:
        self.pretrained = pretrained
        self.options = options
        self.trial_batch = trial_batch
        self.adapter_weights: list[_AdapterWeight] = []
        self.module = CausalLM(pretrained.lm, options.ops)
        if options.ops == "fastctc":
            say(str(fastctc.patch(pretrained.lm)))  # Its head then runs as a part of the loss.
        self.blocks = _blocks_of(pretrained.lm)
        if options.lora_rank is not None:
            self._add_lora(options.lora_rank)

    def _add_lora(self, rank: int) -> None:
        import peft

        def remember(owner: nn.Module, name: str, value: Tensor) -> None:
            self.adapter_weights.append(_AdapterWeight(owner, name, value))

        lm = self.module.lm
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            r=rank,
            lora_alpha=2 * rank,
            lora_dropout=self.options.dropout or 0.0,
            fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in lm.modules()),
        )
        torch.manual_seed(self.options.seed)
        # peft draws the adapter on the host, and then moves it to its layer's device. That may be
        # the meta device, so the values are caught as they are drawn.
        with (
            register_module_parameter_registration_hook(remember),
            explaining(f"--lora does not work with {self.options.model}", ValueError),
        ):
            self.module.lm = peft.get_peft_model(lm, config)
        self.product = "adapter"

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from self.pretrained.weights()
        for weight in self.adapter_weights:
            yield getattr(weight.owner, weight.name), weight.value

    @torch.no_grad()
    def check(self) -> None:
        self.module.eval()
        logits = self.module(torch.tensor([[3, 4], [3, 5]]))
        # The rows start alike, so a causal model predicts the same at their first position.
        first, other = logits[:, 0]
        if (first - other).norm() > 1e-4 * first.norm():
            raise UserError(f"--model {self.options.model} is not causal: it sees its own targets")

    def has_unused_parameters(self) -> bool:
        """An image encoder's are an example.

        This only looks at the graph, because `patch` would take a backward pass for the first step.
        """
        batch = self.trial_batch
        self.module.eval()
        used = _leaves_of(self.module(batch.tokens, batch.labels, batch.weight))
        return any(
            parameter.requires_grad and parameter not in used
            for parameter in self.module.parameters()
        )

    def export(self, state: dict[str, Tensor], folder: Path) -> None:
        lm = self.module.lm
        lm_state = {name.removeprefix("lm."): tensor for name, tensor in state.items()}
        if self.options.lora:
            lm.save_pretrained(folder, state_dict=lm_state, save_embedding_layers=False)
        else:
            lm.save_pretrained(folder, state_dict=lm_state)
        self.pretrained.tokenizer.save_pretrained(folder)


def _blocks_of(lm: PreTrainedModel) -> list[nn.Module]:
    """The layers that transformers says must not be split, inner ones first as FSDP wants them."""
    class_names = getattr(lm, "_no_split_modules", None) or ()
    blocks: list[nn.Module] = []
    for parent in lm.modules():
        if isinstance(parent, nn.ModuleList):
            blocks += [layer for layer in parent if type(layer).__name__ in class_names]
    return list(reversed(dict.fromkeys(blocks)))


def _leaves_of(loss: Tensor) -> set[Tensor]:
    """The tensors that a backward pass from `loss` would give a gradient."""
    leaves = set()
    seen: set[Node] = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.add(node.variable)
        waiting += [following for following, _ in node.next_functions]
    return leaves
