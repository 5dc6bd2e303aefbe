# The tools are those in .venv, so their versions are the ones that `make lint` uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(cpp|h)$
      - id: lint-sources
        name: make lint-sources
        entry: make lint-sources
        language: system
        files: \.(py|toml)$
        pass_filenames: false
