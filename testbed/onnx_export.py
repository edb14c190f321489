"""Exports a checkpoint with the files, inputs and outputs of the Hugging Face hub's exports."""

import shutil
import warnings
from pathlib import Path

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as attend
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


def in_parts(source, folder):
    """A LLaVA or a SmolVLM: vision_encoder, embed_tokens and decoder_model_merged."""
    model, out = _prepare(source, folder, transformers.AutoModelForImageTextToText)
    text, size = model.get_decoder(), model.config.vision_config.image_size
    if model.config.model_type == "llava":
        pixels, encode = {"pixel_values": torch.zeros(2, 3, size, size)}, _llava_features
    else:
        mask = torch.ones(1, 2, size, size, dtype=torch.bool)
        pixels = {"pixel_values": torch.zeros(1, 2, 3, size, size), "pixel_attention_mask": mask}
        encode = _smolvlm_features
    axes = {name: range(value.dim() - 2 - ("values" in name)) for name, value in pixels.items()}
    _export(out / "vision_encoder.onnx", model, encode, pixels, ["image_features"], axes)
    ids = {"input_ids": torch.zeros(1, 3, dtype=torch.int64)}
    _export(out / "embed_tokens.onnx", model, _embed, ids, ["inputs_embeds"])
    embeds = {"inputs_embeds": torch.zeros(1, 3, text.config.hidden_size)}
    _export_decoder(out / "decoder_model_merged.onnx", model, embeds)
    return Path(folder)


def in_one_graph(source, folder):
    model, out = _prepare(source, folder, transformers.AutoModelForCausalLM)
    _export_decoder(out / "model.onnx", model, {"input_ids": torch.zeros(1, 3, dtype=torch.int64)})
    return Path(folder)


def whisper(source, folder):
    model, out = _prepare(source, folder, transformers.AutoModelForSpeechSeq2Seq)
    config, sound = model.config, {"input_features": torch.zeros(1, 80, 3000)}
    _export(out / "encoder_model.onnx", model, _hear, sound, ["last_hidden_state"], {})
    heads = config.decoder_attention_heads
    past = {
        f"past_key_values.{layer}.{side}.{kind}": torch.zeros(1, heads, 2, config.d_model // heads)
        for layer in range(config.decoder_layers)
        for side in ("decoder", "encoder")
        for kind in ("key", "value")
    }
    inputs = {
        "input_ids": torch.zeros(1, 3, dtype=torch.int64),
        "encoder_hidden_states": torch.zeros(1, 1500, config.d_model),
        "use_cache_branch": torch.tensor([False]),
        **past,
    }
    _export(out / "decoder_model_merged.onnx", model, _transcribe, inputs, _outputs(past))
    return Path(folder)


def _prepare(source, folder, kind):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (Path(folder) / "onnx").mkdir()
    model = kind.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    return model.eval(), Path(folder) / "onnx"


def _export_decoder(path, model, first):
    config = model.get_decoder().config
    shape = 1, config.num_key_value_heads, 2, config.head_dim
    past = {
        f"past_key_values.{layer}.{kind}": torch.zeros(shape)
        for layer in range(config.num_hidden_layers)
        for kind in ("key", "value")
    }
    places = {
        "attention_mask": torch.ones(1, 5, dtype=torch.int64),
        "position_ids": torch.arange(2, 5)[None],
    }
    _export(path, model, _decode, first | places | past, _outputs(past))


def _outputs(past):
    return ["logits", *(name.replace("past_key_values", "present") for name in past)]


def _export(path, model, function, inputs, outputs, axes=None):
    class Graph(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *values):
            return function(self.model, *values)

    if axes is None:
        axes = {n: (0, 2 if "past" in n else 1) for n, value in inputs.items() if value.dim() > 1}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Graph().eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: {n: f"{name}_{n}" for n in axes[name]} for name in axes},
            dynamo=False,
        )


def _embed(model, ids):
    return model.get_input_embeddings()(ids)


def _llava_features(model, pixels):
    tower = model.model.vision_tower
    hidden = tower.pre_layrnorm(tower.embeddings(pixels))
    for layer in tower.encoder.layers[:-1]:
        hidden = layer(hidden, None)
    return model.model.multi_modal_projector(hidden[:, 1:])


def _smolvlm_features(model, pixels, mask):
    """Every tile is a whole square, so positions need no scaling."""
    tower, tiles = model.model.vision_model, pixels.flatten(0, 1)[mask[:, :, 0, 0].flatten()]
    hidden = tower.embeddings.patch_embedding(tiles).flatten(2).transpose(1, 2)
    hidden = hidden + tower.embeddings.position_embedding.weight
    for layer in tower.encoder.layers:
        hidden = layer(hidden, None)
    return model.model.connector(tower.post_layernorm(hidden))


def _heads(states, size):
    return states.reshape(1, -1, int(states.shape[2]) // size, size).transpose(1, 2)


def _causal(queries, keys):
    places = torch.arange(keys.shape[2])
    return places[None] <= places[keys.shape[2] - queries.shape[2] :, None]


def _decode(model, first, mask, positions, *past):
    text, present = model.get_decoder(), []
    hidden = first if first.is_floating_point() else _embed(model, first)
    angles = text.rotary_emb(hidden, positions)
    for layer, keys, values in zip(text.layers, past[::2], past[1::2], strict=True):
        own, normed = layer.self_attn, layer.input_layernorm(hidden)
        q, k, v = (_heads(f(normed), own.head_dim) for f in (own.q_proj, own.k_proj, own.v_proj))
        q, k = apply_rotary_pos_emb(q, k, *angles)
        present += [torch.cat([keys, k], 2), torch.cat([values, v], 2)]
        k, v = (each.repeat_interleave(own.num_key_value_groups, 1) for each in present[-2:])
        seen = attend(q, k, v, _causal(q, k) & mask.bool()[:, None, None])
        hidden = hidden + own.o_proj(seen.transpose(1, 2).flatten(2))
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
    return model.lm_head(text.norm(hidden)), *present


def _hear(model, features):
    return model.model.encoder(features).last_hidden_state


def _transcribe(model, ids, sound, is_cached, *past):
    decoder, present, start = model.model.decoder, [], past[0].shape[2]
    hidden = (
        decoder.embed_tokens(ids) + decoder.embed_positions.weight[start : start + ids.shape[1]]
    )
    # As in a merged decoder, the cached branch reads no sound and returns no keys for it.
    sound = sound[:, : 1500 * (1 - is_cached[0].long())]

    def attention(own, normed, source, keys, values, is_causal):
        new = [_heads(f(source), own.head_dim) for f in (own.k_proj, own.v_proj)]
        q, k, v = _heads(own.q_proj(normed), own.head_dim), *new
        k, v = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        present.extend([k, v] if is_causal else new)
        seen = attend(q, k, v, _causal(q, k) if is_causal else None)
        return own.out_proj(seen.transpose(1, 2).flatten(2))

    for number, layer in enumerate(decoder.layers):
        cache, normed = past[4 * number : 4 * number + 4], layer.self_attn_layer_norm(hidden)
        hidden = hidden + attention(layer.self_attn, normed, normed, *cache[:2], True)
        normed = layer.encoder_attn_layer_norm(hidden)
        hidden = hidden + attention(layer.encoder_attn, normed, sound, *cache[2:], False)
        hidden = hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
    return model.proj_out(decoder.layer_norm(hidden)), *present
