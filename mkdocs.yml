site_name: probekit
site_description: Does a sequence model hold the ideal observer's state, and how sure can you be?
theme:
  name: readthedocs
  highlightjs: false  # it would load from the network
nav:
  - index.md
  - Using probekit:
      - results.md
      - method.md
      - activations.md
      - targets.md
      - labels.md
      - interventions.md
      - dimensions.md
      - localising.md
      - tracking.md
      - comparing.md
      - extraction.md
      - tasks.md
      - sweeps.md
      - publishing.md
  - Processes and data:
      - processes.md
      - own-processes.md
      - sequence-files.md
      - learning-hmms.md
  - Models:
      - models.md
      - recurrent.md
      - groups.md
      - checkpoints.md
      - wrapping.md
      - devices.md
  - Evidence:
      - calibration.md
      - benchmarks.md
      - reproductions/belief-geometry.md
      - reproductions/state-tracking.md
      - reproductions/similarity.md
      - reproductions/learning-hmms.md
  - Reference:
      - api.md
      - formats.md
      - architecture.md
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
