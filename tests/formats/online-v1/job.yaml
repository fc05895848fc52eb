output: output
schedule:
  start: 2024-05-01
  end: 2024-05-01
  split_minutes: 480
data:
  root: logs
slots:
- user
- item
- site
tables:
  features:
    dim: 2
    retention:
      decay: 0.5
      min_score: 0.6
    publish:
      min_score: 0.3
      min_delta_score: 1
shared:
  top:
  - 4
phases:
- name: join
  network:
    cvm: true
    data_norm:
      initial_size: 100
    tower: &id001
    - 6
    - top
  update_tables: false
  optimizer:
    type: adam
    learning_rate: 0.02
  batch_size: 16
- name: update
  network:
    tower: *id001
  publish: false
  batch_size: 16
publish:
  every: 1
  save_first_base: true
checkpoint:
  every: 2
  keep: 1
