"""Loads `--model`: whole, or as a frame on the meta device whose weights come a part at a time."""

import argparse
import gc
import itertools
import logging
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fastctc.train.task import Task, UserError, explaining


def _set_dropout(config: Any, rate: float | None) -> None:
    for name in [name for name, value in vars(config).items() if type(value) in (int, float)]:
        # Ranks that skip different layers would wait for each other.
        if name.endswith("layerdrop") or (rate == 0 and "jitter" in name):
            setattr(config, name, 0.0)
        elif rate is not None and re.search("dropout|pdrop", name):
            setattr(config, name, rate)


def _choose_context(asked: int | None, positions: int | None) -> int:
    limit = positions if positions and positions > 0 else math.inf
    if asked and asked > limit:
        raise UserError(f"--context {asked} is more than the model's {limit} tokens")
    return asked or int(min(1024, limit))


class Pretrained(Task):
    def __init__(self, options: argparse.Namespace, shards: int) -> None:
        super().__init__()
        self.options, self.parts = options, 2 * shards
        self.adapter: list[tuple[nn.Module, str, Tensor]] = []
        failure = f"cannot load --model {options.model}"
        with explaining(failure):
            self.config = transformers.AutoConfig.from_pretrained(options.model)
            text_config = self.config.get_text_config()
        positions = getattr(text_config, "max_position_embeddings", None)
        options.context = _choose_context(options.context, positions)  # before the weights load
        with explaining(failure):
            _set_dropout(text_config, options.dropout)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
            if not shards:
                self.lm = self._load()
                return
            self.lm, found = self._load(device_map="meta", output_loading_info=True)
        self.lm.tie_weights()  # loading leaves a pair apart if the files hold both
        self.missing = found["missing_keys"]
        # Taken now, since LoRA changes the names and FSDP the tensors.
        self.owners = dict(self.lm.named_modules(remove_duplicate=False))
        self.tensors = dict(self.lm.named_buffers(remove_duplicate=False))
        self.tensors |= self.lm.state_dict(keep_vars=True)

    def _load(self, **where: Any) -> Any:
        torch.manual_seed(self.options.seed)  # for weights that the files lack
        load = transformers.AutoModelForCausalLM.from_pretrained
        # On a GPU, transformers may otherwise download kernels in the first step, or fail to.
        settings = dict(config=self.config, dtype=torch.float32, use_kernels=False)
        return load(self.options.model, **settings, **where)

    def add_lora(self) -> None:
        import peft

        options = self.options
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            r=options.lora_rank,
            lora_alpha=2 * options.lora_rank,
            lora_dropout=options.dropout or 0.0,
            fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in self.lm.modules()),
        )
        torch.manual_seed(options.seed)
        # peft draws the adapter on the host, and then moves it to its layer's device.
        drawing = register_module_parameter_registration_hook(lambda *at: self.adapter.append(at))
        with drawing, explaining(f"--lora does not work with {options.model}", ValueError):
            self.lm, self.product = peft.get_peft_model(self.lm, config), "adapter"

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """transformers reads the files, since it alone knows how their names and shapes differ
        from the model's. All but one part goes to the meta device each time."""
        for library in ("transformers", "accelerate"):  # they would report on every part
            logging.getLogger(library).setLevel(logging.ERROR)
        # mlp.up.weight shares a part with mlp.gate.weight, as a file may hold them as one tensor.
        families = {t: re.sub(r"\w+\.(?=\w+$)", "", name) for name, t in self.tensors.items()}
        ends = list(itertools.accumulate(tensor.numel() for tensor in families))
        first_end = dict(zip(reversed(families.values()), reversed(ends), strict=True))
        part_of = {t: (first_end[f] - 1) * self.parts // ends[-1] for t, f in families.items()}
        for part in sorted(set(part_of.values())):
            names = [name for name, tensor in self.tensors.items() if part_of[tensor] == part]
            here = dict.fromkeys([*names, *self.missing], "cpu")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The following device_map keys")  # of tensors
                loaded = self._load(device_map=dict.fromkeys(self.tensors, "meta") | here)
            firsts: dict[Tensor, Tensor] = {}
            for name in names:
                owner, _, own = name.rpartition(".")
                value = getattr(loaded.get_submodule(owner), own)
                if not torch.equal(firsts.setdefault(self.tensors[name], value), value):
                    raise UserError(f"{name} differs from the weight that the config ties it to")
                yield getattr(self.owners[owner], own), value
            del loaded, firsts, value
            gc.collect()  # accelerate's hooks make cycles, which would keep every part alive
        yield from ((getattr(owner, own), value) for owner, own, value in self.adapter)
