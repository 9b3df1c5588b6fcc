site_name: daskgmm
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Cluster:
      - mixture.md
      - tables.md
      - clustering.md
      - choosing.md
      - covariance.md
  - Use a model:
      - questions.md
      - outliers.md
      - groups.md
      - classifier.md
      - splitter.md
      - plots.md
      - saving.md
  - Bring your data:
      - data.md
      - missing.md
      - scaling.md
      - dask-ml.md
      - migrating.md
  - Reference:
      - api.md
      - method.md
      - limits.md
      - benchmarks.md
      - architecture.md
