"""The code of a miniature checkpoint: transformers' InternVL, in the shape of the original's."""

import sys

import transformers
from transformers.models.internvl import modeling_internvl as internvl


class InternVLChatConfig(transformers.PretrainedConfig):
    model_type = "internvl_chat"

    def __init__(self, llm_config=None, vision_config=None, image_token_id=0, **more):
        self.llm_config = transformers.Qwen2Config(**llm_config or {})
        self.vision_config = transformers.InternVLVisionConfig(**vision_config or {})
        self.image_token_id, self.downsample_ratio = image_token_id, 0.5
        super().__init__(**more)


class InternVLChatModel(transformers.PreTrainedModel):
    config_class = InternVLChatConfig

    def __init__(self, config):
        super().__init__(config)
        vision = config.vision_config
        self.vision_model = internvl.InternVLVisionModel(vision)
        whole = transformers.InternVLConfig(vision_config=vision, text_config=config.llm_config)
        self.mlp1 = internvl.InternVLMultiModalProjector(whole)
        config.llm_config._attn_implementation = "eager"
        self.language_model = transformers.Qwen2ForCausalLM(config.llm_config)
        self.post_init()
        # The original has plain numbers here, and QEfficient knows its placeholder's id by heart.
        vision.image_size, vision.patch_size = vision.image_size[0], vision.patch_size[0]
        sys.modules["QEfficient.utils.constants"].INTERN_IMG_CONTEXT_TOKEN = config.image_token_id

    def extract_feature(self, pixel_values):
        patches = self.vision_model(pixel_values).last_hidden_state[:, 1:]
        edge = self.config.vision_config.image_size // self.config.vision_config.patch_size
        grid = patches.reshape(-1, edge, edge, patches.shape[-1])
        shuffled = internvl.InternVLModel.pixel_shuffle(self, grid, 0.5)
        return self.mlp1(shuffled.flatten(1, 2))
