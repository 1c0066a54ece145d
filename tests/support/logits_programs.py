"""Seeded random programs that do to a head's logits what training code might, and worse.

A `Program` draws every choice from its seed, so it does the same with and without `patch`. It
records what a user could see: losses, their dtypes, values that it reads, and gradients.
"""

import contextlib
import functools
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastctc

# The errors that docs/patch.md describes, each with what a program must have done to deserve it.
REFUSALS = {
    "the head's weight has changed since": "edit_weight",
    "has no second derivative": "penalise_gradient",
}


class Scores(NamedTuple):
    """A tensor that was derived from logits, and the dimension of its classes."""

    tensor: torch.Tensor
    dim: int

    @property
    def classes(self):
        return self.tensor.shape[self.dim]

    @property
    def row_dims(self):
        return [dim for dim in range(self.tensor.dim()) if dim != self.dim]

    def become(self, tensor):
        return Scores(tensor, self.dim)

    def index(self, dim, index):
        return self.tensor[(slice(None),) * dim + (index,)]


def _marked_dirty(ctx, x):
    ctx.mark_dirty(x)
    return x


def _with_gradients_on(ctx, x):
    with torch.enable_grad():
        return x * 1.0


IDENTITIES = {
    "itself": lambda ctx, x: x,
    "view": lambda ctx, x: x.view_as(x),
    "clone": lambda ctx, x: x.clone(),
    "two clones": lambda ctx, x: x.clone().clone(),
    "product": lambda ctx, x: x * 1.0,
    "detached": lambda ctx, x: x.detach(),
    "contiguous": lambda ctx, x: x.contiguous(),
    "marked dirty": _marked_dirty,
    "gradients on": _with_gradients_on,
}


class Reverse(torch.autograd.Function):
    """Only the gradient shows whether this was bypassed."""

    @staticmethod
    def forward(ctx, x, identity):
        return IDENTITIES[identity](ctx, x)

    @staticmethod
    def backward(ctx, grad):
        return -1.5 * grad, None


