# ResNet-18 on CIFAR-10. A row's id is its number in the training set, from 0 to 49999.
seed_everything: 0

method:
  class_path: lightning_unlearn.NoisyFinetune
  init_args:
    epsilon: 1.0
    delta: 1.0e-5
    anchor: initial
    ids: numbers
    dirpath: checkpoints/cifar10

model:
  class_path: recipes.resnet.Classifier
  init_args:
    architecture: resnet18
    num_classes: 10
    small_images: true
    weight_decay: 5.0e-4

data:
  class_path: recipes.cifar10.CIFAR10
  init_args:
    root: data
    batch_size: 128

trainer:
  max_epochs: 30
  devices: 1
  default_root_dir: checkpoints/cifar10
