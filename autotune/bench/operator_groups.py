"""Each less common operator has a group of layers from published networks. "all" omits them."""

from collections.abc import Callable

from autotune import ops
from autotune.bench.requantized import EPILOGUE
from autotune.ops.workload import Workload
from autotune.tensor import Shape


def _deformable(
    channels: int, height: int, width: int, filters: int, mask: bool = True, offset_groups: int = 1
) -> Workload:
    data, offset = ((1, n, height, width) for n in (channels, 18 * offset_groups))
    return ops.deformable_conv2d(data, offset, (filters, channels, 3, 3), mask=mask, padding=1)


def _requantized(data: Shape, weight: Shape, stride: int = 1, padding: int = 0) -> Workload:
    """Make an int8 convolution in NHWC, the layout that quantized networks run in."""
    return ops.conv2d(
        data, weight, stride=stride, padding=padding, layout="NHWC", dtype="int8", epilogue=EPILOGUE
    )


OPERATOR_GROUPS: dict[str, Callable[[], list[Workload]]] = {
    "conv1d": lambda: [
        ops.conv1d((1, 80, 3000), (384, 80, 3), padding=1),  # Whisper tiny
        ops.conv1d((1, 384, 3000), (384, 384, 3), stride=2, padding=1),
        ops.conv1d((1, 512, 3199), (512, 512, 3), stride=2),  # wav2vec 2.0
        ops.conv1d((1, 128, 2048), (128, 128, 7), padding=9, dilation=3),  # HiFi-GAN
        ops.conv1d((1, 256, 500), (256, 1, 31), padding=15, groups=256),  # Conformer M
    ],
    "conv3d": lambda: [
        ops.conv3d((1, 3, 16, 112, 112), (64, 3, 3, 7, 7), stride=(1, 2, 2), padding=(1, 3, 3)),
        ops.conv3d((1, 64, 16, 56, 56), (128, 64, 3, 3, 3), stride=2, padding=1),  # R3D-18
        ops.conv3d((1, 128, 8, 28, 28), (128, 128, 3, 3, 3), padding=1),
        ops.conv3d((1, 256, 4, 14, 14), (256, 256, 3, 3, 3), padding=1),
        ops.conv3d((1, 144, 16, 56, 56), (64, 144, 3, 1, 1), padding=(1, 0, 0)),  # R(2+1)D-18
        ops.conv3d(  # X3D-M
            (1, 16, 28, 28, 108), (3, 3, 3, 1, 108), padding=1, groups=108, layout="NDHWC"
        ),
    ],
    "transposed": lambda: [
        ops.conv1d_transpose((1, 256, 256), (256, 128, 16), stride=8, padding=4),  # HiFi-GAN
        ops.conv2d_transpose((1, 1024, 28, 28), (1024, 512, 2, 2), stride=2),  # U-Net
        ops.conv2d_transpose((1, 128, 196, 196), (128, 64, 2, 2), stride=2),
        ops.conv2d_transpose((1, 256, 16, 16), (256, 128, 4, 4), stride=2, padding=1),  # DCGAN
        ops.conv2d_transpose(  # CycleGAN
            (1, 256, 64, 64), (256, 128, 3, 3), stride=2, padding=1, output_padding=1
        ),
        ops.conv3d_transpose((1, 256, 8, 16, 16), (256, 64, 2, 2, 2), stride=2),  # V-Net
    ],
    "deformable": lambda: [
        _deformable(128, 64, 64, 64),  # CenterNet's DLA-34
        _deformable(512, 16, 16, 256),
        _deformable(256, 50, 84, 256, mask=False),  # Mask R-CNN's ResNet-50
        _deformable(512, 25, 42, 512),
        _deformable(64, 64, 112, 64, offset_groups=8),  # EDVR
    ],
    "correlation": lambda: [
        ops.correlation((1, 256, 48, 64), max_displacement=20, stride2=2, padding=20),  # FlowNetC
        ops.correlation((1, 32, 112, 256), activation="leaky_relu"),  # PWC-Net
        ops.correlation((1, 96, 28, 64), activation="leaky_relu"),
        ops.correlation((1, 196, 7, 16), activation="leaky_relu"),
    ],
    "int8": lambda: [
        ops.dense((128, 768), (768, 768), dtype="int8"),  # BERT-base
        ops.dense((128, 3072), (768, 3072), dtype="int8"),
        ops.dense((1, 768), (3072, 768), dtype="int8"),  # GPT-2's next token
        _requantized((1, 224, 224, 3), (7, 7, 3, 64), stride=2, padding=3),  # ResNet-50
        _requantized((1, 28, 28, 128), (3, 3, 128, 128), padding=1),
        _requantized((1, 14, 14, 1024), (1, 1, 1024, 256)),
    ],
    "attention": lambda: [
        ops.attention(*[(1, 12, 128, 64)] * 3, mask=(1, 1, 1, 128)),  # BERT-base
        ops.attention(*[(1, 12, 197, 64)] * 3),  # ViT-B/16
        ops.attention(*[(1, 6, 1500, 64)] * 3),  # Whisper tiny's encoder
        ops.attention(*[(1, 12, 1024, 64)] * 3, causal=True),  # GPT-2
        ops.attention((1, 32, 512, 128), *[(1, 8, 512, 128)] * 2, causal=True),  # Llama 3 8B
        ops.attention((1, 32, 1, 128), *[(1, 8, 2048, 128)] * 2),  # and its next token
    ],
}
