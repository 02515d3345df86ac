"""Ready-made networks. Each is a layer: `model(x, training=...)` gives a tensor."""

from gradir.models.deeplab import DeepLabV3
from gradir.models.dilated import DenseDilatedStack
from gradir.models.mobilenet import MobileNetV2
from gradir.models.resnet import ResNet, ResNet18, ResNet20
from gradir.models.revnet import RevNet, RevNet38, RevNet110, RevNet164
from gradir.models.segnet import SegNetBasic
from gradir.models.ssd import SSD300
from gradir.models.transformer import TransformerEncoder

__all__ = [
    "SSD300",
    "DeepLabV3",
    "DenseDilatedStack",
    "MobileNetV2",
    "ResNet",
    "ResNet18",
    "ResNet20",
    "RevNet",
    "RevNet38",
    "RevNet110",
    "RevNet164",
    "SegNetBasic",
    "TransformerEncoder",
]
