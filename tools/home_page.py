"""MkDocs hooks that make the README the site's home page, so that links work both there and in a checkout."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the README as index.md."""
    text = Path(config.config_file_path).with_name("README.md").read_text("utf-8")
    files.append(File.generated(config, "index.md", content=text.replace("](docs/", "](")))


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point links to the README there."""
    return markdown.replace("](../README.md", "](index.md")
