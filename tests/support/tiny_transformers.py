"""Builds any of transformers' models that have a language or CTC head, tiny, with a batch."""

import copy
import inspect
import re

import numpy as np
import torch
import transformers

CLASSES = 131
PAD = 0
_HEADED = re.compile(
    "(ForCausalLM|LMHeadModel|LMHead|DoubleHeadsModel|ForMaskedLM|ForConditionalGeneration|ForCTC"
    "|ForPreTraining|ForSpeechToText|ForTextToText|EncoderDecoderModel|ForUniversalGeneration)$"
)
_SIZES = {
    32: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size embedding_dim "
    "hidden_dim word_embed_proj_dim output_hidden_size projection_dim true_hidden_size "
    "intra_bottleneck_size encoder_hidden_size cross_attention_hidden_size "
    "out_hidden_size lru_width input_embedding_size output_embedding_size "
    "attention_hidden_size d_latents pooler_hidden_size text_hidden_size",
    48: "intermediate_size ffn_dim d_ff n_inner d_inner dff ffn_hidden_size encoder_ffn_dim "
    "dim_ff decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size "
    "feed_forward_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size speech_encoder_intermediate_size "
    "mlp_dim",
    16: "head_dim d_kv d_head dim_head v_head_dim global_head_dim kv_lora_rank q_lora_rank "
    "kv_channels linear_key_head_dim linear_value_head_dim attention_head_size "
    "hidden_size_per_layer_input mamba_chunk_size chunk_size state_size mamba_d_state "
    "ssm_state_size index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_attention_heads num_heads n_head n_heads num_key_value_heads "
    "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads "
    "num_decoder_attention_heads decoder_num_attention_heads "
    "encoder_num_attention_heads encoder_num_key_value_heads "
    "decoder_num_key_value_heads num_experts_per_tok moe_k linear_num_key_heads "
    "index_n_heads linear_num_value_heads speech_encoder_attention_heads "
    "num_conv_pos_embedding_groups",
    1: "n_group topk_group n_groups",
    CLASSES: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size "
    "vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = re.compile(r"(num_(\w+_)?layers|n_layers?|\w*coder_layers|depth|num_blocks)$")
_MOST_PARAMETERS = 100_000_000
# Some configs have no default for these.
_NEEDED = dict(vocab_size=CLASSES, num_experts_per_tok=2, n_routed_experts=4, n_shared_experts=1)
_NEEDED |= dict(vocabulary_map={"<image>": 125, "<|extra_200|>": 126})


_PAIRS = ("next_sentence_label", "sentence_order_label")


_MAMBA = dict(mamba_n_heads=4, mamba_d_head=16, use_cache=False)
_REFORMER = dict(axial_pos_embds=False, attn_layers=["local"], hidden_dropout_prob=0.0)
_REFORMER |= dict(local_attention_probs_dropout_prob=0.0)  # it seeds its own dropout
# By how a class's name starts: settings that come last, wherever its config has them.
_SETTINGS = {
    "Bamba": _MAMBA,
    "GraniteMoeHybrid": _MAMBA,
    "Bailing": dict(num_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1),
    "Blt": dict(encoder_hash_byte_group_vocab=50, hidden_size_global=32, use_cache=False),
    "Emu3": dict(base_channels=32, channel_multiplier=[1, 1], num_res_blocks=1),
    "KimiLinear": dict(num_experts_per_token=2),
    "Lfm2Moe": dict(layer_types=["conv", "full_attention"], num_dense_layers=1),
    "Luke": dict(entity_vocab_size=10),
    "MoonshineStreamingFor": dict(num_key_value_heads=2),
    "Musicgen": dict(num_codebooks=1, decoder_start_token_id=PAD),
    "Perceiver": dict(max_position_embeddings=12),
    "ReformerFor": _REFORMER,
    "ReformerModel": _REFORMER | dict(is_decoder=True),
    "Udop": dict(decoder_start_token_id=PAD),
    "Xmod": dict(default_language="en_XX"),
    "Zamba2": dict(
        attention_hidden_size=64, attention_head_dim=32, layers_block_type=["mamba", "hybrid"]
    ),
    "Qwen2_5OmniThinker": dict(vision_start_token_id=125),
    "Qwen3OmniMoeThinker": dict(vision_start_token_id=125),
}


def _inputs(name, ids, labels):
    """Those that cannot be told from a model's signature."""
    image = dict(pixel_values=torch.randn(2, 3, 224, 224))
    tokens = dict(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels)
    pictured = tokens | image | dict(input_ids=ids.where(torch.arange(12) > 1, 125))
    places = (torch.arange(12) < 2).expand(2, 12)
    known = {
        "Blip2": pictured,
        "InstructBlipFor": pictured | dict(qformer_input_ids=ids),
        "Kosmos2For": tokens | image | dict(image_embeds_position_mask=places),
        "Lxmert": tokens
        | dict(visual_feats=torch.randn(2, 3, 2_048), visual_pos=torch.rand(2, 3, 4)),
        "Musicgen": tokens | dict(labels=labels[..., None]),
        "OmniASRForCTC": dict(
            input_values=torch.randn(2, 1, 6_000),
            labels=ids[:, :3],
            padding_mask=torch.ones(2, 6_000).long(),
        ),
        "Pix2Struct": dict(flattened_patches=torch.rand(2, 5, 770), labels=labels),
        "Reformer": dict(input_ids=ids.repeat(1, 16), labels=labels.repeat(1, 16)),
        "Udop": tokens | image | dict(bbox=torch.zeros(2, 12, 4)),
        "VisualBert": tokens
        | dict(visual_embeds=torch.randn(2, 3, 512), labels=torch.cat([labels, labels[:, :3]], 1)),
    }
    return [batch for start, batch in known.items() if name.startswith(start)]


for _name in ("Blip2", "InstructBlip"):
    _SETTINGS[_name] = dict(num_query_tokens=2, image_token_index=125)
_SETTINGS["Kosmos2For"] = dict(latent_query_num=2)


def _with_settings(settings, changes, top=True):
    inner = {k: _with_settings(v, changes, False) for k, v in settings.items() if type(v) is dict}
    return settings | inner | {k: v for k, v in changes.items() if top or k in settings}


def names():
    return [name for name in dir(transformers) if _HEADED.search(name) and name[:4] != "Auto"]


def _shrunk(settings, sizes, depth):
    small = {}
    layers = settings.get("num_hidden_layers")
    for name, value in settings.items():
        if name == "per_layer_config" or (value is None and name in _NEEDED):
            value = _NEEDED.get(name) if value is None else None
        elif name == "attn_config":
            value = dict(value, rope_theta=1e4, clip_qkv=8, kv_n_heads=2)
        elif isinstance(value, dict) and ("model_type" in value or name.endswith("_config")):
            value = _shrunk(value, sizes, depth)
        elif name in sizes and (type(value) is int or (value is None and sizes.get("fill"))):
            value = sizes[name] if value is None or "vocab" in name else min(value, sizes[name])
        elif type(value) is int and _DEPTHS.match(name):
            value = min(value, depth)
        elif type(value) is int and re.search("token_(id|index)$|_index$", name) and value > 120:
            value = 120 + value % 10
        elif isinstance(value, list) and len(value) == layers:
            kinds = list(dict.fromkeys(map(str, value)))  # one layer of each kind, if they fit
            firsts = [next(v for v in value if str(v) == kind) for kind in kinds]
            value = (firsts + value)[: min(depth, layers)]
        elif type(value) is float and name.endswith(("layerdrop", "conv_dropout")):
            value = 0.0  # a patched Conformer draws other masks
        elif name in ("pad_token_id", "decoder_start_token_id") and value is None:
            value = PAD
        elif name == "mamba_d_head":
            value = sizes.get(name, value)
        elif name == "apply_spec_augment":
            value = False
        elif name == "conv_dim" and isinstance(value, (list, tuple)):
            value = [8] * len(value)
        elif name == "num_kv_shared_layers":
            value = 0
        elif name == "mrope_section" or (name == "rope_parameters" and sizes.get("mrope")):
            value = _rope(value)
        elif isinstance(value, dict) and "rope" in name:
            value = _shrunk(value, {}, depth)
        small[name] = value
    return small


def _rope(value):
    if not isinstance(value, dict):
        return [2, 3, 3]
    return value | dict(mrope_section=[2, 3, 3], partial_rotary_factor=1.0)


def _default(cls):
    if not cls.__name__.endswith("EncoderDecoderModel"):
        return cls.config_class()
    first = {"Speech": "Wav2Vec2", "Vision": "ViT", "": "Bert"}[cls.__name__[:-19]]
    parts = getattr(transformers, f"{first}Config")(), transformers.BertConfig()
    config = cls.config_class.from_encoder_decoder_configs(*parts)
    config.pad_token_id = config.decoder_start_token_id = PAD
    return config


def _configs(cls):
    """Models tie their sizes to each other in many ways, so several are tried."""
    settings = _default(cls).to_dict()
    changes = next((v for start, v in _SETTINGS.items() if cls.__name__.startswith(start)), {})
    narrow = {n: size for n, size in SIZES.items() if size in (48, 4, 1, CLASSES) or "per_tok" in n}
    mamba = dict(mamba_n_heads=4, mamba_d_head=16, mamba_num_heads=4, mamba_head_dim=16)
    mamba |= dict(mamba_d_ssm=64, num_heads=4)
    latent = dict(head_dim=8, qk_head_dim=16)
    for sizes in (
        *(SIZES, SIZES | mamba, SIZES | latent, SIZES | dict(fill=True), SIZES | dict(mrope=True)),
        narrow,
    ):
        for depth in (2, 4, 1, 99):
            yield lambda s=sizes, d=depth: cls.config_class.from_dict(
                _with_settings(_shrunk(copy.deepcopy(settings), s, d), changes)
            )


def _batches(model):
    taken = inspect.signature(model.forward).parameters
    config = model.config
    ids = torch.randint(3, 100, (2, 12))
    labels = ids.where(torch.arange(24).view(2, 12) % 5 != 2, -100)
    yield from _inputs(type(model).__name__, ids, labels)
    text = dict(input_ids=ids, attention_mask=torch.ones_like(ids))
    if type(model).__name__.endswith("ForCTC"):
        text = {}
        labels = ids[:, :3].clone()
        labels[1, 2] = config.pad_token_id if "Parakeet" in type(model).__name__ else -100
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]

    def setting(*names, default):
        found = (getattr(part, name, None) for name in names for part in parts)
        return next((value for value in found if isinstance(value, int)), default)

    bins = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim")
    bins = setting(*bins, default=80)
    side = min(setting("image_size", default=224), 384)
    frames = 2 * min(setting("max_source_positions", default=100), 1_500)
    others = [
        {},
        dict(input_values=torch.randn(2, 6_000)),
        # Over many more frames, torch's own CTC is further from float64 than the sweep allows.
        dict(input_features=torch.randn(2, 64, bins), attention_mask=torch.ones(2, 64).long()),
        dict(input_features=torch.randn(2, 50, 4 * bins), attention_mask=torch.ones(2, 50).long()),
        dict(input_features=torch.randn(2, bins, frames)),
        dict(pixel_values=torch.randn(2, 3, side, side)),
    ]
    for other in others:
        for given in (text | other, text | other | dict(decoder_input_ids=ids), other):
            if given and all(name in taken for name in (*other, *{*given} - {"attention_mask"})):
                for more in (
                    {},
                    *({name: torch.tensor([0, 1])} for name in _PAIRS if name in taken),
                ):
                    yield given | more | ({"labels": labels} if "labels" in taken else {})


