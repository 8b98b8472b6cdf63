"""The released `config.json`, read into our model section and written from it."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from k3train import storage
from k3train.checkpoint.hf.quantization import QUANTIZATION_CONFIG, Format, unsupported_quantization
from k3train.checkpoint.hf.vision import PLACEHOLDER_ID, vision_keys, vision_problems, vision_section
from k3train.config.model import ModelConfig
from k3train.config.parse import parse
from k3train.config.qat import QatConfig
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

CONFIG = "config.json"
MODELING = "modeling_k3train"  # The PyTorch module that an export carries.
_ARCHITECTURE = "KimiK3ForConditionalGeneration"
# Our own section, which says that the model runs as QAT runs it. Other programs pass over it.
_OURS, _OUR_VERSION = "k3train", 1
_RULES = ("weight_rule", "activation_rule")

# Features that have one value in K3, which is the only one that we implement.
_FIXED = {
    "hidden_act": "situ",
    "latent_moe_use_norm": True,
    "linear_attn_config.use_full_rank_gate": True,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "moe_layer_freq": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "num_expert_group": 1,
    "num_nextn_predict_layers": 0,
    "tie_word_embeddings": False,
    "topk_group": 1,
    "topk_method": "noaux_tc",
}
# Features of related models, which K3's config does not mention.
_ABSENT = {
    "attention_bias": False,
    "index_topk": None,
    "mlp_bias": False,
    "rope_scaling": None,
    "sliding_window": None,
}
_NESTED = {
    "full_attn_layers": "linear_attn_config.full_attn_layers",
    "gate_lower_bound": "linear_attn_config.gate_lower_bound",
    "kda_head_dim": "linear_attn_config.head_dim",
    "kda_num_heads": "linear_attn_config.num_heads",
    "short_conv_kernel_size": "linear_attn_config.short_conv_kernel_size",
}
_NOT_RELEASED = ("attention_residuals", "draft", "full_attn_interval", "mtp_layers", "sublayers", "vision")
_NAMES = {
    field.name: _NESTED.get(field.name, field.name)
    for field in dataclasses.fields(ModelConfig)
    if field.name not in _NOT_RELEASED
}
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_POSITIONS = "max_position_embeddings"
# The release's figure. The model encodes no positions, so no weight depends on it.
_MOST_POSITIONS = 2**20
# Keys of a source that describe its own files, and would be false of an export.
_STALE = {
    *(_OURS, "_name_or_path", "k3train_max_patches", "language_model_only", "model_file", "quantization"),
    *("quantization_config", "torch_dtype", "transformers_weights", "vision_config"),
}


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        found = json.loads(storage.read_bytes(path))
    except storage.Refused:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{path}: must hold a JSON object")
    return found


def _counted_from_one(cfg: ModelConfig, kind: str) -> list[int]:
    return [layer + 1 for layer in cfg.layers_of(kind)]


def _unsupported(whole: dict[str, Any], text: dict[str, Any], cfg: ModelConfig) -> Iterator[str]:
    if whole.get("tie_word_embeddings"):
        text = text | {"tie_word_embeddings": whole["tie_word_embeddings"]}
    if quantization := text.get("quantization_config") or whole.get("quantization_config"):
        yield from unsupported_quantization(quantization)
    expected = _FIXED | _ABSENT | {"num_key_value_heads": cfg.num_attention_heads}
    for name, value in expected.items():
        if text.get(name, value) != value:
            yield f"{name} is {json.dumps(text[name])}, but only {json.dumps(value)} is supported"
    if not str(kind := text.get("model_type", "kimi")).startswith("kimi"):
        yield f"model_type is {json.dumps(kind)}, which is not a Kimi model"
    kda = _counted_from_one(cfg, "kda")
    listed = text.get("linear_attn_config.kda_layers", kda)
    if not isinstance(listed, list) or sorted(listed, key=str) != sorted(kda, key=str):
        yield f"linear_attn_config.kda_layers must list the layers that are not MLA: {kda}"


def read_model_config(path: epath.Path, tower: bool = True) -> ModelConfig:
    """Without `tower`, its `vision_config` is passed over."""
    whole = read_json(path)
    text = whole.get("text_config", whole)
    if not isinstance(text, dict) or not isinstance(text.get("linear_attn_config"), dict):
        raise InputError(f"{path}: has no text_config.linear_attn_config, so it is not a Kimi K3 config")
    text = text | {f"linear_attn_config.{name}": value for name, value in text["linear_attn_config"].items()}
    text.setdefault("initializer_range", ModelConfig.initializer_range)
    if missing := [theirs for theirs in _NAMES.values() if theirs not in text]:
        raise InputError(f"{path}: lacks {', '.join(missing)}")
    values = {ours: text[theirs] for ours, theirs in _NAMES.items()}
    if tower and whole.get("vision_config") is not None:
        if problems := list(vision_problems(whole, values["hidden_size"])):
            raise InputError(f"{path}: {'; '.join(problems)}")
        values["vision"] = vision_section(whole)
    try:
        cfg = parse(ModelConfig, values, "model.")
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if problems := list(_unsupported(whole, text, cfg)):
        raise InputError(f"{path}: {'; '.join(problems)}")
    return cfg.simplified()


def read_qat(path: epath.Path) -> QatConfig | None:
    """The rules in our own section, if there is one."""
    if (ours := read_json(path).get(_OURS)) is None:
        return None
    version = ours.get("format_version") if isinstance(ours, dict) else None
    if version != _OUR_VERSION:
        advice = "Upgrade it" if isinstance(version, int) and version > _OUR_VERSION else "Export it again"
        raise InputError(
            f"{path}: {_OURS}.format_version is {json.dumps(version)}; this k3train reads {_OUR_VERSION}. "
            f"{advice}."
        )
    try:
        return dataclasses.replace(parse(QatConfig, ours.get("qat"), "qat."), start_step=0)
    except InputError as error:
        raise InputError(f"{path}: in its {_OURS} section, {error}") from error


def token_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    names = {"bos_token_id": "[BOS]", "pad_token_id": "[PAD]", PLACEHOLDER_ID: "<|media_pad|>"}
    ids = {key: tokenizer.specials[name] for key, name in names.items() if name in tokenizer.specials}
    return ids | {"eos_token_id": tokenizer.eos_id}


def listed_ids(ids: Any) -> list[int]:
    return [x for x in (ids if isinstance(ids, list) else [ids]) if isinstance(x, int)]


def inherited_keys(path: epath.Path) -> dict[str, Any]:
    """What an export keeps of its source's config, beside the model."""
    whole = read_json(path)
    keys = whole.get("text_config", {}) | {key: value for key, value in whole.items() if value is not None}
    return {key: keys[key] for key in (*_TOKEN_IDS, PLACEHOLDER_ID, _POSITIONS) if key in keys}