class Draws:
    """A program's choices, and the list of those that matter for finding a fault."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.trace = []

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def do(self, *methods):
        method = self.pick(*methods)
        self.trace.append(method.__name__)
        return method

    def either_sign(self, dim, count):
        return self.pick(dim, dim - count)


class Steps:
    """Each takes `Scores` and returns others, or None where it does not apply."""

    def __init__(self, program):
        self.program = program
        self.draws = program.draws
        recorded = [self.permute, self.transpose, self.flatten, self.unflatten, self.unsqueeze]
        recorded += [self.squeeze, self.slice_rows, self.slice_classes, self.select, self.mask]
        recorded += [self.pick_rows, self.cast, self.scale, self.cap, self.add_bias, self.copy]
        recorded += [self.add_earlier, self.add_head, self.normalise]
        others = [self.edit, self.edit_part, self.edit_data, self.detach, self.without_gradients]
        others += [self.function, self.function, self.hook, self.hook_node, self.retain]
        others += [self.checkpointed, self.other_view, self.other_operator, self.read]
        self.all = 3 * recorded + others

    def take(self, scores):
        return self.draws.do(*self.all)(scores) or scores

    def row_dim(self, scores):
        return self.draws.pick(*scores.row_dims) if scores.row_dims else None

    def permute(self, scores):
        count = scores.tensor.dim()
        order = self.draws.random.sample(range(count), count)
        dims = [self.draws.either_sign(dim, count) for dim in order]
        return Scores(scores.tensor.permute(dims), order.index(scores.dim))

    def transpose(self, scores):
        if (dim := self.row_dim(scores)) is None:
            return None
        return Scores(scores.tensor.transpose(dim, scores.dim), dim)

    def flatten(self, scores):
        return Scores(scores.tensor.movedim(scores.dim, -1).reshape(-1, scores.classes), 1)

    def unflatten(self, scores):
        dim = self.row_dim(scores)
        if dim is None or scores.tensor.dim() > 3 or scores.tensor.shape[dim] % 2:
            return None
        return Scores(scores.tensor.unflatten(dim, (2, -1)), scores.dim + (dim < scores.dim))

    def unsqueeze(self, scores):
        count = scores.tensor.dim() + 1
        if count > 4:
            return None
        dim = self.draws.random.randrange(count)
        result = scores.tensor.unsqueeze(self.draws.either_sign(dim, count))
        return Scores(result, scores.dim + (dim <= scores.dim))

    def squeeze(self, scores):
        if (dim := self.row_dim(scores)) is None:
            return None
        shifts = dim < scores.dim and scores.tensor.shape[dim] == 1
        return Scores(scores.tensor.squeeze(dim), scores.dim - shifts)

    def some_slice(self):
        return slice(*self.draws.pick((1, None), (-1,), (None, None, 2), (-2, 50)))

    def slice_rows(self, scores):
        dim = self.row_dim(scores)
        if dim is None or scores.tensor.shape[dim] < 2:
            return None
        return scores.become(scores.index(dim, self.some_slice()))

    def slice_classes(self, scores):
        if scores.classes < 3:
            return None
        return scores.become(scores.index(scores.dim, self.some_slice()))

    def select(self, scores):
        if (dim := self.row_dim(scores)) is None:
            return None
        size = scores.tensor.shape[dim]
        result = scores.tensor.select(dim, self.draws.random.randrange(-size, size))
        return Scores(result, scores.dim - (dim < scores.dim))

    def mask(self, scores):
        if scores.dim == 0:
            return None
        covered = self.draws.random.randint(1, scores.dim)
        mask = torch.rand(scores.tensor.shape[:covered]) < 0.6
        mask.view(-1)[-1] = True
        return Scores(scores.tensor[mask], scores.dim - covered + 1)

    def pick_rows(self, scores):
        if (dim := self.row_dim(scores)) is None:
            return None
        size = scores.tensor.shape[dim]
        square = scores.tensor.dim() < 4 and self.draws.chance(0.3)
        indices = torch.randint(-size, size, (2, 2) if square else (3,))
        return Scores(scores.index(dim, indices), scores.dim + (square and dim < scores.dim))

    def cast(self, scores):
        dtypes = [torch.float32, torch.float32, torch.float64]
        if self.program.half:
            dtypes.append(torch.bfloat16)
        dtype = self.draws.pick(*dtypes)
        return scores.become(scores.tensor.to("cpu", dtype, copy=self.draws.chance(0.2)))

    def scale(self, scores):
        x = scores.tensor
        factor = self.draws.pick(2, 0.6, -1.25, 1, 0, True)
        way = self.draws.pick(lambda: x * factor, lambda: factor * x, lambda: x / (factor or 3))
        return scores.become(way())

    def cap(self, scores):
        limit = self.draws.pick(None, 2.5, -3.0)
        x = scores.tensor
        return scores.become(x.tanh() if limit is None else limit * torch.tanh(x / limit))

    def add_bias(self, scores):
        offset = self.program.model.offset
        constant = torch.randn_like(offset)
        scaled = offset * self.draws.pick(2, self.program.hidden.mean())
        whole = self.draws.pick(offset, scaled, constant)
        bias = whole if scores.classes == len(whole) else whole[: scores.classes]
        if trailing := scores.tensor.dim() - scores.dim - 1:
            bias = bias.view(-1, *[1] * trailing)
        x = scores.tensor
        if x.dim() < 4 and self.draws.chance(0.1):  # which adds a dimension
            return Scores(x + bias.view(1, *[1] * scores.dim, *bias.shape), scores.dim + 1)
        way = self.draws.pick(lambda: x + bias, lambda: bias + x, lambda: x.add(bias, alpha=3))
        result = way()
        constant.zero_()
        if self.draws.chance(0.1):
            scaled.mul_(4)
        return scores.become(result)

    def add(self, scores, other, factor=None):
        if (other.tensor.shape, other.dim) != (scores.tensor.shape, scores.dim):
            return None
        more = other.tensor if factor is None else other.tensor * factor
        return scores.become(scores.tensor + more)

    def add_earlier(self, scores):
        return self.add(scores, self.draws.pick(*self.program.held))

    def add_head(self, scores):
        other = self.program.project(self.program.hidden / 2, second=self.draws.chance())
        return self.add(scores, other, self.draws.pick(None, 2.0, -1))

    def normalise(self, scores):
        count = scores.tensor.dim()
        dim = scores.dim if self.draws.chance(0.9) else self.draws.random.randrange(count)
        dtype = self.draws.pick(None, None, None, torch.float32)
        return scores.become(scores.tensor.log_softmax(self.draws.either_sign(dim, count), dtype))

    def copy(self, scores):
        return scores.become(self.draws.pick(scores.tensor.clone, scores.tensor.contiguous)())

    def edit(self, scores):
        edit = self.draws.pick(
            lambda x: x.mul_(1.5),
            lambda x: x.add_(2),
            lambda x: x.clamp_(-0.7, 0.7),
            lambda x: x.masked_fill_(torch.rand(x.shape) < 0.3, 0.25),
            lambda x: x.tanh_(),
            lambda x: x.unsqueeze_(-1).squeeze_(-1),
        )
        return scores.become(edit(scores.tensor))

    def edit_part(self, scores):
        part = scores.tensor.select(self.draws.random.randrange(scores.tensor.dim()), 0)
        self.draws.pick(part.fill_, part.sub_)(0.4)

    def edit_data(self, scores):
        if self.program.had_loss:  # which may have saved it, and would get a wrong gradient
            return
        if self.draws.chance():
            scores.tensor.data.div_(2)
        else:
            scores.tensor.data = scores.tensor.data / 2

    def detach(self, scores):
        return scores.become(scores.tensor.detach().requires_grad_(self.draws.chance()))

    def without_gradients(self, scores):
        x = scores.tensor
        with self.draws.pick(torch.no_grad, torch.inference_mode)():
            result = self.draws.pick(x.clone, x.float, x.contiguous, lambda: x * 3, lambda: x[:])()
        return None if result.is_inference() or self.draws.chance(0.3) else scores.become(result)

    def function(self, scores):
        identity = self.draws.pick(*IDENTITIES)
        self.draws.trace.append(identity)
        return scores.become(Reverse.apply(scores.tensor, identity))

    def hook(self, scores):
        # torch itself can crash on a second hook for a view whose base has been edited.
        if scores.tensor.requires_grad and not scores.tensor._version:
            scores.tensor.register_hook(lambda grad: None if grad is None else 2.5 * grad)

    def hook_node(self, scores):
        def double(grads):
            return tuple(None if grad is None else 2 * grad for grad in grads)

        if (node := scores.tensor.grad_fn) is not None and self.draws.chance():
            node.register_prehook(double)

    def retain(self, scores):
        if scores.tensor.requires_grad:
            scores.tensor.retain_grad()
            self.program.retained.append(scores.tensor)

    def checkpointed(self, scores):
        function = self.draws.pick(torch.tanh, torch.clone, lambda x: 2 * x)
        reentrant = self.draws.chance()
        return scores.become(checkpoint(function, scores.tensor, use_reentrant=reentrant))

    def other_view(self, scores):
        if (dim := self.row_dim(scores)) is None:
            return None
        x = scores.tensor
        views = [
            lambda: scores.become(x.narrow(dim, -1, 1)),
            lambda: scores.become(x.chunk(2, dim)[0]),
            lambda: Scores(x.unbind(dim)[-1], scores.dim - (dim < scores.dim)),
        ]
        if x.dim() < 4:
            views.append(lambda: Scores(x.expand(2, *x.shape), scores.dim + 1))
        return self.draws.pick(*views)()

    def other_operator(self, scores):
        operators = [
            torch.neg,
            lambda x: x / self.program.model.temperature,
            lambda x: x.flip(scores.dim),
            lambda x: x.where(torch.rand(x.shape) < 0.8, -1.0),
            lambda x: torch.empty_like(x).copy_(x),
        ]
        if scores.row_dims:
            operators.append(lambda x: torch.cat([x, x], scores.row_dims[0]))
        return scores.become(self.draws.pick(*operators)(scores.tensor))

    def read(self, scores):
        self.program.see("values", scores.tensor)


class Losses:
    """Each returns a function of the tensor that draws nothing, so a checkpoint can repeat it."""

    def __init__(self, draws):
        self.draws = draws

    def choose(self, scores):
        fusable = [self.cross_entropy, self.our_cross_entropy, self.nll]
        if scores.tensor.dim() == 3:
            fusable += [self.ctc, self.ctc]
        others = [self.soft_targets, self.divergence, self.gathered, self.z_loss]
        reduction = self.draws.pick("mean", "sum", "none")
        return self.draws.do(*3 * fusable, *others)(scores, reduction)

    def labels(self, scores):
        shape = [scores.tensor.shape[dim] for dim in scores.row_dims]
        ignored = self.draws.pick(-100, scores.classes - 1)
        labels = torch.randint(scores.classes, shape).masked_fill(torch.rand(shape) < 0.25, ignored)
        labels.view(-1)[-1] = 0
        return labels, ignored

    def on_classes(self, function, scores, prepare, **options):
        labels, ignored = self.labels(scores)
        weight = 0.2 + torch.rand(scores.classes) if self.draws.chance(0.3) else None

        def loss(x):
            x = prepare(x).movedim(scores.dim, min(1, x.dim() - 1))
            weights = None if weight is None else weight.to(x.dtype)
            return function(x, labels, weights, ignore_index=ignored, **options)

        return loss

    def cross_entropy(self, scores, reduction):
        options = dict(reduction=reduction, label_smoothing=self.draws.pick(0.0, 0.15))
        return self.on_classes(F.cross_entropy, scores, lambda x: x, **options)

    def nll(self, scores, reduction):
        normalise = functools.partial(torch.log_softmax, dim=scores.dim)
        prepare = normalise if self.draws.chance(0.8) else lambda x: x
        return self.on_classes(F.nll_loss, scores, prepare, reduction=reduction)

    def our_cross_entropy(self, scores, reduction):
        labels, ignored = self.labels(scores)
        with_stats = self.draws.chance(0.3)
        options = dict(
            dim=scores.dim,
            ignore_index=ignored,
            reduction=reduction,
            label_smoothing=self.draws.pick(0.0, 0.15),
            z_loss=self.draws.pick(0.0, 0.05),
            softcap=self.draws.pick(None, 1.5),
            token_weight=self.draws.pick(None, torch.rand(labels.shape)),
            return_stats=with_stats,
        )

        def loss(x):
            result = fastctc.cross_entropy(x, labels, **options)
            if not with_stats:
                return result
            value, stats = result
            return value + stats.entropy.sum() + stats.logsumexp.sum()

        return loss

    def ctc(self, scores, reduction):
        order = [*self.draws.random.sample(scores.row_dims, 2), scores.dim]
        frames, batch, classes = (scores.tensor.shape[dim] for dim in order)
        blank = self.draws.pick(0, classes - 1)
        targets = torch.randint(classes - 1, (batch, frames)) + (blank == 0)
        lengths = [torch.randint(frames, (batch,)) + 1]
        lengths.append((lengths[0] + 1) // 2)
        if self.draws.chance(0.3):
            lengths = [each.tolist() for each in lengths]
        rest = (targets, *lengths, blank, reduction, True)
        way = self.draws.pick(
            lambda x: F.ctc_loss(x.log_softmax(scores.dim).permute(order), *rest),
            lambda x: F.ctc_loss(x.permute(order).log_softmax(2), *rest),
            lambda x: F.ctc_loss(x.permute(order), *rest),
            lambda x: fastctc.ctc_loss(x.permute(order), *rest, from_logits=True),
        )
        return lambda x: way(x if x.dtype == torch.float64 else x.float())

    def soft_targets(self, scores, reduction):
        targets = torch.rand(scores.tensor.shape)
        place = min(1, scores.tensor.dim() - 1)

        def loss(x):
            pair = [each.movedim(scores.dim, place) for each in (x, targets.to(x.dtype))]
            return F.cross_entropy(*pair, reduction=reduction)

        return loss

    def divergence(self, scores, reduction):
        targets = torch.rand(scores.tensor.shape).softmax(scores.dim)
        return lambda x: F.kl_div(x.log_softmax(scores.dim), targets.to(x.dtype), reduction="sum")

    def gathered(self, scores, reduction):
        labels = self.labels(scores)[0].clamp(min=0).unsqueeze(scores.dim)
        return lambda x: x.log_softmax(scores.dim).gather(scores.dim, labels)

    def z_loss(self, scores, reduction):
        return lambda x: x.float().logsumexp(scores.dim).square().mean()


class Program:
    def __init__(self, seed, patched):
        torch.manual_seed(seed)
        self.draws = draws = Draws(seed)
        self.shape = (draws.pick(1, 2, 3, 4), draws.pick(1, 3, 4, 6))
        self.classes = draws.pick(2, 3, 4, 6, 11)
        self.half = draws.chance(0.15)
        self.model = self.build(width=draws.pick(1, 3, 4, 6))
        self.report = fastctc.patch(self.model) if patched else None
        self.steps = Steps(self)
        self.losses = Losses(draws)
        self.seen = []

    def build(self, width):
        draws = self.draws
        model = nn.Module()
        model.embedding = nn.Embedding(self.classes, width)
        model.body = nn.Linear(width, width)
        model.ctc_head = nn.Linear(width, self.classes, bias=draws.chance())
        if draws.chance(0.15):
            model.lm_head = nn.Conv1d(width, self.classes, 1, bias=draws.chance())
        else:
            model.lm_head = nn.Linear(width, self.classes, bias=draws.chance())
            if draws.chance(0.3):
                model.lm_head.weight = model.embedding.weight
        model.offset = nn.Parameter(torch.randn(self.classes))
        model.temperature = nn.Parameter(torch.tensor(0.8))
        for parameter in model.parameters():
            parameter.requires_grad_(draws.chance(0.9))
        return model.double() if not self.half and draws.chance(0.1) else model

    def see(self, what, tensor):
        self.seen.append((what, None if tensor is None else tensor.detach().clone()))

    def autocast(self):
        return torch.autocast("cpu", torch.bfloat16, self.half and self.draws.chance(0.7))

    def project(self, hidden, second=False):
        head = self.model.ctc_head if second else self.model.lm_head
        if isinstance(head, nn.Conv1d):
            return Scores(head(hidden.mT), 1)
        logits = head(hidden)
        # Some of Linear's results are views, whose hooks torch drops when they are edited in place.
        return Scores(logits if logits._base is None else logits.clone(), 2)

    def call(self, function, x, *ways):
        way = self.draws.pick(*ways)
        self.draws.trace.append(way)
        if way in ("reentrant", "checkpoint"):
            return checkpoint(function, x, use_reentrant=way == "reentrant")
        contexts = {"no_grad": torch.no_grad, "offloaded": torch.autograd.graph.save_on_cpu}
        with contexts.get(way, contextlib.nullcontext)():
            return function(x)

    def run(self):
        # Some go on for long enough that a head may stop fusing, and start again.
        for _ in range(self.draws.pick(1, 1, 1, 1, 2, 2, 3, 7)):
            self.train_step()

    def train_step(self):
        self.held = []
        self.retained = []
        self.had_loss = False
        self.hidden = self.model.body(self.model.embedding(torch.randint(self.classes, self.shape)))
        with self.autocast():
            total = self.draws.do(*8 * [self.head], self.wrapped_head, self.head_and_loss)()
        for _ in range(self.draws.pick(1, 1, 2, 3)):
            total = total + self.branch()
        if self.draws.chance(0.4):
            self.held.clear()
        if total.requires_grad:
            self.differentiate(total)
        for tensor in self.retained:
            self.see("retained gradient", tensor.grad)
        for name, parameter in self.model.named_parameters():
            self.see(f"gradient of {name}", parameter.grad)
        if total.requires_grad and self.draws.chance():
            self.update()
        if self.held and self.draws.chance():
            self.see("late values", self.draws.pick(*self.held).tensor)

    def head(self):
        if self.draws.chance(0.06):
            self.draws.do(self.flip_requires_grad, self.rebind_weight, self.edit_weight)()
        else:
            self.held.append(self.project(self.hidden))
        return 0

    def flip_requires_grad(self):
        parameters = [p for p in self.model.lm_head.parameters() if self.draws.chance(0.7)]
        for parameter in parameters:
            parameter.requires_grad_(not parameter.requires_grad)
        self.held.append(self.project(self.hidden))
        for parameter in parameters:
            parameter.requires_grad_(not parameter.requires_grad)

    def rebind_weight(self):
        self.held.append(self.project(self.hidden))
        parameter = self.draws.pick(*self.model.lm_head.parameters())
        if parameter.dim() < 3:  # a convolution's own backward pass would take the new weight
            parameter.data = torch.randn_like(parameter)

    def edit_weight(self):
        self.held.append(self.project(self.hidden))
        parameter = self.draws.pick(*self.model.lm_head.parameters())
        values = self.draws.pick(parameter.data, parameter.data.view(-1), parameter.detach())
        values[self.draws.random.randrange(len(values))] += 1

    def wrapped_head(self):
        def project(hidden):
            return self.project(hidden).tensor

        logits = self.call(project, self.hidden, "reentrant", "checkpoint", "offloaded")
        self.held.append(Scores(logits, 1 if isinstance(self.model.lm_head, nn.Conv1d) else 2))
        return 0

    def head_and_loss(self):
        step = self.draws.pick(torch.clone, torch.tanh, lambda x: x.float(), lambda x: x / 2)
        labels = torch.randint(self.classes, self.shape).flatten()

        def both(hidden):
            logits, dim = self.project(hidden)
            logits = step(logits).movedim(dim, 2)
            return F.cross_entropy(logits.flatten(0, 1), labels), logits

        loss, logits = self.call(both, self.hidden, "reentrant", "checkpoint")
        self.see("loss", loss)
        self.had_loss = True
        self.held.append(Scores(logits, 2))
        return loss

    def branch(self):
        scores = self.draws.pick(*self.held)
        for _ in range(self.draws.pick(0, 1, 2, 3, 5)):
            with self.autocast():
                scores = self.steps.take(scores)
            self.held.append(scores)
        loss = self.loss(scores)
        if self.draws.chance(0.15):
            self.held.append(self.steps.take(self.draws.pick(*self.held)))
        return loss

    def loss(self, scores):
        function = self.losses.choose(scores)
        ways = [*8 * ["plain"], "reentrant", "checkpoint", "no_grad", "offloaded"]
        with self.autocast():
            loss = self.call(function, scores.tensor, *ways)
        self.see("loss", loss)
        self.had_loss = True
        return (loss * torch.rand(loss.shape)).sum()

    def differentiate(self, total):
        live = [scores for scores in self.held if scores.tensor.requires_grad]
        if self.draws.chance(0.15):
            self.draws.trace.append("twice")
            total.backward(retain_graph=True)
        if live and self.draws.chance(0.35):
            ways = [self.ask_gradient, self.ask_by_edge, self.name_as_input, self.another_loss]
            way = self.draws.do(*3 * ways, self.penalise_gradient)
            total = total + way(total, self.draws.pick(*live))
        total.backward()

    def ask_gradient(self, total, scores):
        (grad,) = torch.autograd.grad(total, scores.tensor, retain_graph=True, allow_unused=True)
        self.see("asked gradient", grad)
        return 0

    def ask_by_edge(self, total, scores):
        edge = torch.autograd.graph.get_gradient_edge(scores.tensor)
        (grad,) = torch.autograd.grad(total, [edge], retain_graph=True, allow_unused=True)
        self.see("asked gradient", grad)
        return 0

    def name_as_input(self, total, scores):
        total.backward(inputs=[scores.tensor], retain_graph=True)
        self.see("asked gradient", scores.tensor.grad)
        return 0

    def another_loss(self, total, scores):
        if self.draws.chance():
            total.backward(retain_graph=True)
        loss = self.loss(scores)
        if loss.requires_grad and self.draws.chance():
            loss.backward(retain_graph=True)
        return loss

    def penalise_gradient(self, total, scores):
        x = self.draws.pick(scores.tensor, scores.tensor, self.hidden)
        (grad,) = torch.autograd.grad(total, x, create_graph=True, allow_unused=True)
        return 0 if grad is None else grad.square().sum()

    def update(self):
        """By the same amounts in both runs, so that rounding does not add up over the steps."""
        self.draws.trace.append("update")
        for parameter in self.model.parameters():
            noise = torch.randn_like(parameter)
            if parameter.grad is not None:
                parameter.grad = noise
        optimizer = torch.optim.SGD(self.model.parameters(), 0.1, fused=self.draws.chance(0.3))
        optimizer.step()
        optimizer.zero_grad()


def _difference(what, wanted, actual, tolerance):
    if wanted is None or actual is None:
        return None if wanted is actual else f"{what} is {actual}, not {wanted}"
    if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
        return f"{what} is {actual.dtype} {actual.shape}, not {wanted.dtype} {wanted.shape}"
    if not wanted.isfinite().all():
        return None
    error = (actual - wanted).abs().max() / wanted.abs().max().clamp(min=1)
    return None if error <= tolerance else f"{what} is off by {error:.2g}"


def outcome(seed):
    """ "fused", "unfused", "stock raises", or one of `REFUSALS`. Anything else is an error."""
    stock = Program(seed, patched=False)
    try:
        stock.run()
    except (RuntimeError, ValueError, AssertionError):
        return "stock raises"
    patched = Program(seed, patched=True)
    try:
        patched.run()
    except Exception as error:
        for message, cause in REFUSALS.items():
            if message in str(error) and cause in patched.draws.trace:
                return message
        raise AssertionError(f"seed {seed} raised {error!r} in {patched.draws.trace}") from error
    tolerance = 0.15 if stock.half else 2e-4
    for (what, wanted), (_, actual) in zip(stock.seen, patched.seen, strict=True):
        difference = _difference(what, wanted, actual, tolerance)
        assert not difference, f"seed {seed}: {difference} in {patched.draws.trace}"
    return "fused" if any(used.ran for used in patched.report.calls.values()) else "unfused"
