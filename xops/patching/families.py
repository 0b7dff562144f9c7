"""The models that `patch` knows, as the fusion for each of their classes."""

from dataclasses import dataclass

from xops.patching.attention import Attention
from xops.patching.fusion import Fusion
from xops.patching.head import Head
from xops.patching.mlp import GatedMlp
from xops.patching.norm import DecoderLayer, Norm


@dataclass(frozen=True)
class Family:
    """A decoder in transformers. The defaults are Llama's."""

    prefix: str
    mlp: GatedMlp = GatedMlp(("gate_proj", "up_proj", "down_proj"), "act_fn")
    norm: Norm = Norm("variance_epsilon")
    attention: Attention = Attention()
    layer: DecoderLayer = DecoderLayer()
    head: Head = Head()

    def classes(self) -> dict[str, Fusion]:
        module = f"transformers.models.{self.prefix.lower()}.modeling_{self.prefix.lower()}"
        parts = {
            "MLP": self.mlp,
            "RMSNorm": self.norm,
            "Attention": self.attention,
            "DecoderLayer": self.layer,
            "ForCausalLM": self.head,
        }
        return {f"{module}.{self.prefix}{suffix}": fusion for suffix, fusion in parts.items()}


_WINDOW = ("sliding_window", "sliding_window")
_GEMMA_NORM = Norm("eps", offset=1.0, promotes=False)
_GEMMA_LAYER = DecoderLayer(
    "pre_feedforward_layernorm", "post_attention_layernorm", "post_feedforward_layernorm"
)
_GEMMA_HEAD = Head(softcap="final_logit_softcapping")

FAMILIES = (
    Family("Llama"),
    Family("Mistral", attention=Attention(from_config=("sliding_window",))),
    Family("Qwen2", attention=Attention(from_module=(_WINDOW,))),
    Family("Qwen3", attention=Attention(head_norms="before", from_module=(_WINDOW,))),
    Family(
        "Granite",
        layer=DecoderLayer(multiplier="residual_multiplier"),
        head=Head(divisor="logits_scaling"),
    ),
    Family(
        "Gemma2",
        norm=_GEMMA_NORM,
        attention=Attention(from_module=(_WINDOW, ("softcap", "attn_logit_softcapping"))),
        layer=_GEMMA_LAYER,
        head=_GEMMA_HEAD,
    ),
    Family(
        "Gemma3",
        norm=_GEMMA_NORM,
        attention=Attention(head_norms="after", from_module=(_WINDOW,)),
        layer=_GEMMA_LAYER,
        head=_GEMMA_HEAD,
    ),
    Family(
        "Phi3",
        mlp=GatedMlp(("gate_up_proj", "down_proj"), "activation_fn"),
        attention=Attention(packed=True, from_config=("sliding_window",)),
        layer=DecoderLayer(after_attention="resid_attn_dropout", after_mlp="resid_mlp_dropout"),
    ),
)

CLASSES: dict[str, Fusion] = {
    **{name: fusion for family in FAMILIES for name, fusion in family.classes().items()},
    # From transformers 5.19 on, this class has Llama's code and is recognised as that.
    "transformers.models.dinov2.modeling_dinov2.Dinov2SwiGLUFFN": GatedMlp(
        ("weights_in", "weights_out")
    ),
    "timm.layers.mlp.SwiGLU": GatedMlp(
        ("fc1_g", "fc1_x", "fc2"), "act", between=("drop1", "norm"), after=("drop2",)
    ),
    "timm.layers.mlp.GluMlp": GatedMlp(
        ("fc1", "fc2"), "act", between=("drop1", "norm"), after=("drop2",), gate_last="gate_last"
    ),
}
BY_NAME = {path.rpartition(".")[2]: fusion for path, fusion in CLASSES.items()}
