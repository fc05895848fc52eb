site_name: tf_ps
docs_dir: ..
site_dir: ../../build/site
exclude_docs: /site/
use_directory_urls: false  # so that the site opens from a disk
strict: true
hooks: [root_pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            docstring_section_style: list
            # A layer's class says what calling it returns, and takes its base's arguments.
            docstring_options:
              {warn_unknown_params: false, warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            # Without the private members, and those that only Keras calls.
            filters: ["!^_", "!config$", "!_own_variables$", "!^(call|build|jit_compile)$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Overview: index.md
  - Getting started:
      - install.md
      - tutorial.md
      - concepts.md
      - migrating.md
      - upgrading.md
  - Data and training: [data.md, training.md, online.md, word2vec.md]
  - Keras: [keras.md, models.md, callbacks.md, heterogeneous.md, distributed.md]
  - Tables: [tables.md, optimizers.md, memory.md, saving.md, forgetting.md]
  - Servers: [servers.md, durability.md, replicas.md]
  - Predictions: [serving.md, exporting.md]
  - Reference:
      - reference.md
      - Commands: api/commands.md
      - api/tf_ps.md
      - api/optimizers.md
      - api/admission.md
      - api/layers.md
      - api/models.md
      - api/ops.md
      - api/callbacks.md
      - api/metrics.md
      - api/data.md
      - api/distribute.md
      - api/online.md
  - The project: [performance.md, architecture.md, CONTRIBUTING.md]
