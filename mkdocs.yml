site_name: ioukit
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - choosing-a-loss.md
      - detector.md
      - assignment.md
      - nms.md
      - post-processing.md
      - masks.md
      - poses.md
      - 3d.md
      - evaluation.md
      - labels.md
      - pytorch.md
      - adapters.md
      - migrating.md
      - writing-a-measure.md
  - Reference:
      - reference.md
      - measures.md
      - formats.md
      - evaluation-files.md
      - diagnosis.md
      - commands.md
  - Internals:
      - architecture.md
      - benchmarks.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            docstring_options: {warnings: false}
            members_order: source
            filters: ["!^_"]
