"""A checkpoint's contents, which are the same for every strategy and number of processes.

Format 1 is a folder with two things in it:

- torch.distributed.checkpoint's files. They hold `model.<name>` for the buffers and the trained
  parameters, and `optimizer.<name>.{step,exp_avg,exp_avg_sq}`.
- `trainer.json`, with `format`, `step` and, in float16, the `scaler`.
"""

import io
import json
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.futures import Future

from fastctc.train.errors import UserError, explaining
from fastctc.train.optimizer import Optimizer
from fastctc.train.parallel.processes import rank
from fastctc.train.parallel.strategies import whole

FORMAT = 1


def read_versioned(path: Path) -> dict[str, Any]:
    """Reads a JSON file of a run, and refuses one whose format this release does not know."""
    with explaining(f"{path} is missing or damaged"):
        contents: dict[str, Any] = json.loads(path.read_text())
        found = contents["format"]
    if found != FORMAT:
        raise UserError(f"{path} has format {found}, and this fastctc reads {FORMAT}: upgrade it")
    return contents


class State:
    """Everything that training changes. Loading writes into the live tensors."""

    def __init__(self, module: nn.Module, optimizer: Optimizer) -> None:
        """Under FSDP, the module must be showing its shards and not its gathered weights."""
        self.scaler = optimizer.scaler
        # The export has a tied weight under each of its names, and a checkpoint has it once.
        self.exported: dict[str, Tensor] = {
            name: tensor
            for name, tensor in module.state_dict(keep_vars=True).items()
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        }
        model_state: dict[str, Tensor] = {}
        optimizer_state = {}
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                model_state[name] = parameter.detach()
                optimizer_state[name] = optimizer.adam.state[parameter]
        for name, tensor in self.exported.items():
            if not tensor.requires_grad:
                model_state[name] = tensor.detach()
        self.tensors = {"model": model_state, "optimizer": optimizer_state}

    def save_tensors(self, folder: Path) -> None:
        """Every rank must call this, and writes its own shards."""
        with _transferring(f"cannot write {folder}"):
            save(self.tensors, checkpoint_id=folder)

    def save_description(self, folder: Path, step: int) -> None:
        description = {"format": FORMAT, "step": step, "scaler": self.scaler.state_dict()}
        (folder / "trainer.json").write_text(json.dumps(description))

    def load(self, folder: Path) -> None:
        """Every rank must call this."""
        scaler_state = read_versioned(folder / "trainer.json").get("scaler")
        if scaler_state:
            self.scaler.load_state_dict(scaler_state)
        with _transferring(f"cannot read {folder} (move it away to resume from the one before)"):
            load(self.tensors, storage_reader=_CheckingReader(folder))

    def gather(self) -> dict[str, Tensor]:
        """The model's tensors, whole and on rank 0's host, with tied ones still tied.

        Every rank must call this.
        """
        device = "cpu" if rank() == 0 else "meta"
        copies: dict[Tensor, Tensor] = {}
        for tensor in self.exported.values():
            if tensor not in copies:
                copies[tensor] = whole(tensor.detach()).to(device)
        return {name: copies[tensor] for name, tensor in self.exported.items()}


class _CheckingReader(FileSystemReader):
    """Each tensor is stored as a zip archive, whose checksums torch writes but never reads."""

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for index in dict.fromkeys(item.storage_index for item in plan.items):
            place = self.storage_data[index]
            path = Path(self.path) / place.relative_path
            with path.open("rb") as file, explaining(f"{path} is damaged, at {index.fqn}"):
                file.seek(place.offset)
                archive = zipfile.ZipFile(io.BytesIO(file.read(place.length)))
                if archive.testzip():
                    raise ValueError("a checksum is wrong")
        return super().read_data(plan, planner)


@contextmanager
def _transferring(failure: str) -> Iterator[None]:
    """Surrounds torch's `save` or `load`, which wrap every rank's error, even an interrupt."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield
        except CheckpointException as wrapped:
            first_error, _ = next(iter(wrapped.failures.values()))
            with explaining(failure):
                raise first_error from None
