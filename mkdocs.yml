site_name: middleware
site_description: Distributed arrays, fast halo exchange and one request engine on top of mpi4py
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - how-to.md
  - pitfalls.md
  - gallery.md
  - from-mpi4py.md
  - from-xcalablemp.md
  - Arrays:
      - arrays.md
      - halos.md
      - boundaries.md
      - index-lists.md
      - gmove.md
      - collectives.md
      - coarrays.md
      - checkpoints.md
      - series.md
      - gpu.md
      - compiled.md
      - existing-codes.md
  - Requests and derivatives:
      - requests.md
      - partitioned.md
      - derivatives.md
      - frameworks.md
  - Running:
      - troubleshooting.md
      - profiling.md
      - testing.md
      - slurm.md
      - platforms.md
  - Reference:
      - api.md
      - performance.md
      - peers.md
      - architecture.md
      - contributing.md
