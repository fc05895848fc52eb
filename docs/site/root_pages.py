"""A MkDocs hook that puts README.md and CONTRIBUTING.md, which lie above docs/, into the site."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, page in _PAGES.items():
        text = Path(config.docs_dir).with_name(name).read_text()
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))
    return files
