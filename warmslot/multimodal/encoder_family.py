"""What a module in `encoders` says about its encoder, and the parts of a description that several share.

Those modules import no torch, since the front end reads them too. Their arithmetic goes through an `EncoderPass`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import gguf
import msgspec
from msgspec import field

from warmslot.errors import StartupError
from warmslot.models.image_layouts import Layout
from warmslot.models.loaders.files import Count, Positive, SmallCount
from warmslot.models.loaders.tensors import Tensor as FileTensor
from warmslot.models.vision import VisionTower

if TYPE_CHECKING:
    from torch import Tensor

    from warmslot.multimodal.encoder_pass import EncoderPass, Weights

Colours = tuple[float, float, float]
Deviations = tuple[Positive, Positive, Positive]
Resample = Annotated[int, msgspec.Meta(ge=0, le=5)]  # one of Pillow's filters
Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, FileTensor]


class EncoderSpec(NamedTuple):
    """An encoder as its files describe it, before it is checked against the text model."""

    tower: VisionTower
    layout: Layout
    tensors: Tensors


class EncoderFamily(ABC):
    """Reads, checks and runs one kind of vision encoder. Its tensors go by GGUF's names."""

    projector: ClassVar[str]  # GGUF's name for it
    model_types: ClassVar[tuple[str, ...]]  # of the Hugging Face folders that hold it
    architectures: ClassVar[tuple[str, ...]]  # of the text models that it fits
    layout: ClassVar[type[Layout]]
    hf_tensors: ClassVar[str]  # a pattern for the start of its tensors' names in a folder
    hf_names: ClassVar[Mapping[str, str]] = {}  # the GGUF names of the modules that the gguf library's table lacks

    @abstractmethod
    def from_hf(self, config: dict[str, Any], preprocessor: dict[str, Any]) -> tuple[VisionTower, Layout]:
        """Reads a folder's whole config.json, and the settings of its image processor."""

    def default_preprocessor(self, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the settings of the image processor for a folder that has none, given its config.json."""
        raise StartupError("preprocessor_config.json is missing")

    def arrange_hf(self, tower: VisionTower, tensors: Tensors) -> Tensors:
        """Gives a folder's tensors GGUF's names and layouts. An unknown name stays as it is, and is refused later."""
        table, arranged = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower.layers), {}
        for name, tensor in tensors.items():
            module, _, part = name.removeprefix("model.").rpartition(".")
            renamed = self.hf_names.get(module) or table.get_name(module) or table.get_name(f"model.{module}")
            arranged[f"{renamed}.{part}" if renamed else name] = tensor
        return arranged

    @abstractmethod
    def from_gguf(self, keys: Mapping[str, Any], tensors: Tensors) -> EncoderSpec:
        """Reads a projector's file. `keys` is its metadata under clip.vision."""

    @abstractmethod
    def out_width(self, tensors: Tensors) -> int:
        """Returns the width of the text model that the tensors are for."""

    @abstractmethod
    def shapes(self, spec: EncoderSpec) -> Shapes:
        """Returns every tensor's shape, or raises StartupError. The order enters the encoder's digest."""

    def prepare(self, weights: "Weights") -> None:
        """Rearranges the weights once, after they are loaded."""
        weights["v.patch_embd.weight"] = weights["v.patch_embd.weight"].float().flatten(1)

    @abstractmethod
    def encode(self, run: "EncoderPass") -> "Tensor":
        """Returns the embeddings of an image, as (view, token, width)."""


class Limits(msgspec.Struct):
    longest_edge: Count | None = None
    shortest_edge: Count | None = None


class Preprocessor(msgspec.Struct):
    """The keys of preprocessor_config.json that several families have."""

    image_mean: Colours
    image_std: Deviations
    size: Limits | None = None
    resample: Resample | None = None

    @property
    def layout_options(self) -> dict[str, int]:
        return {} if self.resample is None else {"resample": self.resample}


class ProjectorKeys(msgspec.Struct):
    """The keys under clip.vision that every vision transformer has."""

    image_size: SmallCount
    patch_size: SmallCount
    embedding_length: Count
    block_count: SmallCount
    image_mean: Colours
    image_std: Deviations
    heads: SmallCount = field(name="attention.head_count")
    eps: Positive = field(name="attention.layer_norm_epsilon")

    def tower(self, projector: str, merge: int) -> VisionTower:
        sizes = self.block_count, self.embedding_length, self.heads, self.patch_size, merge
        return VisionTower(projector, *sizes, self.eps, self.image_mean, self.image_std)


def required(tensors: Tensors, name: str) -> FileTensor:
    if name not in tensors:
        raise StartupError(f"tensor {name} is missing")
    return tensors[name]


def rows_of(tensors: Tensors, name: str) -> int:
    return max((*required(tensors, name).shape, 1)[0], 1)


def with_biases(modules: Shapes) -> Shapes:
    """Returns the shapes of a weight and a bias for each module."""
    parts = ("weight", None), ("bias", 1)
    return {f"{name}.{part}": shape[:axes] for name, shape in modules.items() for part, axes in parts}


def block_shapes(spec: EncoderSpec, *, has_fused_qkv: bool, head_multiple: int = 1) -> Shapes:
    """Returns the tensors of the blocks that `EncoderPass.block` runs."""
    tower, width, ffn = spec.tower, spec.tower.width, rows_of(spec.tensors, "v.blk.0.ffn_up.weight")
    if width % (tower.heads * head_multiple):
        raise StartupError(f"a width of {width} does not suit {tower.heads} heads")
    block: Shapes = {"ln1": (width,), "ln2": (width,), "attn_out": (width, width)}
    block |= {"ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    block |= {"attn_qkv": (3 * width, width)} if has_fused_qkv else {f"attn_{part}": (width, width) for part in "qkv"}
    return with_biases({f"v.blk.{n}.{name}": shape for n in range(tower.layers) for name, shape in block.items()})


def with_ffn_in_order(tensors: Tensors, tower: VisionTower) -> Tensors:
    """Undoes the swap of SigLIP's `ffn_up` and `ffn_down` that earlier converters made."""
    if not (up := tensors.get("v.blk.0.ffn_up.weight")) or up.shape[-1:] == (tower.width,):
        return tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {".".join(other.get(word, word) for word in name.split(".")): tensor for name, tensor in tensors.items()}


def tokens_a_side(tower: VisionTower, pixels: int) -> int:
    side, rest = divmod(pixels // tower.patch, tower.merge)
    if rest or not side:
        raise StartupError(f"{pixels // tower.patch} patches a side cannot be merged by {tower.merge}")
    return side
