"""The `model.vision` section. Names and defaults follow the released `vision_config`."""

import dataclasses
from collections.abc import Iterator

from k3train.config.fields import key


@dataclasses.dataclass(frozen=True)
class VisionConfig:
    """MoonViT-V2 and its projector. Setting any of these keys gives the model a tower."""

    patch_size: int = key(14, "Side of a patch, in pixels. Each 2 x 2 patches become one token.", least=1)
    vt_hidden_size: int = key(1024, "Width of the tower.", least=2)
    vt_num_hidden_layers: int = key(27, "Blocks of the tower.", least=1)
    vt_num_attention_heads: int = key(12, "Its attention heads.", least=1)
    qkv_hidden_size: int = key(1536, "Channels of all its heads together.", least=4)
    vt_intermediate_size: int = key(4096, "Inner size of its feed-forward.", least=1)
    init_pos_emb_height: int = key(64, "Rows of the position table, which is resized to each image.", least=1)
    init_pos_emb_width: int = key(64, "Columns of that table.", least=1)
    init_pos_emb_time: int = key(
        4, "Most frames in a chunk of video. With no videos, 1 makes a batch a quarter of the size.", least=1
    )
    projector_ln_eps: float = key(1e-5, "Epsilon of the projector's norm.", above=0)
    media_placeholder_token_id: int = key(
        163605, "The tokenizer's `<|media_pad|>`, which for `bytes` is 268.", least=0
    )
    max_patches: int = key(
        70_000,
        "An image, or a chunk of video, is scaled down to at most this many patches. The default leaves "
        "images to the released rule. Our own key.",
        least=16,
    )

    @property
    def quad_size(self) -> int:
        """The values in a quad: the 2 x 2 patches of one frame that go into one token."""
        return 4 * 3 * self.patch_size**2

    def problems(self) -> Iterator[str]:
        if self.qkv_hidden_size % (4 * self.vt_num_attention_heads):
            yield (
                f"model.vision.qkv_hidden_size: {self.qkv_hidden_size} must be a multiple of 4 x "
                f"model.vision.vt_num_attention_heads ({self.vt_num_attention_heads}), for the 2D rotation"
            )
        if self.vt_hidden_size % 2:
            yield f"model.vision.vt_hidden_size: {self.vt_hidden_size} must be even"
