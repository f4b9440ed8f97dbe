"""The cases of convolution, pooling and the norms of channels, in the form of onnx_cases.py."""

import numpy as np
from onnx_cases import FLOATS, always, case, is_special
from torch.nn import functional

IMAGE = (2, 4, 5, 6)
CHANNELS = (4,)
MEAN = np.array([0.5, -1, 0, 2], "f4")
VARIANCE = np.array([1, 0.25, 3, 0.5], "f4")


def batch_norm(x, scale, bias):
    factor = scale / x.new_tensor(VARIANCE + 0.01).sqrt()
    return x * factor[:, None, None] + (bias - x.new_tensor(MEAN) * factor)[:, None, None]


def group_norm(x, scale, bias, groups):
    rows = x.reshape(len(x), groups, -1)
    centered = rows - rows.mean(-1, True)
    normal = centered / (centered.square().mean(-1, True) + 1e-5).sqrt()
    return normal.reshape(x.shape) * scale[:, None, None] + bias[:, None, None]


CONV_CASES = [
    case(
        "Conv",
        [(2, 4, 4, 6), (6, 2, 2, 2), (6,)],
        lambda x, w, b: functional.conv2d(x, w, b, 2, groups=2),
        strides=[2, 2],
        group=2,
        sums=True,
    ),
    case(
        "ConvTranspose",
        [(2, 3, 5), (3, 4, 2), (4,)],
        lambda x, w, b: functional.conv_transpose1d(x, w, b, 2),
        strides=[2],
        sums=True,
    ),
    case(
        "MaxPool",
        [IMAGE],
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1, 1, 1, 1],
        dtypes=FLOATS,
        sums=True,
        departs=is_special,
    ),
    case(
        "AveragePool",
        [IMAGE],
        lambda x: functional.avg_pool2d(x, 3, 2, 1, True, False),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1, 1, 1, 1],
        ceil_mode=1,
        sums=True,
    ),
    case("GlobalAveragePool", [IMAGE], lambda x: x.mean((2, 3), True), sums=True),
    case("GlobalMaxPool", [IMAGE], lambda x: x.amax((2, 3), True), departs=is_special),
    case(
        "BatchNormalization",
        [IMAGE, CHANNELS, CHANNELS, MEAN, VARIANCE],
        batch_norm,
        epsilon=0.01,
        sums=True,
    ),
    case(
        "GroupNormalization",
        [IMAGE, CHANNELS, CHANNELS],
        lambda x, scale, bias: group_norm(x, scale, bias, 2),
        num_groups=2,
        sums=True,
        departs=is_special,
    ),
    case(
        "InstanceNormalization",
        [IMAGE, CHANNELS, CHANNELS],
        lambda x, scale, bias: group_norm(x, scale, bias, 4),
        sums=True,
        departs=is_special,
    ),
    # ONNX Runtime keeps a running sum of the squares, which loses small ones after large ones.
    case(
        "LRN",
        [IMAGE],
        lambda x: functional.local_response_norm(x.double(), 3, 0.5).to(x.dtype),
        size=3,
        alpha=0.5,
        sums=True,
        departs=always,
    ),
]
