"""A hook for MkDocs: lays the site out as the repository is, so that a link works in both."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"\]\((?!https?:)([^)#\s]+)[^)]*\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """The theme's files, every page, and whatever a page links to."""
    pages = {*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")}
    linked = {
        Path(os.path.normpath(page.parent / target))
        for page in pages
        for target in LINK.findall(page.read_text("utf-8"))
    }
    ours = [
        File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, False)
        for path in sorted(pages | linked)
        if path.is_file()
    ]
    return Files([*(file for file in files if file.src_dir != config.docs_dir), *ours])
