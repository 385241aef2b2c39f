site_name: manifold-milvus
theme:
  name: material
  font: false
  features: [content.code.copy]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: { check_paths: true }
validation: { omitted_files: warn, anchors: warn }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            # The arguments of a pydantic model are its fields, which no signature lists.
            docstring_options: { warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - getting-started.md
  - Gallery:
      - gallery/eeg.md
      - gallery/connectomes.md
      - gallery/shapes.md
      - gallery/loop_closure.md
      - gallery/duplicates.md
  - manifolds.md
  - certified-search.md
  - spectral.md
  - evaluating.md
  - collections.md
  - scikit-learn.md
  - frameworks.md
  - serving.md
  - command.md
  - importing.md
  - operations.md
  - performance.md
  - data-sets.md
  - format.md
  - architecture.md
  - api.md
