site_name: ioukit
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - migrating.md
  - Train:
      - choosing-a-loss.md
      - adapters.md
      - assignment.md
      - detector.md
      - pytorch.md
      - writing-a-measure.md
  - Predict:
      - nms.md
      - post-processing.md
  - Evaluate:
      - evaluation.md
      - evaluation-files.md
      - diagnosis.md
      - labels.md
  - Shapes:
      - formats.md
      - masks.md
      - poses.md
      - 3d.md
  - Reference:
      - reference.md
      - measures.md
      - commands.md
      - benchmarks.md
      - architecture.md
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
