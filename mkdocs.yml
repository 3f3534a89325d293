site_name: lightning_unlearn
site_dir: build/site
strict: true
hooks: [tools/home_page.py]
watch: [README.md, lightning_unlearn]

theme:
  name: readthedocs
  highlightjs: false  # it is fetched from another host

validation:  # under `strict`, a warning fails the build
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.betterem: {smart_enable: all}  # μ* starts no emphasis
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as on GitHub, with ε and δ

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
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: true}
            filters: ["!^_"]

nav:
  - index.md
  - Starting: [tutorial.md, concepts.md, plan.md, models.md, upgrading.md]
  - Methods:
      [linear-heads.md, layer-features.md, merged-shards.md, sisa.md, noisy-finetuning.md, private-training.md,
       langevin.md, ferrari.md]
  - In service: [operations.md, request-files.md, releases.md, streams.md, distributed.md, hosts.md, recipes.md]
  - Evidence: [guarantees.md, noise.md, what-voids-a-certificate.md, audits.md, benchmarks.md]
  - Reference: [api.md, command-line.md, architecture.md, bibliography.md]
