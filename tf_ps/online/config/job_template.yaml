# A job for `tf-ps online`. Paths are relative to this file, or s3://, gs:// or hdfs:// URLs.
# Keys that are commented out show their default, or an example. docs/online.md has them all.

output: output  # checkpoints, bases, deltas, metrics.jsonl and tensorboard/

schedule:
  start: 2024-05-01
  # end: 2024-05-31  # without it, the job waits for more data for ever
  split_minutes: 5  # the time that one folder of logs covers
  splits_per_pass: 2

data:  # or several sources, each under a name that a phase gives as its `data`
  root: logs
  template: "%Y%m%d/%H%M"  # logs/20240501/0005/ holds that split's files
  marker: _SUCCESS  # the file that says a folder is complete
  # The format and the columns are detected. Correct them as for `tf-ps train`:
  # label: [click, rating]
  # label_threshold: {rating: 4}  # or task: {rating: regression}
  # share: [item, history]
  # sequence: {history: 20}
  # numeric: [price]
  # ignore: [timestamp]
  # negative_rate: 0.1

# late:  # by default, the job waits for as long as it takes
#   timeout: 3600
#   then: skip  # or fail, or partial

# The slots that the networks take, in order; by default all. Change the list at any restart: the
# slots that stay keep what they have learnt.
# slots: [user, item, site]

tables:
  features:
    dim: 8
    # optimizer: {type: ShowAdagrad, learning_rate: 0.1, initial_g2sum: 0.3}
    # admission: {type: ScoreThreshold, score: 10}
    # A row's score is 0.1 for each show without a click, and 1 for each click.
    retention: {decay: 0.98, min_score: 0.8, max_unseen_days: 30}  # applied each midnight
    # publish: {min_score: 1.5, max_unseen_days: 16, min_delta_score: 0.25}
    # fleet_desc: fleet_desc.prototxt  # imports all of these from PaddlePaddle

# shared:  # layers that several towers name, as in `tower: [256, top]`
#   top: [128, 64]

phases:  # they train on each pass in this order
  # The model that serves. It sees each key's past shows and clicks, so it comes first and leaves
  # the table alone: this pass's clicks are not among them yet.
  - name: join
    network: {cvm: true, data_norm: true, tower: [256, 128, 64]}  # model: deepfm, or dcn
    update_tables: false
    batch_size: 256
    optimizer: {type: adam, learning_rate: 0.001}
    # stop_on_nan: [prediction, loss]
    # rare_items: {slot: item, threshold: 1000, ratio: 20}
    # dump: {folder: dump, tensors: [label, prediction], sample: 0.01}

  # Trains the table's vectors, and counts the shows and clicks.
  - name: update
    network: {tower: [256, 128, 64]}  # or {function: "networks.py:build"}
    publish: false
    batch_size: 256
    # freeze: {slots: [site]}

publish:  # a base each midnight, and deltas in between
  every: 3  # passes
  save_first_base: false  # true publishes a base before the first pass
  keep_bases: 7

checkpoint:
  every: 6  # passes; also each midnight, and on SIGTERM
  keep: 3

# start_from: {path: old/20240430/0, tables: [features]}  # while `output` has no checkpoint
# hooks: ["hooks.py:Alerts"]  # subclasses of tf_ps.online.Hooks
# storage_options: {endpoint_override: "store:9000"}  # for pyarrow's file system
# synchronous: false  # true: each step sums the gradients of all workers
# seed: 0