def _over(theirs: Any, ours: dict[str, Any]) -> dict[str, Any]:
    """Our keys, and in each section those of a source's that we do not know."""
    if not isinstance(theirs, dict):
        return ours
    sections = ("text_config", "linear_attn_config", "vision_config")
    kept = {key: value for key, value in theirs.items() if key not in _STALE}
    return kept | ours | {key: _over(theirs.get(key), ours[key]) for key in sections if key in ours}


def _code_keys(theirs: Any) -> dict[str, Any]:
    """Points transformers at our module. A source's own model classes are noted, and its others stay."""
    ours = {"AutoConfig": f"{MODELING}.KimiK3Config", "AutoModelForCausalLM": f"{MODELING}.{_ARCHITECTURE}"}
    theirs = theirs if isinstance(theirs, dict) else {}
    others = {key: name for key, name in theirs.items() if not key.startswith(("AutoConfig", "AutoModel"))}
    is_replaced = any((others | ours).get(key) != name for key, name in theirs.items())
    return {"auto_map": others | ours} | ({"source_auto_map": theirs} if is_replaced else {})


def released_config(
    cfg: ModelConfig, format: Format, qat: QatConfig | None, extra: dict[str, Any], source: dict[str, Any]
) -> dict[str, Any]:
    """`extra` comes from `token_ids` and `inherited_keys`. `source` is the config that it came with."""
    both = {key: extra.get(key) for key in _TOKEN_IDS}
    both |= {"dtype": "float32" if format == "f32" else "bfloat16", "tie_word_embeddings": False}
    flat = _FIXED | {theirs: getattr(cfg, ours) for ours, theirs in _NAMES.items()}
    flat["linear_attn_config.full_attn_layers"] = _counted_from_one(cfg, "mla")
    flat["linear_attn_config.kda_layers"] = _counted_from_one(cfg, "kda")
    text = both | {
        "linear_attn_config": {key.partition(".")[2]: value for key, value in flat.items() if "." in key},
        _POSITIONS: extra.get(_POSITIONS, _MOST_POSITIONS),
        "model_type": "kimi_linear",
        "num_key_value_heads": cfg.num_attention_heads,
        "use_grouped_topk": True,
        **{key: value for key, value in flat.items() if "." not in key},
    }
    if format == "mxfp4":
        text["quantization_config"] = QUANTIZATION_CONFIG
    whole = both | {
        "architectures": [_ARCHITECTURE],
        "ignore_index": -100,
        "model_type": "kimi_k3",
        "text_config": text,
        **_code_keys(source.get("auto_map")),
    }
    if PLACEHOLDER_ID in extra:
        whole[PLACEHOLDER_ID] = extra[PLACEHOLDER_ID]
    if cfg.vision:
        whole |= vision_keys(cfg.vision, cfg.hidden_size)
    else:  # Or SGLang would build a tower, and find no weights for it.
        whole["language_model_only"] = True
    if qat:
        whole[_OURS] = {"format_version": _OUR_VERSION, "qat": {name: getattr(qat, name) for name in _RULES}}
    if "text_config" not in source:  # A flat config, whose sizes have moved into that section.
        others = {key: value for key, value in source.items() if key not in text}
        source = others | {"text_config": {key: source[key] for key in text if key in source}}
    return _over(source, whole)
