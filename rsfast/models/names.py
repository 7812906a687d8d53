"""Short model names, and the pinned weights that they stand for."""

SHORT_NAMES = {
    "b0": "efficientnet_b0.ra_in1k",
    "b1": "tf_efficientnet_b1.ns_jft_in1k",
    "b3": "efficientnet_b3.ra2_in1k",
    "r18": "resnet18.tv_in1k",
    "r34": "resnet34.tv_in1k",
    "r50": "resnet50.tv_in1k",
    "r101": "resnet101.tv_in1k",
    "v2s": "tf_efficientnetv2_s.in1k",
    "dn121": "densenet121.tv_in1k",
    "vgg16": "vgg16.tv_in1k",
    "mbv2": "mobilenetv2_100.ra_in1k",
    "mbv4": "mobilenetv4_conv_small.e2400_r224_in1k",
    "vit": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "dinov2": "vit_small_patch14_dinov2.lvd142m",
    "dinov2b": "vit_base_patch14_dinov2.lvd142m",
}

FROZEN = "frozen:"  # before a teacher's name: only a probe on its features is fitted

# The first member takes alpha, and the others share what is left.
TEACHERS = {
    "teacher": ("b3", "b0", "r18", "mbv2"),
    "heavy": ("b3", "b1", "r50", "mbv2"),
}
