site_name: tvarray
theme: readthedocs
strict: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            show_root_heading: true
            show_source: false
            members_order: source
nav:
  - index.md
  - trust.md
  - noise.md
  - time-series.md
  - missing-pixels.md
  - files.md
  - formats.md
  - training.md
  - inverse-problems.md
  - psf.md
  - other-tools.md
  - large-data.md
  - conventions.md
  - migrating.md
  - models.md
  - benchmarks.md
  - speed.md
  - papers.md
  - mathematics.md
  - model-format.md
  - architecture.md
  - backends.md
  - api.md
