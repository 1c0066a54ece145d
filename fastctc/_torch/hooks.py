"""What runs around a module's `forward`: hooks, and FSDP's and DDP's own."""

from torch import nn

from fastctc._torch import private

# The attributes of a module that hold them.
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")


def count_hooks(module: nn.Module, kind: str) -> int:
    """`kind` is the attribute that holds them. If torch has none of that name, there is one."""
    return len(getattr(module, kind, private.SOME_HOOKS))


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling it runs only its class's `forward`."""
    has_hooks = any(count_hooks(module, kind) for kind in FORWARD_HOOKS + BACKWARD_HOOKS)
    return "forward" not in module.__dict__ and not has_hooks


def has_global_hooks() -> bool:
    return bool(private.global_forward_hooks or private.global_pre_hooks)


def has_only_fsdp_hooks(module: nn.Module) -> bool:
    """`fully_shard` gives a module one forward hook of each kind."""
    allowed = 1 if hasattr(module, "_get_fsdp_state") else 0
    backward = [count_hooks(module, kind) for kind in BACKWARD_HOOKS]
    forward = [count_hooks(module, kind) for kind in FORWARD_HOOKS]
    return not (any(backward) or len(private.global_backward_hooks)) and max(forward) <= allowed


def is_wrapped_for_dtensors(module: nn.Module) -> bool:
    """Whether a plan of tensor parallelism has given it hooks, or another `forward`."""
    return any(map(_is_of_tensor_parallelism, _wrappers(module)))


def is_wrapped_only_for_dtensors(module: nn.Module) -> bool:
    has_backward_hooks = any(count_hooks(module, kind) for kind in BACKWARD_HOOKS)
    if has_backward_hooks or len(private.global_backward_hooks):
        return False
    wrappers = _wrappers(module)
    return 0 < len(wrappers) <= 2 and all(map(_is_of_tensor_parallelism, wrappers))


def _wrappers(module: nn.Module) -> list[object]:
    found = [hook for kind in FORWARD_HOOKS for hook in getattr(module, kind, {}).values()]
    return [*found, module.forward] if "forward" in module.__dict__ else found


def _is_of_tensor_parallelism(wrapper: object) -> bool:
    home = getattr(wrapper, "__module__", None) or ""
    is_of_transformers = home.startswith("transformers.") and home.endswith(".tensor_parallel")
    return is_of_transformers or home.startswith("torch.distributed.tensor.")


def is_under_fsdp(module: nn.Module) -> bool:
    """Its parameters' memory may then be freed as soon as its forward returns."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_copy_by_ddp(node: object) -> bool:
    """Whether this node of a graph is DDP's copy of a model's results."""
    return isinstance(node, private.DdpCopyNode)
