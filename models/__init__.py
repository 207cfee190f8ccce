"""The built-in models, by their names for `--model`."""

BUILT_IN = {
    "segdecnet": "towers.models.segdecnet:SegDecNet",
    "patchcore": "towers.models.patchcore:PatchCore",
    "unet": "towers.models.unet:UNet",
    "convnet": "towers.models.convnet:ConvNet",
    "vgg16": "towers.models.vgg:VGG16",
    "resnet18": "towers.models.resnet:ResNet18",
    "resnet34": "towers.models.resnet:ResNet34",
    "resnet50": "towers.models.resnet:ResNet50",
}
