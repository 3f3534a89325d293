# The recommended road: ridge regression on several layers of a frozen ResNet-50. A request is exact, and reads no
# training image.
#
# The backbone must never have seen a row that may be forgotten. One pretrained on ImageNet is NOT public with respect
# to ImageNet's own rows. If your images are others, `weights: IMAGENET1K_V2` takes torchvision's.
seed_everything: 0

method:
  class_path: lightning_unlearn.Ridge
  init_args:
    weight_decay: auto
    dirpath: checkpoints/imagenet/ridge_layers

model:
  class_path: recipes.resnet.LayerProbe
  init_args:
    architecture: resnet50
    weights: data/public-resnet50.pt
    num_classes: 1000

data:
  class_path: recipes.image_folder.ImageNet
  init_args:
    root: data/imagenet
    batch_size: 256
    augment: false
    mean: [0.485, 0.456, 0.406]  # as the backbone was trained
    std: [0.229, 0.224, 0.225]

trainer:
  max_epochs: 1
  precision: bf16-mixed
  enable_checkpointing: false
  default_root_dir: checkpoints/imagenet/ridge_layers
