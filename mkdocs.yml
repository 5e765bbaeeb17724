site_name: slabio
site_description: Parallel I/O of large N-dimensional arrays, for Python
site_dir: build/site
# The pages also open straight from the disk. Only the search needs a server.
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/hooks.py]
extra_css: [style.css]
watch: [src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme's fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  icon:
    logo: material/view-agenda
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: blue grey
      accent: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      accent: teal

extra:
  generator: false

markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - tables
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            docstring_style: numpy
            docstring_section_style: list
            extensions: [docs/docstrings.py]
            filters: ["!^_"]
            group_by_category: false
            heading_level: 1
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - getting-started.md
      - migrating.md
      - CHANGELOG.md
  - Analysis:
      - recipes.md
      - loading.md
      - joins.md
      - saving.md
      - converting.md
      - reading.md
      - conventions.md
      - lossy.md
      - xarray.md
      - remote.md
      - cli.md
  - Models:
      - layouts.md
      - simulations.md
      - cache.md
      - heat.md
  - Clusters:
      - cluster.md
      - guarantees.md
      - benchmarks.md
  - Formats:
      - formats.md
      - zarr.md
      - csv.md
      - parflow.md
      - plugins.md
  - Reference:  # hooks.py adds a page for each public name.
      - reference.md
  - Development:
      - CONTRIBUTING.md
      - architecture.md
      - internals.md
