# Give this after another config, to read tar shards in place of a folder of classes. SISA cannot.
data:
  class_path: recipes.image_shards.ImageNetShards
  init_args:
    root: data/imagenet-shards
    rows: 1281167  # sets the length of an epoch, which the heads do not need
