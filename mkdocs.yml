site_name: muon-adamw
site_description: The hybrid Muon + AdamW optimizer for PyTorch, on a Rust core
site_dir: site
use_directory_urls: false  # So that the site can be read from a folder, without a server.
hooks: [docs/repository_pages.py]
watch: [README.md, python]

# Paths start at the repository's root; see the hook.
nav:
  - Overview: README.md
  - Using it:
      - docs/guide.md
      - docs/auto.md
      - docs/options.md
      - docs/routing.md
      - docs/memory.md
      - docs/trainers.md
      - docs/distributed.md
      - docs/gpu.md
      - docs/migration.md
      - docs/qk-clip.md
      - docs/rust.md
  - Commands:
      - train: docs/train.md
      - compare: docs/compare.md
      - benchmark: docs/benchmark.md
  - docs/api.md
  - Evidence:
      - docs/quality.md
      - docs/performance.md
      - docs/numerics.md
      - docs/platforms.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
      - CHANGELOG.md

not_in_nav: /crates/

validation:
  anchors: warn
  omitted_files: warn

theme:
  name: readthedocs
  highlightjs: false  # It would come from another host. Pygments colours the code instead.
  navigation_depth: 3

markdown_extensions:
  - admonition
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options: { warn_missing_types: false }
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
