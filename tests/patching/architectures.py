"""Builds a tiny model of any architecture in the installed transformers, and a batch for it."""

import copy
import dataclasses

import torch

from tests.patching.models import VOCABULARY, batch, disturbed, transformers

IMAGE_TOKEN = VOCABULARY - 1
# Each setting that a configuration has takes the value that it is listed under.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    96: "intermediate_size intermediate_size_mlp ffn_hidden_size ffn_dim dense_intermediate_size "
    "prefix_dense_intermediate_size decoder_ffn_dim encoder_ffn_dim",
    64: "hidden_size d_model n_embd out_hidden_size embedding_size lru_width",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size share_expert_dim",
    16: "head_dim attention_head_dim kv_channels v_head_dim swa_head_dim "
    "swa_v_head_dim qk_head_dim q_lora_rank kv_lora_rank o_lora_rank index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim "
    "mamba_headdim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim mamba_n_heads mamba_num_heads n_mamba_heads state_size "
    "mamba_d_state ssm_state_size chunk_size mamba_chunk_size index_topk laurel_rank",
    4: "num_hidden_layers num_layers n_layer num_attention_heads num_key_value_heads num_heads "
    "swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads linear_num_value_heads "
    "linear_num_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "zero_expert_num index_n_heads index_num_heads n_head n_heads n_layers decoder_layers "
    "encoder_layers decoder_attention_heads encoder_attention_heads",
    2: "num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts depth o_groups eos_token_id",
    IMAGE_TOKEN: "image_token_id image_token_index",
    1: "decoder_start_token_id n_group topk_group n_groups mamba_n_groups "
    "first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
}
SIZES = {name: value for value, names in _SIZES.items() for name in names.split()}
_NO_ROUTER_LOSS = {"output_router_logits": False}  # which fails in some releases, even unpatched
_HYBRID = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_SMALL_IMAGES = {"image_size": 28, "patch_size": 14}
_ROPE_SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
}
SPECIAL = {
    "codegen": {"rotary_dim": 4},
    "doge": _NO_ROUTER_LOSS,
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global"], 4]]},
    "gptj": {"rotary_dim": 4},
    "granitemoe": _NO_ROUTER_LOSS,
    "granitemoe_swa": _NO_ROUTER_LOSS,
    "granitemoehybrid": _NO_ROUTER_LOSS | {"layer_types": ["mamba", "attention"] * 2},
    "granitemoeshared": _NO_ROUTER_LOSS,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "gemma3": {"mm_tokens_per_image": 4, "vision_config": _SMALL_IMAGES},
    "gemma4_text": {"global_head_dim": 16},
    "llava": {"vision_config": _SMALL_IMAGES},
    "mistral3": {"vision_config": _SMALL_IMAGES},
    "qwen2_5_vl_text": _ROPE_SECTIONS,
    "qwen3_vl": {"vision_config": {"deepstack_visual_indexes": [0]}},
    "qwen3_vl_text": _ROPE_SECTIONS,
    "zamba": {"attn_layer_period": 1, "attn_layer_offset": 0},
    "zamba2": _HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}
MOST_PARAMETERS = 30_000_000

_GRID = {"pixel_values": (16, 3 * 2 * 14 * 14), "image_grid_thw": [[1, 4, 4]]}
IMAGES = {  # a shape or values for each input, such that the image is four tokens
    "gemma3": {"pixel_values": (1, 3, 28, 28)},
    "llava": {"pixel_values": (1, 3, 28, 28)},
    "mistral3": {"pixel_values": (1, 3, 56, 56), "image_sizes": [[56, 56]]},
    "qwen2_5_vl": _GRID,
    "qwen3_vl": _GRID | {"pixel_values": (16, 3 * 2 * 16 * 16)},
}


def causal_types():
    return list(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _settings(kind, defaults, special):
    """`defaults` are a configuration's values, as a dict."""
    settings = {name: special[name] for name in special if name not in kind.sub_configs}
    for field in dataclasses.fields(kind):
        name, value = field.name, defaults.get(field.name)
        if name in kind.sub_configs and isinstance(value, dict):
            inner = kind.sub_configs[name]
            if inner is transformers.AutoConfig:
                inner = transformers.CONFIG_MAPPING[value["model_type"]]
            own = special.get(name, {}) | SPECIAL.get(inner.model_type, {})
            settings[name] = inner(**_settings(inner, value, own))
        elif name in special:
            continue
        elif name in SIZES and not isinstance(value, list):
            settings[name] = SIZES[name]
        elif name == "output_router_logits":
            settings[name] = True
    return settings


def build(model_type, **settings):
    is_multimodal = model_type in IMAGES
    auto = getattr(
        transformers, f"AutoModelFor{'ImageTextToText' if is_multimodal else 'CausalLM'}"
    )
    kind = transformers.CONFIG_MAPPING[model_type]
    special = copy.deepcopy(SPECIAL.get(model_type, {})) | settings
    config = kind(**_settings(kind, kind().to_dict(), special))
    with torch.device("meta"):
        size = auto.from_config(config, attn_implementation="eager").num_parameters()
    assert size <= MOST_PARAMETERS, f"it has {size} parameters"
    return disturbed(auto.from_config(config, attn_implementation="eager", dtype=torch.float32))


def batch_for(model_type, device="cpu"):
    inputs = batch(device, size=2, padded=True, vocabulary=IMAGE_TOKEN) | {"use_cache": False}
    if model_type not in IMAGES:
        return inputs
    inputs["input_ids"][1, 3:7], inputs["labels"][1, 3:7] = IMAGE_TOKEN, -100
    for name, value in IMAGES[model_type].items():
        inputs[name] = (torch.randn if isinstance(value, tuple) else torch.tensor)(value).to(device)
    if marks := {"ge": "token_type_ids", "qw": "mm_token_type_ids"}.get(model_type[:2]):
        inputs[marks] = (inputs["input_ids"] == IMAGE_TOKEN).int()
    return inputs
