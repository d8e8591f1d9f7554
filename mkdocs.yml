site_name: nursery_guard
theme:
  name: material
  font: false
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - subagents.md
  - limits.md
  - meter.md
  - models.md
  - quotas.md
  - experiments.md
  - tools.md
  - elsewhere.md
  - guard.md
  - coding-agents.md
  - config.md
  - traces.md
  - formats.md
  - testing.md
  - design.md
  - benchmarks.md
  - reference.md
