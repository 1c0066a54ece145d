"""AdamW, with its schedule, gradient clipping and float16's loss scale."""

import torch
from torch import Tensor, nn

from fastctc.train.options import Options
from fastctc.train.parallel.strategies import whole
from fastctc.train.task import Recipe


class Optimizer:
    def __init__(
        self, module: nn.Module, options: Options, recipe: Recipe, device: torch.device
    ) -> None:
        self.options = options
        self.schedule = recipe.schedule
        self.device = device
        self.parameters = [
            parameter for parameter in module.parameters() if parameter.requires_grad
        ]
        self.adam = torch.optim.AdamW(
            self.parameters,
            betas=recipe.betas,
            eps=recipe.eps,
            weight_decay=options.weight_decay,
            fused=True,
        )
        self.scaler = torch.amp.GradScaler(
            device.type, recipe.first_loss_scale, enabled=options.precision == "fp16"
        )
        # A checkpoint is loaded into these, but AdamW would only make them in its first step.
        # torch's helpers take a step to get them, which would count in the bias correction of a
        # run whose first steps were skipped.
        for parameter in self.parameters:
            self.adam.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def learning_rate(self, step: int) -> float:
        return self.options.lr * self.schedule(step, self.options.warmup)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def unscale_and_measure(self) -> Tensor:
        """Takes the loss scale out of the gradient, and returns its norm over all the shards."""
        self.scaler.unscale_(self.adam)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if self.device.type == "cpu":
            gradients = [_row_norms(gradient) for gradient in gradients]
        return whole(torch.nn.utils.get_total_norm(gradients))

    def update(self, lr: float, norm: Tensor) -> None:
        """Clips the gradient, whose norm is `norm`, and changes the weights."""
        if 0 < self.options.clip < norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.options.clip, norm)
        self.adam.param_groups[0]["lr"] = lr
        self.adam.step()

    def finish_step(self) -> None:
        """Adapts the loss scale and drops the gradient. A step without an update needs this too."""
        self.scaler.update()
        self.adam.zero_grad()


def _row_norms(gradient: Tensor) -> Tensor:
    """A small float64 tensor with the same norm as the gradient.

    On a CPU, torch's float32 norm of a whole embedding is off by 1e-3, and that of a shard by
    less. Clipping would then depend on how the model is sharded.
    """
    if gradient.dim() > 1:
        gradient = gradient.norm(dim=-1)
    return gradient.double()
