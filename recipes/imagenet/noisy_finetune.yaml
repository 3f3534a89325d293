# ResNet-50 from scratch, trained as usual. A request adds noise and trains again, so it costs a whole training.
seed_everything: 0

method:
  class_path: lightning_unlearn.NoisyFinetune
  init_args:
    epsilon: 1.0
    delta: 1.0e-5
    anchor: initial
    dirpath: checkpoints/imagenet/noisy_finetune

model:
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
  benchmark: true
  default_root_dir: checkpoints/imagenet/noisy_finetune
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint  # for `fit --ckpt-path last`
      init_args:
        dirpath: checkpoints/imagenet/noisy_finetune/epochs
        save_last: link
