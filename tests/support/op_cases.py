"""Calls of every op in the table, each with its answer in float64, for the contract tests."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import pytest
import torch

import fastctc
from devtools.cases.ops import AUTOGRAD_OPS
from devtools.cases.tokens import assert_all_close, differentiate
from fastctc._check import differentiable
from fastctc._core.examples import Maker
from fastctc._core.routes import ROUTES


def _parameters(name):
    return inspect.signature(getattr(fastctc, name)).parameters


def _classes(arguments):
    weight = arguments.get("linear_weight")
    return arguments["input"].shape[1] if weight is None else len(weight)


def _options(arguments):
    """Values for options by their names, of which an op takes those that it has."""
    found = dict(label_smoothing=0.1, z_loss=0.01, softcap=4.0, logit_scale=0.7, normalizer=2.5)
    found |= dict(residual=True, padding="causal", eps=1e-3, zero_infinity=True, temperature=1.3)
    found |= dict(beta=0.3, hard_weight=0.2, teacher_softcap=3.0)
    if "target" in arguments:
        count = len(arguments["target"])
        found["weight"] = torch.linspace(0.5, 2, _classes(arguments))
        found["token_weight"] = torch.linspace(0, 2, count)
        found["mask"] = torch.arange(count) % 5 != 3
    if "targets" in arguments:
        found["sample_weight"] = torch.linspace(0.5, 2, len(arguments["targets"]))
        found |= dict(durations=(0, 1, 2), sigma=0.05, fastemit_lambda=0.1, delay_penalty=0.02)
    return found


def _gated(variant, arguments, make):
    """`depthwise_conv1d` with the arguments that cannot all go together."""
    batch, time, channels = arguments["x"].shape
    found = arguments | dict(input_gate=make.normal(batch, time, channels), activation="silu")
    if variant == "stream":
        state = make.normal(batch, arguments["weight"].shape[2] - 1, channels)
        return found | dict(initial_state=state, padding="causal")
    padding = torch.arange(time) >= found.pop("lengths")[:, None]
    return found | dict(seq_idx=torch.where(padding, -1, torch.arange(time) // 3))


@dataclass(frozen=True)
class Example:
    name: str
    inputs: dict[str, torch.Tensor]  # which get gradients
    others: dict[str, Any]

    @property
    def tensors(self):
        return tuple(self.inputs.values())

    @property
    def constants(self):
        return {k: v for k, v in self.others.items() if torch.is_tensor(v)}

    def leaves(self):
        return [x.clone().requires_grad_() for x in self.tensors]

    def mapped(self, change):
        """With `change` applied to every tensor."""
        inputs = {k: change(v) for k, v in self.inputs.items()}
        constants = {k: change(v) for k, v in self.constants.items()}
        return replace(self, inputs=inputs, others=self.others | constants)

    def with_inputs(self, tensors):
        return replace(self, inputs=dict(zip(self.inputs, tensors, strict=True)))

    def function(self, way="function"):
        """Takes the inputs, and any of the others by name, and gives a tuple of results. `way` is
        "function", "plain" or "apply"."""
        op = AUTOGRAD_OPS[self.name]
        names = list(self.inputs)
        others = self.others
        function = op.plain if way == "plain" else getattr(fastctc, self.name)
        apply = ROUTES[self.name].Function
        positional = [*inspect.signature(apply.forward).parameters.values()][1:]
        defaults = {p.name: None if p.default is p.empty else p.default for p in positional}

        def call(*inputs, **changes):
            given = {**others, **changes, **{k: inputs[i] for i, k in enumerate(names)}}
            if way == "apply":
                results = apply.apply(*[given.get(k, v) for k, v in defaults.items()])
            else:
                results = function(**given)
            if others.get("return_stats"):  # these go into the loss, as a term without a gradient
                loss, (log_probs, entropy, _, logsumexp, mean_logit) = results
                results = loss + (log_probs + 2 * entropy + 3 * logsumexp + 4 * mean_logit).mean()
            return differentiable(results)

        return call

    def loss(self, way="function"):
        """As `function`, but it gives one number. The op is in a residual branch, where a missing
        gradient raises no error."""
        function = self.function(way)

        def loss(*inputs, **changes):
            total = sum((result + 1).square().sum() for result in function(*inputs, **changes))
            return total + sum(x.sum() for x in inputs) / 64

        return loss

    def exact(self):
        """The loss, and then its gradients."""
        return differentiate(self.loss("plain"), [x.double() for x in self.tensors])

    def check(self, loss, *grads):
        assert_right([loss, *grads], self.exact())


def assert_right(actual, wanted):
    assert_all_close([x.detach().cpu() for x in actual], wanted, 1e-5)


def example(label, scale=1, dtype=torch.float32, seed=0):
    """`label` is an op's name, or one of `variants`. `scale` multiplies its tiny sizes."""
    name, _, variant = label.partition("-")
    op = AUTOGRAD_OPS[name]
    parameters = _parameters(name)
    arguments = op.example(Maker("cpu", dtype, seed), *(scale * n for n in op.sizes[0].values()))
    if variant == "none":
        arguments["reduction"] = "none"
    elif variant == "stats":
        arguments["return_stats"] = True
    elif variant == "options":
        arguments = {k: v for k, v in _options(arguments).items() if k in parameters} | arguments
    elif variant == "probabilities":
        shape = len(arguments["target"]), _classes(arguments)
        arguments["target"] = Maker("cpu", dtype, seed + 1).normal(*shape).softmax(1)
        arguments["mask"] = torch.arange(shape[0]) % 16 != 1
    elif variant == "several":
        first = arguments["target"]
        arguments["target"] = torch.stack([first, first.roll(2).where(first >= 0, first)], 1)
    elif variant == "bare":
        optional = {k for k in arguments if parameters[k].default is None} - {"teacher_weight"}
        arguments = {k: v for k, v in arguments.items() if k not in optional}
    elif variant:
        arguments = _gated(variant, arguments, Maker("cpu", dtype, seed + 1))
    inputs = {k: arguments.pop(k) for k in op.differentiable if k in arguments}
    return Example(name, inputs, arguments)


