site_name: threadctx
site_description: The right CUDA context in every thread, task and child process
site_dir: site
strict: true
hooks: [build_tools/site_pages.py]

theme:
  name: material
  font: false
  features: [content.code.copy]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: README.md
  - docs/quickstart.md
  - Put work on the right GPU:
      - docs/threads.md
      - docs/processes.md
      - docs/web.md
      - docs/libraries.md
      - docs/theano.md
  - Serve a model fast:
      - docs/serving.md
      - docs/streams.md
      - docs/failures.md
      - docs/performance.md
  - Share a machine:
      - docs/sweeps.md
      - docs/claims.md
  - Debug a problem:
      - docs/troubleshooting.md
      - docs/watch.md
      - docs/testing.md
  - Reference:
      - docs/reference.md
      - docs/api.md
      - docs/changes.md
      - CHANGELOG.md
  - Contributing:
      - CONTRIBUTING.md
      - docs/architecture.md
      - threadctx/_scope/DESIGN.md
      - threadctx/_follow/DESIGN.md
      - threadctx/_serving/DESIGN.md
      - threadctx/_watch/DESIGN.md
      - threadctx/_executors/DESIGN.md
      - threadctx/_gpus/DESIGN.md
      - threadctx/_libraries/torch/DESIGN.md
      - threadctx/_libraries/theano/DESIGN.md
