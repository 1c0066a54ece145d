"""A checkpoint's contents, which no strategy or world size shapes.

Format 1 is a folder that holds torch.distributed.checkpoint's files, with `model.<name>` for the
buffers and the trained parameters and `optimizer.<name>.{step,exp_avg,exp_avg_sq}`, and
`trainer.json`, with `format`, `step` and, in float16, the `scaler`.
"""

import io
import json
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader

from fastctc.train.parallel import whole
from fastctc.train.task import UserError, digest

FORMAT = 1


def read_versioned(path: Path, *objects: str) -> dict[str, Any]:
    try:
        contents: dict[str, Any] = json.loads(path.read_text())
        if (found := contents["format"]) == FORMAT:
            return contents | {name: dict(contents[name]) for name in objects}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged ({error!r})") from None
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
            with (Path(self.path) / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                try:
                    damaged = zipfile.ZipFile(io.BytesIO(file.read(place.length))).testzip()
                except Exception:  # a damaged directory raises all kinds
                    damaged = "directory"
            if damaged:
                raise ValueError(f"{file.name} is damaged, at {index.fqn}")
        return super().read_data(plan, planner)


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield
        except CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            if isinstance(cause, KeyboardInterrupt):
                raise cause from None
            raise UserError(f"{failure} ({cause!r})") from None


class State:
    """Everything that training changes. Loading writes into the live tensors."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler
    ) -> None:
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
        with _explaining(f"cannot write {folder}"):
            dcp.save(self.tensors, checkpoint_id=folder)  # type: ignore[attr-defined]

    def description(self, step: int) -> dict[str, Any]:
        return dict(format=FORMAT, step=step, scaler=self.scaler.state_dict())

    def load(self, folder: Path) -> None:
        scaler = read_versioned(folder / "trainer.json").get("scaler")
        with _explaining(f"cannot read {folder}; move it away to resume from the one before"):
            dcp.load(self.tensors, storage_reader=_CheckingReader(folder))  # type: ignore[attr-defined]
        if scaler:
            self.scaler.load_state_dict(scaler)

    def gather(self, keep: bool) -> dict[str, Tensor]:
        """The model's tensors, whole and on the host, with tied ones still tied. Every rank must
        call this, and only those that `keep` get them."""
        copies = {}
        for tensor in dict.fromkeys(self.named.values()):
            gathered = whole(tensor.detach())
            if keep:
                copies[tensor] = gathered.cpu()
        return {name: copies[tensor] for name, tensor in self.named.items() if keep}