def variants(name):
    """Unreduced, with many options, without the tensors that are optional, with statistics, with
    other kinds of target, and for a convolution with an initial state and with packed rows."""
    optional = any(
        _parameters(name)[k].default is None for k in AUTOGRAD_OPS[name].differentiable if k
    )
    kinds = ["none"] * ("reduction" in _parameters(name)) + ["options"] + ["bare"] * optional
    kinds += ["stats"] * ("return_stats" in _parameters(name))
    kinds += ["probabilities"] * name.endswith("cross_entropy")
    kinds += ["several"] * (name == "linear_log_probs")
    kinds += ["stream", "packed"] * ("seq_idx" in _parameters(name))
    return [f"{name}-{kind}" for kind in kinds]


LABELS = [label for name in AUTOGRAD_OPS for label in (name, *variants(name))]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.release)


def each_example(quick=LABELS, labels=LABELS):
    """Gives a test each `label`. Those that are not `quick` wait for a release."""
    return pytest.mark.parametrize("label", [x if x in quick else slow(x) for x in labels])


def each_way(ways, quick, varied=(), labels=AUTOGRAD_OPS):
    """Gives a test each `label` in each `way`, and the variants too in those that are `varied`.
    The `quick` ways take turns with the ops."""
    turns = {(list(AUTOGRAD_OPS)[i % len(AUTOGRAD_OPS)], way) for i, way in enumerate(quick)}
    pairs = [(label, way) for way in ways for label in (LABELS if way in varied else labels)]
    return pytest.mark.parametrize(("label", "way"), [p if p in turns else slow(*p) for p in pairs])
