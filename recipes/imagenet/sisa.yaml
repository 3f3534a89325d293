# Eight ResNet-50s from scratch, each on its own shard and its own GPU. A request replays part of the shards it touches.
seed_everything: 0

method:
  class_path: lightning_unlearn.SISA
  init_args:
    slices: 4
    dirpath: checkpoints/imagenet/sisa

model:
  class_path: lightning_unlearn.ShardedModule
  init_args:
    shards: 8
    factory:
      class_path: recipes.resnet.Classifier
      init_args:
        architecture: resnet50
        num_classes: 1000

data:
  class_path: recipes.image_folder.ImageNet
  init_args:
    root: data/imagenet
    batch_size: 256

trainer:
  max_epochs: 90
  precision: bf16-mixed
  deterministic: true  # so that a replay gives the bits of a fresh fit
  enable_checkpointing: false  # an interrupted fit goes on from its finished stages
  default_root_dir: checkpoints/imagenet/sisa
