"""Small models from the real libraries, and their batches, for the tests and the benchmarks."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

import fastctc

Batch: TypeAlias = dict[str, Tensor]
Settings: TypeAlias = dict[str, object]  # of another library's model

SMALL: Settings = dict(
    vocab_size=97,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
    initializer_range=0.3,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)
NEO: Settings = dict(
    vocab_size=97, hidden_size=32, num_layers=1, num_heads=2, bos_token_id=1, eos_token_id=2
)
LANGUAGE_MODELS = {
    "llama": SMALL,
    "qwen3": SMALL | dict(tie_word_embeddings=True, head_dim=16),
    "gemma2": SMALL | dict(final_logit_softcapping=2.0, head_dim=16),
    "cohere": SMALL | dict(logit_scale=0.3),
    "granite": SMALL | dict(logits_scaling=4.0),
    "mixtral": SMALL
    | dict(num_local_experts=3, output_router_logits=True, router_aux_loss_coef=1.0),
    "opt": NEO | dict(num_hidden_layers=1, num_attention_heads=2, ffn_dim=48, dropout=0.0),
    "gpt_neo": NEO | dict(attention_types=[[["global"], 1]]),
}

HYBRID_MODELS: dict[str, Settings] = {
    "lfm2": dict(SMALL, num_hidden_layers=2, layer_types=["conv", "full_attention"]),
    "mamba": dict(SMALL, state_size=4),
    "mamba2": dict(SMALL, state_size=4, num_heads=4, head_dim=16, n_groups=1, chunk_size=4),
    "qwen3_next": dict(
        SMALL,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        head_dim=16,
        mlp_only_layers=[0, 1],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    ),
    "granitemoehybrid": dict(
        SMALL,
        num_hidden_layers=2,
        layer_types=["mamba", "attention"],
        num_local_experts=2,
        shared_intermediate_size=16,
        mamba_n_heads=4,
        mamba_d_state=4,
        mamba_chunk_size=4,
    ),
}


def language_model(kind: str = "llama", **changes: object) -> nn.Module:
    import transformers

    torch.manual_seed(0)
    settings = (LANGUAGE_MODELS | HYBRID_MODELS)[kind] | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    model: nn.Module = transformers.AutoModelForCausalLM.from_config(config)
    return model.train()


def other_model(kind: str) -> tuple[nn.Module, Batch]:
    """An encoder-decoder, a masked language model or a CTC model, and a batch."""
    import transformers

    if kind == "wav2vec2":
        return small_wav2vec2()
    torch.manual_seed(0)
    batch = text_batch()
    sizes: Settings = dict(vocab_size=97, decoder_start_token_id=1, pad_token_id=0)
    if kind == "bert":
        no_dropout = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        config = transformers.BertConfig(**SMALL, **no_dropout)
        return transformers.BertForMaskedLM(config).train(), batch
    if kind == "t5":
        sizes |= dict(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, dropout_rate=0.0)
    else:
        sizes |= dict(encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=16)
        sizes |= dict(decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=16)
        sizes |= dict(d_model=16, dropout=0.0, init_std=0.3, bos_token_id=1, eos_token_id=2)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    if kind == "whisper":
        config.update(dict(num_mel_bins=8, max_source_positions=10))
        batch = dict(input_features=torch.randn(2, 8, 20), labels=batch["labels"])
        return transformers.WhisperForConditionalGeneration(config).train(), batch
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).train()
    if kind == "bart":
        model.final_logits_bias.normal_()
    return model, batch


def text_batch(batch: int = 2, time: int = 9, classes: int = 97, seed: int = 0) -> Batch:
    ids = torch.randint(3, classes, (batch, time), generator=torch.Generator().manual_seed(seed))
    labels = ids.clone()
    labels[0, : time // 2] = -100
    return dict(input_ids=ids, labels=labels)


def with_lora(model: nn.Module, head: Literal["lora", "save"] | None = None) -> nn.Module:
    """The head gets an adapter too, or is trained whole. All adapters start away from zero."""
    import peft

    torch.manual_seed(1)
    targets = ["q_proj", "down_proj"]
    if head == "lora":
        targets.append("lm_head")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=targets,
        init_lora_weights=False,
        modules_to_save=["lm_head"] if head == "save" else None,
    )
    adapted: nn.Module = peft.get_peft_model(model, config)
    return adapted


NO_DROPOUT = dict(
    layerdrop=0.0,
    apply_spec_augment=False,
    hidden_dropout=0.0,
    activation_dropout=0.0,
    attention_dropout=0.0,
    final_dropout=0.0,
    feat_proj_dropout=0.0,
)


def small_wav2vec2() -> tuple[nn.Module, Batch]:
    import transformers

    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        vocab_size=11,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8] * 7,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        **NO_DROPOUT,
    )
    labels = torch.tensor([[3, 4, 4, 1], [5, 2, -100, -100]])
    mask = torch.arange(4_000) < torch.tensor([[4_000], [3_000]])
    batch = dict(input_values=torch.randn(2, 4_000), attention_mask=mask.long(), labels=labels)
    return transformers.Wav2Vec2ForCTC(config).train(), batch


def owsm_model(
    classes: int = 23,
    width: int = 16,
    layers: int = 3,
    heads: Sequence[int] = (1, 2),
    ctc: Settings | None = None,
    encoder: Settings | None = None,
    bins: int = 20,
    **options: object,
) -> nn.Module:
    """ESPnet's OWSM-CTC, with an intermediate CTC head after each of the layers in `heads`."""
    from espnet2.asr.ctc import CTC
    from espnet2.asr.encoder.e_branchformer_ctc_encoder import EBranchformerCTCEncoder
    from espnet2.asr.encoder.transformer_encoder import TransformerEncoder
    from espnet2.s2t.espnet_ctc_model import ESPnetS2TCTCModel

    torch.manual_seed(0)
    no_dropout = dict(dropout_rate=0.0, positional_dropout_rate=0.0, use_flash_attn=False)
    shape = dict(
        attention_heads=max(2, width // 64),
        attention_layer_type="selfattn",
        pos_enc_layer_type="abs_pos",
        cgmlp_linear_units=4 * width,
        num_blocks=layers,
        use_ffn=True,
        macaron_ffn=True,
        linear_units=4 * width,
        merge_conv_kernel=31,
        interctc_layer_idx=list(heads),
        interctc_use_conditioning=True,
        use_cross_attention=[i % 3 == 2 for i in range(layers)],
    )
    tokens = ["<blank>", "<na>", "<sos>", "<eos>", "<sop>", *map(str, range(classes - 5))]
    defaults = dict(interctc_weight=0.6, ctc_asr_only=[i == 0 for i in range(len(heads) + 1)])
    model: nn.Module = ESPnetS2TCTCModel(
        classes,
        tokens,
        None,  # no frontend,
        None,  # no SpecAugment,
        None,  # and no normalisation
        EBranchformerCTCEncoder(bins, width, **shape | no_dropout | (encoder or {})),
        TransformerEncoder(width // 2, width // 2, 2, width, 1, input_layer=None, **no_dropout),
        CTC(classes, width, **ctc or {}),
        **defaults | options,
    )
    return model.train()


def owsm_batch(
    frames: Sequence[int] = (150, 110, 130),
    size: int = 4,
    classes: int = 23,
    ragged: bool = True,
    bins: int = 20,
) -> Batch:
    generator = torch.Generator().manual_seed(0)
    batch = len(frames)
    speech = torch.randn(batch, max(frames), bins, generator=generator)
    fields = dict(speech=speech, speech_lengths=torch.tensor(frames))
    for name, width in (("text", size + 1), ("text_prev", 3), ("text_ctc", size), ("prefix", 2)):
        tokens = torch.randint(5, classes, (batch, width), generator=generator)
        lengths = torch.full((batch,), width)
        if ragged and name != "prefix":
            lengths -= torch.arange(batch) % 2 + (name == "text")
        fields[name] = tokens.masked_fill(torch.arange(width) >= lengths[:, None], -1)
        fields[f"{name}_lengths"] = lengths
    return fields


class StepResult(NamedTuple):
    loss: Tensor
    grads: dict[str, Tensor | None]  # by the parameter's name


def _whole(grad: Tensor | None) -> Tensor | None:
    """A sharded gradient is gathered."""
    gather = getattr(grad, "full_tensor", None)
    return grad if gather is None else gather()


def _loss_among(outputs: Any) -> Any:
    """A transducer's is not the first. The others are dropped, as they are in training."""
    has_named_loss = isinstance(outputs, Mapping) and "loss" in outputs
    return outputs["loss" if has_named_loss else 0]


def step(
    model: nn.Module, batch: Mapping[str, object], call: Callable[..., Any] | None = None
) -> StepResult:
    """Runs forward and backward, through `call` if there is one."""
    model.zero_grad()
    forward = model if call is None else call
    loss = _loss_among(forward(**copy.deepcopy(batch)))
    loss.sum().backward()
    grads = {name: _whole(parameter.grad) for name, parameter in model.named_parameters()}
    return StepResult(loss.detach(), grads)


def assert_same_step(actual: StepResult, wanted: StepResult, tolerance: float = 2e-5) -> None:
    """Some gradients are zero but for rounding, so each may also be off by a share of them all."""
    loss, grads = actual
    true_loss, true_grads = wanted
    torch.testing.assert_close(loss, true_loss, rtol=tolerance, atol=0)
    unused = [grads[name] for name, grad in true_grads.items() if grad is None]
    assert all(grad is None or not grad.any() for grad in unused)  # compiled code gives zeros
    used = {name: grad for name, grad in true_grads.items() if grad is not None}
    largest = max(grad.norm() for grad in used.values())
    assert largest > 0
    for name, true_grad in used.items():
        grad = grads[name]
        assert grad is not None, name
        assert (grad - true_grad).norm() <= tolerance * (true_grad.norm() + 0.01 * largest), name


def assert_patch_changes_nothing(
    model: nn.Module, batch: Mapping[str, object], tolerance: float = 2e-5
) -> fastctc.PatchReport:
    """Returns the report, and leaves the model patched."""
    wanted = step(model, batch)
    keys = list(model.state_dict())
    report = fastctc.patch(model)
    assert_same_step(step(model, batch), wanted, tolerance)
    assert list(model.state_dict()) == keys
    return report


def ran(calls: Iterable[tuple[str, str]]) -> list[str]:
    """The functions that ran, without the reference's, on which `patch` tries its swaps."""
    return [function for backend, function in calls if backend != "reference"]
