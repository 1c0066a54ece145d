"""When torch drops a private name, results stay right, and at most one feature is refused."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fastctc
from devtools import simulated_gpu
from fastctc._torch import private
from fastctc._torch.hooks import BACKWARD_HOOKS, FORWARD_HOOKS, has_only_fsdp_hooks, is_unhooked
from hidden_names import refusals_without

FEATURES = [
    "eager",
    "subclass_of_a_function",
    "lazy_tensors",
    "autocast",
    "logits_that_must_not_be_overwritten",
    "hooked_layer",
    "alignment",
    "transforms",
    "fx",
    "export",
    "compiled",
    "flops",
    "patch",
]
if hasattr(torch.jit, "trace"):
    FEATURES.append("jit")
# The names that nothing can stand in for, and the feature that needs each.
NEEDED_BY = {
    "torch:Tensor._base.__get__": "patch",
    "torch:Tensor._version.__get__": "patch",
    "torch:Tensor._make_wrapper_subclass": "patch",
    "torch._C:_set_throw_on_mutable_data_ptr": "patch",
    "torch._C:DisableTorchFunctionSubclass": "patch",
    "torch._C:_DisableTorchDispatch": "patch",
    "torch._subclasses.fake_tensor:unset_fake_temporarily": "patch",
    "torch._C:_get_tracing_state": "jit",
    "torch._C:_set_tracing_state": "jit",
    "torch:ops.aten._assert_tensor_metadata": "export",
    "torch.utils._python_dispatch:TorchDispatchMode": "flops",
}
PATHS = re.findall(r'"(torch[\w.]*:[\w.]+)"', Path(private.__file__).read_text())
OF_A_GPU = [path for path in PATHS if re.search("cuda|_task_id|callback|_version", path)]


def assert_only_their_features_are_refused(paths):
    refusals, asked = refusals_without(paths, FEATURES)
    assert asked.issuperset(paths)
    for feature, message in refusals.items():
        needed = [path for path in paths if NEEDED_BY.get(path) == feature]
        assert any(f"fastctc needs {path.replace(':', '.')} for" in message for path in needed)


@pytest.mark.release
@pytest.mark.parametrize("path", PATHS)
def test_without_one_name(path):
    assert_only_their_features_are_refused([path])


def test_without_every_name_that_has_a_stand_in():
    """But for the global hooks, without which `patch` would not run our ops at all."""
    paths = [path for path in PATHS if path not in NEEDED_BY and "_global_" not in path]
    assert_only_their_features_are_refused(paths)


def test_without_every_name_that_has_none():
    refusals, _ = refusals_without([*NEEDED_BY], FEATURES)
    assert refusals.keys() == {*NEEDED_BY.values()} & {*FEATURES}
    assert all(message.startswith("fastctc needs torch.") for message in refusals.values())


@pytest.mark.release
@pytest.mark.parametrize("path", OF_A_GPU)
def test_without_one_name_on_the_simulated_gpu(path):
    if reason := simulated_gpu.why_unavailable():
        pytest.skip(reason)
    refusals, asked = refusals_without([path], ["gpu", "gpu_weight_that_changes"], on_gpu=True)
    assert path in asked
    assert not refusals


@pytest.mark.parametrize("path", PATHS)
def test_this_torch_has_the_name(path):
    """Otherwise fastctc is slower than it should be, and `private.py` needs the new name."""
    if "_cuda" in path and not torch.backends.cuda.is_built():
        pytest.skip("this torch is built without CUDA")
    assert private.find(path) is not None


@pytest.mark.parametrize("kind", FORWARD_HOOKS + BACKWARD_HOOKS)
def test_a_module_whose_hooks_cannot_be_found_counts_as_hooked(kind):
    layer = nn.Linear(2, 2)
    assert is_unhooked(layer)
    assert has_only_fsdp_hooks(layer)
    del vars(layer)[kind]
    assert not is_unhooked(layer)
    assert not has_only_fsdp_hooks(layer)


def names_of_torch(source):
    """The dotted names that begin with `torch`, `Tensor` or `forward_ad`, imported ones too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            continue
        yield from (
            name for name in names if re.fullmatch(r"(torch|Tensor|forward_ad)\.[\w.]+", name)
        )


def test_no_other_file_takes_a_private_name_from_torch():
    found = {
        f"{path.name}: {name}"
        for path in Path(fastctc.__file__).parent.rglob("*.py")
        for name in names_of_torch(path.read_text())
        if re.search(r"\._[^_]", name) and not name.startswith("torch.ops.fastctc.")
    }
    assert not found
