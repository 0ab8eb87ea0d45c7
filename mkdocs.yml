# `scripts/docs` builds this. It copies the repository first, as pages link to its files.
site_name: Pinfold
docs_dir: dist/site-source
site_dir: dist/site
strict: true
theme:
  name: material
  font: false  # Or each page would fetch fonts from elsewhere.
  features: [content.code.copy, navigation.footer, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: README.md
  - Contents: docs/README.md
  - docs/tutorial.md
  - Guides:
      - docs/guides/coding-agent.md
      - docs/guides/benchmarks.md
      - docs/guides/docker.md
      - docs/guides/rl-rollouts.md
      - docs/guides/code-interpreter.md
      - docs/guides/e2b-opensandbox.md
      - docs/guides/server.md
      - docs/guides/kubernetes.md
      - docs/guides/slurm.md
      - docs/guides/ci.md
      - docs/guides/troubleshooting.md
      - examples/README.md
  - Reference:
      - Generated from the code:
          - Command line: docs/reference/cli.md
          - docs/reference/library.md
          - docs/reference/settings.md
          - Error codes: docs/reference/errors.md
      - Using a sandbox:
          - docs/reference/run.md
          - docs/reference/git.md
          - docs/reference/named.md
          - docs/reference/agents.md
          - docs/reference/python.md
          - docs/reference/patch.md
          - docs/reference/notebooks.md
          - docs/reference/snapshots.md
          - docs/reference/live.md
      - Images and Docker:
          - docs/reference/images.md
          - docs/reference/build.md
          - docs/reference/containers.md
          - docs/reference/docker.md
      - Confinement:
          - docs/reference/network.md
          - docs/reference/secrets.md
          - docs/reference/limits.md
          - docs/reference/gvisor.md
      - Servers:
          - docs/reference/server.md
          - docs/reference/server-api.md
          - docs/reference/remote.md
          - docs/reference/e2b.md
          - docs/reference/console.md
          - docs/reference/mcp.md
      - Frameworks and evaluations:
          - docs/reference/frameworks.md
          - docs/reference/evals.md
          - docs/reference/eval-formats.md
      - docs/reference/performance.md
  - How it works:
      - ARCHITECTURE.md
      - SECURITY.md
      - docs/internals/network.md
      - docs/internals/reliability.md
      - docs/internals/state.md
      - docs/internals/protocol.md
      - docs/internals/cluster.md
      - CONTRIBUTING.md
  - CHANGELOG.md