def loss_of(model, batch):
    """A model that takes no labels gets a loss as a user would write it."""
    torch.manual_seed(1)
    np.random.seed(1)
    outputs = model(**copy.deepcopy(batch))
    if "labels" in batch:
        return outputs.loss.sum()
    rows = outputs.logits.flatten(0, -2)
    return torch.nn.functional.cross_entropy(rows, torch.arange(len(rows)) % rows.shape[1])


def has_head(model):
    """Many `ForPreTraining` models predict pixels, or tell true tokens from false ones."""
    sizes = (getattr(part, "out_features", 0) for part in model.modules())
    return not type(model).__name__.endswith("ForPreTraining") or CLASSES in sizes


def build(name):
    """The model in training and a batch that it trains on, or why there are none."""
    try:
        cls = getattr(transformers, name)
        configs = list(_configs(cls))
    except Exception as error:
        return f"it has no default config: {error!r}"
    errors = []
    for make in configs:
        try:
            config = make()
            with torch.device("meta"):
                count = sum(p.numel() for p in cls(copy.deepcopy(config)).parameters())
            if count > _MOST_PARAMETERS:
                raise MemoryError(f"{count:,} parameters")
            torch.manual_seed(0)
            model = cls(config).train()
        except Exception as error:
            errors.append(repr(error))
            continue
        for batch in _batches(model) if has_head(model) else ():
            try:
                loss = loss_of(model, batch)
                loss.backward()
                grads = [p.grad for p in model.parameters() if p.grad is not None]
                if loss > 0 and all(grad.isfinite().all() for grad in grads):
                    return model, batch
            except Exception as error:
                errors.append(repr(error))
            model.zero_grad()
        if not has_head(model):
            return "it has no language head"
    return f"the stock model does not train when tiny: {errors[0] if errors else None}"
