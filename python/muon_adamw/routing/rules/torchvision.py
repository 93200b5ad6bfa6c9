"""Rules for the output layers and fused layouts of torchvision's models."""

from .any_package import last_layers
from .registry import Layout, Rule

RULES: dict[str, Rule] = {
    # Classification
    "ResNet GoogLeNet Inception3 RegNet ShuffleNetV2 VideoResNet": last_layers("fc"),
    "InceptionAux": last_layers("fc", "fc2"),
    "SqueezeNet": last_layers("classifier"),
    "SwinTransformer SwinTransformer3d": last_layers("head"),
    "VisionTransformer": last_layers("heads"),
    # Segmentation, detection and optical flow
    "DeepLabHead FCNHead": last_layers(""),
    "LRASPPHead": last_layers("low_classifier", "high_classifier"),
    "RPNHead RetinaNet*Head FCOS*Head": last_layers(
        "cls_logits", "bbox_pred", "bbox_reg", "bbox_ctrness"
    ),
    "FastRCNNPredictor": last_layers("cls_score", "bbox_pred"),
    "MaskRCNNPredictor": last_layers("mask_fcn_logits"),
    "KeypointRCNNPredictor": last_layers("kps_score_lowres"),
    "SSDClassificationHead SSDRegressionHead": last_layers("module_list"),
    "SSDLite*Head": lambda m: {f"module_list.{at}.1": "head" for at in range(len(m.module_list))},
    "FlowHead": last_layers("conv2"),
    "MaskPredictor": last_layers("conv"),
    "FeaturePyramidNetwork SqueezeExcitation": {"": "hidden"},
    # Attention
    "ShiftedWindowAttention ShiftedWindowAttention3d": lambda m: {
        "qkv": Layout(3, head_dim=m.qkv.in_features // m.num_heads),
        "relative_position_bias_table": "bias",
        "cpb_mlp": "hidden",
    },
    "RelativePositionalMultiHeadAttention": lambda m: {
        "to_qkv": Layout(3, head_dim=m.head_dim),
        "relative_position_bias_table": "bias",
    },
    "MultiscaleAttention": lambda m: {"qkv": Layout(3, head_dim=m.head_dim)},
    "DeformConv2d": lambda m: {"weight": Layout(stack=m.groups, kernel=True)},
}
