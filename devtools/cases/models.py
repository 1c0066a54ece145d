"""Small models from the real libraries, and their batches, for the tests and the benchmarks."""

import copy

import torch

import fastctc

SMALL = dict(vocab_size=97, hidden_size=32, intermediate_size=48, num_hidden_layers=1)
SMALL |= dict(num_attention_heads=2, num_key_value_heads=2, initializer_range=0.3)
SMALL |= dict(bos_token_id=1, eos_token_id=2, pad_token_id=0)
NEO = dict(vocab_size=97, hidden_size=32, num_layers=1, num_heads=2, bos_token_id=1, eos_token_id=2)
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


_TWO = SMALL | dict(num_hidden_layers=2)
HYBRID_MODELS = {
    "lfm2": _TWO | dict(layer_types=["conv", "full_attention"]),
    "mamba": SMALL | dict(state_size=4),
    "mamba2": SMALL | dict(state_size=4, num_heads=4, head_dim=16, n_groups=1, chunk_size=4),
    "qwen3_next": _TWO
    | dict(layer_types=["linear_attention", "full_attention"], head_dim=16, mlp_only_layers=[0, 1])
    | {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
    | {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
    "granitemoehybrid": _TWO
    | dict(layer_types=["mamba", "attention"], num_local_experts=2, shared_intermediate_size=16)
    | dict(mamba_n_heads=4, mamba_d_state=4, mamba_chunk_size=4),
}


def language_model(kind="llama", **changes):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **(LANGUAGE_MODELS | HYBRID_MODELS)[kind] | changes
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def other_model(kind):
    """An encoder-decoder, a masked language model or a CTC model, and a batch."""
    import transformers

    if kind == "wav2vec2":
        return small_wav2vec2()
    torch.manual_seed(0)
    batch, sizes = text_batch(), dict(vocab_size=97, decoder_start_token_id=1, pad_token_id=0)
    if kind == "bert":
        no_dropout = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        config = transformers.BertConfig(**SMALL, **no_dropout)
        return transformers.BertForMaskedLM(config).train(), batch
    if kind == "t5":
        sizes |= dict(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, dropout_rate=0.0)
    else:
        each = dict(layers=1, attention_heads=2, ffn_dim=16)
        sizes |= {f"{part}coder_{name}": each[name] for part in ("en", "de") for name in each}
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


def text_batch(batch=2, time=9, classes=97, seed=0):
    ids = torch.randint(3, classes, (batch, time), generator=torch.Generator().manual_seed(seed))
    labels = ids.clone()
    labels[0, : time // 2] = -100
    return dict(input_ids=ids, labels=labels)


def with_lora(model, head=None):
    """`head` is None, "lora" or "save". All adapters start away from zero."""
    import peft

    torch.manual_seed(1)
    targets = ["q_proj", "down_proj", *["lm_head"] * (head == "lora")]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=targets,
        init_lora_weights=False,
        modules_to_save=["lm_head"] if head == "save" else None,
    )
    return peft.get_peft_model(model, config)


NO_DROPOUT = dict(layerdrop=0.0, apply_spec_augment=False) | {
    f"{name}_dropout": 0.0 for name in ("hidden", "activation", "attention", "final", "feat_proj")
}


def small_wav2vec2():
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
    classes=23, width=16, layers=3, heads=(1, 2), ctc=None, encoder=None, bins=20, **options
):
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
    return ESPnetS2TCTCModel(
        classes,
        tokens,
        *(None, None, None),
        EBranchformerCTCEncoder(bins, width, **shape | no_dropout | (encoder or {})),
        TransformerEncoder(width // 2, width // 2, 2, width, 1, input_layer=None, **no_dropout),
        CTC(classes, width, **ctc or {}),
        **defaults | options,
    ).train()


def owsm_batch(frames=(150, 110, 130), size=4, classes=23, ragged=True, bins=20):
    generator, batch = torch.Generator().manual_seed(0), len(frames)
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


def step(model, batch, call=None):
    """The loss, and every parameter's gradient or None."""
    model.zero_grad()
    loss = (model if call is None else call)(**copy.deepcopy(batch))[0]
    loss.sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters()}
    whole = {name: g.full_tensor() if hasattr(g, "full_tensor") else g for name, g in grads.items()}
    return loss.detach(), whole


def assert_same_step(actual, wanted, tolerance=2e-5):
    """Some gradients are zero but for rounding, so each may also be off by a share of them all."""
    torch.testing.assert_close(actual[0], wanted[0], rtol=tolerance, atol=0)
    unused = [actual[1][name] for name, grad in wanted[1].items() if grad is None]
    assert all(grad is None or not grad.any() for grad in unused)  # compiled code gives zeros
    grads = {name: grad for name, grad in wanted[1].items() if grad is not None}
    largest = max(grad.norm() for grad in grads.values())
    assert largest > 0
    for name, grad in grads.items():
        assert (actual[1][name] - grad).norm() <= tolerance * (grad.norm() + 0.01 * largest), name


def assert_patch_changes_nothing(model, batch, tolerance=2e-5):
    """Returns the report, and leaves the model patched."""
    wanted, keys = step(model, batch), list(model.state_dict())
    report = fastctc.patch(model)
    assert_same_step(step(model, batch), wanted, tolerance)
    assert list(model.state_dict()) == keys
    return report


def ran(calls):
    """Without the reference's, on which `patch` tries its swaps."""
    return [function for backend, function in calls if backend != "reference"]
