"""What earlier releases stored still works. store_release.py makes each release's folder."""

import collections
import gzip
import importlib
import io
import json
import pickle
import pickletools
import pkgutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from store_release import signatures, step

import fastctc
from devtools.cases.tokens import assert_all_close
from fastctc import _pickles
from fastctc._patch import libraries
from fastctc._patch.swap.base import Swap

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/signatures.json"))
PICKLES = [path for release in RELEASES for path in sorted(release.glob("*.pt.gz"))]
each_pickle = pytest.mark.parametrize("path", PICKLES, ids=lambda p: f"{p.parent.name}/{p.name}")


def load(path):
    for library in ("espnet2", "transformers"):
        if library in path.name:
            pytest.importorskip(library)
    return torch.load(io.BytesIO(gzip.decompress(path.read_bytes())), weights_only=False)


def saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file


def assert_stored_step(model, stored):
    assert_all_close(step(model, stored["batch"]), [x.double() for x in stored["step"]], 1e-4)


@each_pickle
def test_a_pickle_gives_its_stored_step_on_our_ops(path, calls):
    stored = load(path)
    model, report = stored["model"], stored["report"]
    assert_stored_step(model, stored)
    assert {backend for backend, _ in calls} == {"cpu"}
    if report is None:
        assert type(model) is getattr(fastctc, path.name.partition(".")[0])
        return

    assert type(report) is fastctc.PatchReport
    assert report.calls.keys() <= report.swapped.keys()
    if "token_weight" in stored["batch"]:  # which only a patched model takes
        return
    ours = calls.copy()
    # A convolution that is fused with the module around it draws other masks.
    for dropout in (part for part in model.modules() if isinstance(part, torch.nn.Dropout)):
        dropout.p = 0.0
    stored["step"] = step(model, stored["batch"])
    fastctc.unpatch(model)
    calls.clear()
    assert_stored_step(model, stored)
    assert not calls
    assert b"fastctc" not in saved(model).getvalue()

    again = fastctc.patch(model).swapped
    assert {name.removesuffix(".depthwise_conv") for name in report.swapped} <= again.keys()
    calls.clear()
    assert_stored_step(model, stored)
    assert collections.Counter(ours) <= collections.Counter(calls)


@each_pickle
def test_a_new_pickle_names_only_public_paths(path, calls):
    stored = load(path)
    step(stored["model"], stored["batch"])
    file = saved(stored)
    data = zipfile.ZipFile(file).read("archive/data.pkl")
    words = {word for _, word, _ in pickletools.genops(data) if "fastctc" in str(word)}
    named = {word for word in words if word.startswith("fastctc")}
    assert named
    assert named <= {f"fastctc {name}" for name in (*fastctc.__all__, "restore_swap")}
    file.seek(0)
    calls.clear()
    assert_stored_step(torch.load(file, weights_only=False)["model"], stored)
    assert calls


SWAPS = """
    causal_lm.CausalLM causal_lm.Head conformer.ConvolutionModule hybrid_lm.Mixer
    hybrid_lm.PackingMixer hybrid_packing.Backbone
    espnet_attention.LabelSmoothingLoss espnet_conv.GatingMlp
    espnet_conv.GatingUnit espnet_conv.GatingUnitOfRecogniser espnet_conv.Gelu
    espnet_conv.TransposedConv espnet_ctc.Asr espnet_ctc.Conditioning espnet_ctc.Ctc
    espnet_ctc.FirstLayer espnet_ctc.Owsm heads.Head heads.PointwiseHead keywords.Refusing
    keywords.RefusingForLiger torch_modules.CTCLoss
    torch_modules.CrossEntropyLoss torch_modules.DepthwiseConv1d transformers_ctc.CtcModel
    transformers_ctc.InForward transformers_ctc.InLossFunction trl_head.TrlModel
"""


