"""A checkpoint's contents, which no strategy or world size shapes.

Format 1 is a folder that holds torch.distributed.checkpoint's files, with `model.<name>` for the
buffers and the trained parameters and `optimizer.<name>.{step,exp_avg,exp_avg_sq}`, and
`trainer.json`, with `format`, `step` and, in float16, the `scaler`.
"""

import io
import json
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.optim import Optimizer

from fastctc.train.parallel import rank, whole
from fastctc.train.task import UserError, digest, explaining

FORMAT = 1


def read_versioned(path: Path, *objects: str) -> dict[str, Any]:
    with explaining(f"{path} is missing or damaged"):
        contents: dict[str, Any] = json.loads(path.read_text())
        if (found := contents["format"]) == FORMAT:
            return contents | {name: dict(contents[name]) for name in objects}
    raise UserError(f"{path} has format {found}, and this fastctc reads {FORMAT}: upgrade it")


def model_digest(model: nn.Module) -> str:
    """Covers every shape, and a sample of each frozen weight, which no checkpoint holds."""
    return digest(
        (name, tuple(p.shape), p.requires_grad or whole(p).flatten()[:64].float().tolist())
        for name, p in sorted(model.named_parameters())
    )


class _CheckingReader(FileSystemReader):
    """Each tensor is stored as a zip archive, whose checksums torch writes and never reads."""

    def read_data(self, plan: Any, planner: Any) -> Any:
        for index in dict.fromkeys(item.storage_index for item in plan.items):
            place = self.storage_data[index]
            path = Path(self.path) / place.relative_path
            with path.open("rb") as file, explaining(f"{path} is damaged, at {index.fqn}"):
                file.seek(place.offset)
                if zipfile.ZipFile(io.BytesIO(file.read(place.length))).testzip():
                    raise ValueError("a checksum is wrong")
        return super().read_data(plan, planner)


def _transfer(action: Any, tensors: dict[str, Any], failure: str, **where: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            action(tensors, **where)
        except CheckpointException as error:  # which holds each rank's, even an interrupt
            with explaining(failure):
                raise next(iter(error.failures.values()))[0] from None


class State:
    """Everything that training changes. Loading writes into the live tensors."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, scaler: torch.GradScaler) -> None:
        self.scaler = scaler
        # Taken now, while FSDP shows the shards, and a tied weight under each of its names.
        self.named = {
            name: tensor
            for name, tensor in model.state_dict(keep_vars=True).items()
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        }
        unique = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # AdamW would make these in its first step. torch's helpers take a step to get them, which
        # would count in the bias correction of a run whose first steps were skipped.
        for p in unique.values():
            moments = {name: torch.zeros_like(p) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[p] = {"step": torch.zeros((), device=p.device)} | moments
        buffers = {name: t for name, t in self.named.items() if not t.requires_grad}
        self.tensors = {
            "model": {name: t.detach() for name, t in (unique | buffers).items()},
            "optimizer": {name: optimizer.state[p] for name, p in unique.items()},
        }

    def save_tensors(self, folder: Path) -> None:
        _transfer(save, self.tensors, f"cannot write {folder}", checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        if scaler := read_versioned(folder / "trainer.json").get("scaler"):
            self.scaler.load_state_dict(scaler)
        failure = f"cannot read {folder} (move it away to resume from the one before)"
        _transfer(load, self.tensors, failure, storage_reader=_CheckingReader(folder))

    def gather(self) -> dict[str, Tensor]:
        """The model's tensors, whole and on rank 0's host, with tied ones still tied. Every rank
        must call this."""
        device = "meta" if rank() else "cpu"
        copies = {t: whole(t.detach()).to(device) for t in dict.fromkeys(self.named.values())}
        return {name: copies[tensor] for name, tensor in self.named.items()}
