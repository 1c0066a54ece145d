"""Forward and backward of whole models, untrained and without dropout, patched beside stock."""

import tempfile
from collections.abc import Callable
from unittest import mock

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import nn

from benchmarks.record import Bounds, Record
from benchmarks.whole_models import DEVICE, Subject, race_model
from devtools.cases import models, transducer_models
from devtools.cases.models import Settings, language_model, owsm_batch, owsm_model, text_batch
from devtools.cases.transducer_models import transducer, transducer_batch

transformers = pytest.importorskip("transformers")
_PARAKEET: Settings = dict(hidden_size=256, num_attention_heads=4, intermediate_size=1_024)
_SMOLLM_CLASSES = 49_152


def parakeet_ctc() -> Subject:
    """Eight layers of width 256, on two clips of 1,600 frames and 80 mels."""
    return _parakeet_ctc(80)


def parakeet_ctc_128() -> Subject:
    """The same with 128 mels."""
    return _parakeet_ctc(128)


def _parakeet_ctc(bins: int) -> Subject:
    torch.manual_seed(0)
    encoder = (
        _PARAKEET | transducer_models.NO_DROPOUT | dict(num_hidden_layers=8, num_mel_bins=bins)
    )
    config = transformers.ParakeetCTCConfig(encoder_config=encoder)
    batch = transducer_batch((200, 200), (50, 50), config.vocab_size, bins)
    del batch["decoder_input_ids"]
    return Subject(transformers.ParakeetForCTC(config).to(DEVICE).train(), batch)


def parakeet_tdt() -> Subject:
    """19 M parameters, with Parakeet's joiner: B 2, T 200, U 50, H 640, V 8,198."""
    encoder = _PARAKEET | dict(num_hidden_layers=2)
    model = transducer("tdt", 8_193, encoder, decoder_hidden_size=640)
    return Subject(model.to(DEVICE), transducer_batch((200, 200), (50, 50), 8_193, bins=80))


def wav2vec2() -> Subject:
    """The base model with its feature encoder frozen, as in fine-tuning, on two clips of 5 s."""
    torch.manual_seed(0)
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**models.NO_DROPOUT))
    model.freeze_feature_encoder()
    batch = dict(input_values=torch.randn(2, 80_000), labels=torch.randint(1, 32, (2, 70)))
    return Subject(model.to(DEVICE).train(), batch)


def owsm_ctc() -> Subject:
    """ESPnet's, with the real vocabulary, twelve layers of width 512 and two self-conditioned
    heads, on one clip of 15 s."""
    pytest.importorskip("espnet2.s2t.espnet_ctc_model")
    model = owsm_model(50_002, 512, layers=12, heads=[4, 8], bins=80)
    return Subject(model.to(DEVICE), owsm_batch((1_500,), 50, 50_002, ragged=False, bins=80))


def _smollm(width: int, layers: int) -> nn.Module:
    model = language_model(
        vocab_size=_SMOLLM_CLASSES,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 192,
        head_dim=64,
        initializer_range=0.02,
        tie_word_embeddings=True,
    )
    return model.to(DEVICE)


def smollm() -> Subject:
    """The sizes of SmolLM2-135M, on 512 tokens."""
    batch = text_batch(1, 512, _SMOLLM_CLASSES)
    return Subject(_smollm(576, 30), batch | dict(labels=batch["input_ids"]))


def distillation() -> Subject:
    """TRL's trainer teaches that model from one of SmolLM2-360M's sizes, on a prompt of 64 tokens
    and a completion of 448. Generating the completion is not included."""
    trl = pytest.importorskip("trl", minversion="1.20")
    datasets = pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "</s>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
    )
    settings = dict(report_to=[], use_cpu=DEVICE.type == "cpu", bf16=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("trl.trainer.base_trainer.send_telemetry"),  # it would go online
    ):
        trainer = trl.DistillationTrainer(
            _smollm(576, 30),
            teacher_model=_smollm(960, 32),
            args=trl.DistillationConfig(folder, **settings),
            train_dataset=datasets.Dataset.from_list([dict(prompt="")]),
            processing_class=tokenizer,
        )
    prompt, completion = text_batch(1, 512, _SMOLLM_CLASSES)["input_ids"].split([64, 448], 1)
    batch = dict(
        prompt_ids=prompt,
        prompt_mask=torch.ones_like(prompt),
        completion_ids=completion,
        completion_mask=torch.ones_like(completion),
    )
    return Subject(trainer.model.train(), batch, trainer)


_NEVER_SLOWER = (0.95, None)
SPEED_UPS: dict[Callable[[], Subject], Bounds] = {
    parakeet_ctc: (1.5, 2),
    parakeet_ctc_128: (1.5, 2),
    parakeet_tdt: (1.5, 2),
    wav2vec2: _NEVER_SLOWER,
    owsm_ctc: _NEVER_SLOWER,
    smollm: _NEVER_SLOWER,
    distillation: _NEVER_SLOWER,
}


@pytest.mark.parametrize("build", SPEED_UPS)
def test_step(benchmark: BenchmarkFixture, report: Record, build: Callable[[], Subject]) -> None:
    race_model(benchmark, report, build, SPEED_UPS[build])