@pytest.mark.parametrize("name", SWAPS.split())
def test_every_swap_that_a_pickle_may_name_is_still_there(name):
    class Original(torch.nn.Module):
        def forward(self, labels=None): ...
        def _conv_forward(self, input, weight, bias): ...

    if name.startswith("conformer"):
        Original = type("ConvolutionModule", (Original,), {"__module__": "espnet2"})
    if name.startswith("hybrid_lm"):
        Original = pytest.importorskip("transformers.models.lfm2.modeling_lfm2").Lfm2ShortConv

    pytest.importorskip("transformers")
    assert isinstance(fastctc.restore_swap(name, Original), Original)


def subclasses(cls):
    return {found for child in cls.__subclasses__() for found in (child, *subclasses(child))}


def test_every_swap_has_a_key_and_every_key_a_class():
    pytest.importorskip("transformers")
    for found in pkgutil.walk_packages(libraries.__path__, f"{libraries.__name__}."):
        importlib.import_module(found.name)
    # Those that `patch` can choose have a line for the report.
    swaps = [cls for cls in subclasses(Swap) if hasattr(cls, "description")]
    swaps = [cls for cls in swaps if cls.__module__.startswith("fastctc.")]
    # No module gets these.
    bases = ("JoinerSwap", "LossSwap", "Subsampling", "_TdtLoss", "TransducerModel")
    swaps = [cls for cls in swaps if cls.__name__ not in bases]
    assert len(swaps) >= 24
    assert all(_pickles.key_of(swap) for swap in swaps)
    assert all(_pickles.key_of(_pickles._class_of(key)) == key for key in _pickles.KEYS)


def former(path):
    """What a pickle gets for a global in `fastctc._patch`."""
    module, _, name = f"fastctc._patch.{path}".rpartition(".")
    return pickle.loads(f"c{module}\n{name}\n.".encode())


def test_the_parts_of_a_trainer_load_by_their_former_paths_and_are_saved_by_key():
    transformers = pytest.importorskip("transformers")
    trainer = former("trainer._blank")(transformers.Trainer)
    trainer.label_smoother = former("smoothing.Smoother")(0.25)
    trainer.collator = object.__new__(former("collating.WeightCollator"))
    data = pickle.dumps(trainer)
    assert b"fastctc._" not in data
    twin = pickle.loads(data)
    assert type(twin) is type(trainer) is not transformers.Trainer
    assert twin.label_smoother == trainer.label_smoother
    assert type(twin.collator) is type(trainer.collator)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_class_that_was_allowed_still_loads_with_weights_only(release):
    data = gzip.decompress((release / "CTCLoss.pt.gz").read_bytes())
    with torch.serialization.safe_globals([fastctc.CTCLoss]):
        stored = torch.load(io.BytesIO(data), weights_only=True)
        assert torch.load(saved(stored["model"]), weights_only=True).blank == 5
    assert_stored_step(stored["model"], stored)


@pytest.mark.release
@pytest.mark.parametrize("name", ["ConvGate", "patched-Conv1d"])
@pytest.mark.parametrize("again", [False, True], ids=["stored", "new"])
def test_a_pickle_loads_before_fastctc_is_imported(name, again):
    path = RELEASES[0] / f"{name}.pt.gz"
    data = saved(load(path)).getvalue() if again else gzip.decompress(path.read_bytes())
    script = """if True:
        import io, sys, torch
        stored = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)
        torch.manual_seed(0)
        print(stored["model"](**stored["batch"]).square().sum().item())
    """
    loss = float(subprocess.check_output([sys.executable, "-c", script], input=data))
    assert loss == pytest.approx(load(path)["step"][0].item(), rel=1e-5)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_call_that_a_release_took_still_means_the_same(release):
    """A later release may add parameters that have defaults, but not move a positional one."""
    current = signatures()
    for name, stored in json.loads((release / "signatures.json").read_text()).items():
        # This default became None, which corrects the gradient wherever False was wrong.
        before = [[*p[:2], "None"] if p[0] == "exact_grad" else p for p in stored]
        positional = [p for p in before if p[1] != "KEYWORD_ONLY"]
        assert current[name][: len(positional)] == positional, name
        assert all(parameter in current[name] for parameter in before), name
        added = [parameter for parameter in current[name] if parameter not in before]
        assert all(default is not None for _, _, default in added), name
