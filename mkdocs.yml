site_name: probekit
site_description: Does a sequence model hold the ideal observer's state, and how sure can you be?
theme:
  name: readthedocs
  highlightjs: false  # it would load from the network
nav:
  - index.md
  - Probe a known process:
      - processes.md
      - models.md
      - targets.md
  - Open a checkpoint:
      - checkpoints.md
      - wrapping.md
      - extraction.md
  - Probe text or your own data:
      - labels.md
      - sequence-files.md
      - learning-hmms.md
  - Read a verdict:
      - results.md
      - method.md
      - calibration.md
  - Look inside:
      - interventions.md
      - localising.md
      - dimensions.md
      - tracking.md
      - comparing.md
  - Run experiments:
      - tasks.md
      - sweeps.md
      - publishing.md
  - Repeat a paper:
      - reproductions/belief-geometry.md
      - reproductions/state-tracking.md
      - reproductions/similarity.md
      - reproductions/learning-hmms.md
  - Reference:
      - api.md
      - formats.md
      - benchmarks.md
      - architecture.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - tables
  - fenced_code
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_overloads: false
            docstring_section_style: list
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
