# Participants who may withdraw. All of one person's rows share an id, so they lie in one shard and leave together.
seed_everything: 0

method:
  class_path: lightning_unlearn.SISA
  init_args:
    slices: 2
    ids: participant
    purge_checkpoints: true
    dirpath: checkpoints/participants

model:
  class_path: lightning_unlearn.ShardedModule
  init_args:
    shards: 4
    factory:
      class_path: recipes.participants.Member

data:
  class_path: recipes.participants.Study
  init_args:
    root: data/study

trainer:
  max_epochs: 10
  accelerator: cpu
  enable_checkpointing: false
  default_root_dir: checkpoints/participants
