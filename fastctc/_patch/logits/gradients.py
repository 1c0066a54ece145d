"""Whether anyone can see the gradient by some logits, which a fused loss would never form."""

from collections.abc import Iterator, Sequence

from torch.autograd.graph import Node

from fastctc._patch.logits.projection import Projection
from fastctc._torch.private import is_whole_backward_pass, no_subclass_functions


def is_asked_for(projections: Sequence[Projection]) -> bool:
    """Through the tensors: by a hook, by `retain_grad`, or as an input of a backward pass."""
    if any(projection.gradient_is_wanted for projection in projections):
        return True
    held = [logits for projection in projections for logits in projection.held.values()]
    with no_subclass_functions():
        return any(logits.retains_grad for logits in held)


def is_visible(projections: Sequence[Projection], last: Node | None) -> bool:
    """During a backward pass, in which `last` is the node of the logits that the loss was given.

    Whoever has read a `grad_fn` may have put a hook on it, or named it as an input of this pass.
    Most, like DDP and the compiler, have only looked.
    """
    if is_asked_for(projections):
        return True
    if not any(projection.node_was_read for projection in projections):
        return False
    if not is_whole_backward_pass():
        return True
    return any(map(_has_hooks, _nodes_since(projections, last)))


def _nodes_since(projections: Sequence[Projection], last: Node | None) -> Iterator[Node]:
    heads = [projection.node() for projection in projections]
    waiting = [last]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or not node.next_functions:
            continue
        seen.add(node)
        yield node
        if node not in heads:
            waiting += [earlier for earlier, _ in node.next_functions]


def _has_hooks(node: Node) -> bool:
    """A node does not list its hooks, but the handle of a new one refers to all of its kind."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False
