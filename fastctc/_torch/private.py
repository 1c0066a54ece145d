"""The names that a release of torch may rename or drop, each with what then takes its place.

A stand-in is a public equivalent from `stand_ins.py`, or an answer that is always safe because it
leads to a slower route. Where there is neither, the name raises an error when it is used, so that
only the feature that needs it fails.
"""

import pkgutil
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from fastctc._torch import stand_ins


class _Missing(type):
    """The type of a name that has no stand-in. It is false, and calling it raises."""

    message: str

    def __bool__(cls) -> bool:
        return False

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(cls.message)


def find(path: str, stand_in: object = None) -> Any:
    """The object at `path`, which is "module:attributes", or `stand_in` if there is none."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return stand_in


def require(path: str, feature: str) -> Any:
    message = (
        f"fastctc needs {path.replace(':', '.')} for {feature}, and torch {torch.__version__} does "
        "not have it. Use a newer fastctc or an older torch."
    )
    return find(path, _Missing("Missing", (), {"message": message}))


# Who is watching a call. In doubt somebody is, and the call goes to the registered op.
DispatchKey = find("torch._C:DispatchKey")
DispatchKeySet = find("torch._C:DispatchKeySet")
included_keys = find("torch._C:_dispatch_tls_local_include_set")
raw_keys = find("torch._C:DispatchKeySet.raw_repr")
is_zero_tensor = find("torch:Tensor._is_zerotensor", lambda x: True)
mode_count = find("torch._C:_len_torch_dispatch_stack", lambda: 1)
mode_stack = find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
mode_of = find("torch._C:_get_dispatch_mode")
PROXY = find("torch._C:_TorchDispatchModeKey.PROXY")
is_transforming = find("torch._C:_are_functorch_transforms_active", stand_ins.is_transforming)
is_jit_tracing = find("torch.jit:is_tracing", stand_ins.is_jit_tracing)
# Its `_current_level` changes, so that has to be read from the module each time.
forward_mode: Any = forward_ad
if find("torch.autograd.forward_ad:_current_level") is None:
    forward_mode = stand_ins.ForwardMode()

# Faster forms of public calls.
empty_on_cpu = find("torch._C:_dynamo.guards._empty_strided_cpu")
empty_on_cuda = find("torch._C:_dynamo.guards._empty_strided_cuda")
current_device = find("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream = find("torch._C:_cuda_getCurrentRawStream", stand_ins.current_stream)
is_deterministic = find(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
is_any_autocast_on = find("torch._C:_is_any_autocast_enabled", lambda: True)
disable_autocast = find("torch._C:_DisableAutocast", stand_ins.disable_autocast)
disable_dynamo = find("torch._compile:_disable_dynamo", torch.compiler.disable)
save_for_backward = find("torch.autograd:Function.to_save.__set__", stand_ins.save_for_backward)
HAS_BACKWARD_CLASS = find("torch.autograd:Function._backward_cls") is not None
tree_map_only = find("torch.utils._pytree:tree_map_only", stand_ins.tree_map_only)

# Autograd's state. In doubt no memory is reused, and no copy of a weight is shared.
backward_may_repeat = find("torch._C:_autograd._get_current_graph_task_keep_graph", lambda: True)
backward_number = find("torch._C:_current_graph_task_id", lambda: -1)  # -1 outside of a pass
after_backward = find("torch.autograd:Variable._execution_engine.queue_callback", lambda _: None)
top_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks", stand_ins.top_hooks)
graph_nodes = find("torch._C:_functions")  # without their types, no node is recognised
# False in a pass that names its inputs, as `autograd.grad` does. In doubt it has named them.
is_whole_backward_pass = find("torch.autograd:_is_checkpoint_valid", lambda: False)
# Without it a version may change needlessly, of which autograd then complains.
beneath_autograd = find("torch._C:_AutoDispatchBelowADInplaceOrView", torch.no_grad)
exclude_key = find("torch._C:_SetExcludeDispatchKeyGuard")

# The hooks of all modules. In doubt there is one.
SOME_HOOKS = ("a hook",)
global_pre_hooks = find("torch.nn.modules.module:_global_forward_pre_hooks", SOME_HOOKS)
global_forward_hooks = find("torch.nn.modules.module:_global_forward_hooks", SOME_HOOKS)
global_backward_hooks = find("torch.nn.modules.module:_global_backward_hooks", SOME_HOOKS)

# Nothing public does what these do.
_HEADS = "the output layers and losses that `patch` swaps"
base_of = require("torch:Tensor._base.__get__", _HEADS)
version = require("torch:Tensor._version.__get__", _HEADS)
make_wrapper = require("torch:Tensor._make_wrapper_subclass", _HEADS)
forbid_data_ptr = require("torch._C:_set_throw_on_mutable_data_ptr", _HEADS)
no_subclass_functions = require("torch._C:DisableTorchFunctionSubclass", _HEADS)
no_subclass_dispatch = require("torch._C:_DisableTorchDispatch", _HEADS)
no_fake_tensors = require("torch._subclasses.fake_tensor:unset_fake_temporarily", _HEADS)
tracing_state = require("torch._C:_get_tracing_state", "torch.jit.trace")
set_tracing_state = require("torch._C:_set_tracing_state", "torch.jit.trace")
assert_metadata = require("torch:ops.aten._assert_tensor_metadata", "torch.export")
TorchDispatchMode = require("torch.utils._python_dispatch:TorchDispatchMode", "counting FLOPs")


def is_fsdp_hook(hook: object) -> bool:
    """Whether it only tells FSDP that the backward pass has come. In doubt it is the user's. These
    names are looked up only now, since they import FSDP."""
    function = getattr(hook, "func", None) or getattr(hook, "__func__", None)
    paths = (
        "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._pre_backward",
        "torch.distributed.fsdp._runtime_utils:_pre_backward_hook",
    )
    return any(function is find(path, stand_in=False) for path in paths)


# The node of the Function with which DDP copies a model's results. In doubt it is the user's.
DdpCopyNode = find("torch.nn.parallel.distributed:_DDPSink._backward_cls", ())


def is_graph_break_an_error() -> bool:
    """Under torch.compile. These names are looked up only now, since they import the compiler."""
    translator = find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
    is_set_to_raise = find("torch._dynamo.utils:_get_error_on_graph_break")
    if translator is None or is_set_to_raise is None:
        return True
    return bool(getattr(translator(), "one_graph", True) or is_set_to_raise())
