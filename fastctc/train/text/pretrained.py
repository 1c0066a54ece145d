"""Loads `--model`: whole, or on the meta device with weights that follow a part at a time."""

import gc
import logging
import re
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
)

from fastctc.train.errors import UserError, explaining
from fastctc.train.options import TextOptions

_USUAL_CONTEXT = 1024
_PARTS_PER_SHARD = 2  # Loading a part then takes about half the memory of a rank's shards.


class Pretrained:
    """The language model as transformers gives it, with its tokenizer."""

    def __init__(self, options: TextOptions, shards: int) -> None:
        self.options = options
        self.part_count = _PARTS_PER_SHARD * shards
        failure = f"cannot load --model {options.model}"
        with explaining(failure):
            self.config = AutoConfig.from_pretrained(options.model)
            text_config = self.config.get_text_config()
        # A wrong --context is refused before the weights load, which is slow.
        self.context = _choose_context(options.context, text_config)
        with explaining(failure):
            _set_dropout(text_config, options.dropout)
            self.tokenizer = AutoTokenizer.from_pretrained(options.model)
            if not shards:
                self.lm = self._load()
                return
            self.lm, loading_info = self._load(device_map="meta", output_loading_info=True)

        self.lm.tie_weights()  # Loading leaves a tied pair apart if the files hold both.
        self.names_not_in_files: list[str] = list(loading_info["missing_keys"])
        # These are taken now, since LoRA will change the names and FSDP the tensors.
        self.owners: dict[str, nn.Module] = dict(self.lm.named_modules(remove_duplicate=False))
        self.tensors: dict[str, Tensor] = dict(self.lm.named_buffers(remove_duplicate=False))
        self.tensors.update(self.lm.state_dict(keep_vars=True))

    def _load(self, **keywords: object) -> PreTrainedModel:
        torch.manual_seed(self.options.seed)  # Weights that the files lack are drawn at random.
        return AutoModelForCausalLM.from_pretrained(
            self.options.model,
            config=self.config,
            dtype=torch.float32,
            # On a GPU, transformers may otherwise download kernels in the first step, or fail to.
            use_kernels=False,
            **keywords,
        )

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Gives each tensor of a model that was made for shards, with its value.

        transformers reads the files, since it alone knows how their names and shapes differ from
        the model's. It loads the model several times, with all but one part on the meta device.
        """
        for library in ("transformers", "accelerate"):  # They would report on every part.
            logging.getLogger(library).setLevel(logging.ERROR)
        for names in _divide(self.tensors, self.part_count):
            yield from self._weights_of_part(names)
            gc.collect()  # accelerate's hooks make cycles, which would keep every part alive.

    def _weights_of_part(self, names: list[str]) -> Iterator[tuple[Tensor, Tensor]]:
        device_map = dict.fromkeys(self.tensors, "meta")
        # Missing weights are drawn with every part, so that they get the same values as when the
        # model is loaded whole.
        for name in (*names, *self.names_not_in_files):
            device_map[name] = "cpu"
        with warnings.catch_warnings():
            # transformers expects the names of modules, but those of tensors work too.
            warnings.filterwarnings("ignore", "The following device_map keys")
            loaded = self._load(device_map=device_map)

        first_values: dict[Tensor, Tensor] = {}
        for name in names:
            owner, _, attribute = name.rpartition(".")
            value = getattr(loaded.get_submodule(owner), attribute)
            first_value = first_values.setdefault(self.tensors[name], value)
            if not torch.equal(first_value, value):
                raise UserError(f"{name} differs from the weight that the config ties it to")
            yield getattr(self.owners[owner], attribute), value


def _divide(tensors: dict[str, Tensor], count: int) -> list[list[str]]:
    """Divides the names into at most `count` parts, whose tensors have about equal sizes.

    Tied tensors stay together. So does a family such as mlp.up.weight and mlp.gate.weight, because
    a file may hold those as one tensor.
    """
    family_of: dict[Tensor, str] = {}
    for name, tensor in tensors.items():
        family_of[tensor] = re.sub(r"\w+\.(?=\w+$)", "", name)

    # With all tensors laid end to end, a family goes to the part in which its first tensor ends.
    total = sum(tensor.numel() for tensor in family_of)
    part_of: dict[str, int] = {}
    end = 0
    for tensor, family in family_of.items():
        end += tensor.numel()
        part_of.setdefault(family, (end - 1) * count // total)

    parts: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        parts.setdefault(part_of[family_of[tensor]], []).append(name)
    return [parts[number] for number in sorted(parts)]


def _choose_context(asked: int | None, config: PretrainedConfig) -> int:
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if limit is None or limit <= 0:
        return asked or _USUAL_CONTEXT
    if asked and asked > limit:
        raise UserError(f"--context {asked} is more than the model's {limit} tokens")
    return asked or int(min(_USUAL_CONTEXT, limit))


def _set_dropout(config: PretrainedConfig, rate: float | None) -> None:
    """Replaces every dropout rate, unless `rate` is None. LayerDrop is always turned off."""
    for name, value in list(vars(config).items()):
        if type(value) not in (int, float):
            continue
        if name.endswith("layerdrop"):
            setattr(config, name, 0.0)  # Ranks that skip different layers would wait for ever.
        elif rate == 0 and "jitter" in name:
            setattr(config, name, 0.0)  # A router's noise is no dropout, but is just as random.
        elif rate is not None and re.search("dropout|pdrop", name):
            setattr(config, name, rate)
