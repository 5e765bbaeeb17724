"""What MkDocs adds to the pages of this folder.

That is a page under api/ for each public name, made from its docstring, and a copy of each file
outside this folder that a page links to. So the same links work in the site and in the repository.
"""

import ast
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parent.parent
_TOP_PAGES = ("CHANGELOG.md", "CONTRIBUTING.md")
_LINK = re.compile(r"(?<=\]\()(?!\w+:|#)[^)#]+")
_PAGES = {
    # Users do not call the constructors of these.
    name: f"::: slabio.{name}\n    options: {{merge_init_into_class: false}}\n"
    for name in ("Coordinate", "Dataset", "DistArray", "Variable", "plugins.InputFile")
} | {
    # Its package also defines a stand-in of this name, for a zarr-python that it does not fit.
    "zarr_pipeline.Pipeline": "::: slabio.zarr_pipeline._pipeline.Pipeline\n    options: "
    "{heading: slabio.zarr_pipeline.Pipeline, members: false, merge_init_into_class: false}\n"
}
"""The reference pages that need options."""


def _exported(module: str) -> list[str]:
    tree = ast.parse((ROOT / "src/slabio" / module / "__init__.py").read_text())
    assignments = [node for node in tree.body if isinstance(node, ast.Assign)]
    return next(ast.literal_eval(a.value) for a in assignments if a.targets[0].id == "__all__")


def _top_names() -> list[str]:
    """The names that the package imports for type checkers, as ``name as name``."""
    nodes = ast.walk(ast.parse((ROOT / "src/slabio/__init__.py").read_text()))
    return sorted(n.name for n in nodes if isinstance(n, ast.alias) and n.asname == n.name)


def _public_names() -> dict[str, list[str]]:
    names = _top_names()
    return {
        "Functions": [name for name in names if name.islower()],
        "Classes and constants": [name for name in names if not name.islower()],
        "Plug-ins": [f"plugins.{n}" for n in (*_exported("plugins"), "testing.PluginTests")],
        "Heat": [f"heat.{name}" for name in _exported("heat")],
        "zarr-python": ["zarr_pipeline.Pipeline"],
    }


def on_config(config):
    reference = next(section["Reference"] for section in config.nav if "Reference" in section)
    for title, names in _public_names().items():
        reference.append({title: [{name: f"api/{name}.md"} for name in names]})


def on_files(files, config):
    for names in _public_names().values():
        for name in names:
            text = _PAGES.get(name, f"::: slabio.{name}\n")
            files.append(File.generated(config, f"api/{name}.md", content=text))
    for name in _TOP_PAGES:
        if name in str(config.nav):
            text = _LINK.sub(lambda link: _from_docs(link[0]), (ROOT / name).read_text())
            files.append(File.generated(config, name, content=text))
    links = {link for page in files.documentation_pages() for link in _links_out(page)}
    for name in sorted(links - set(_TOP_PAGES)):
        text = f"# {name}\n\n````{Path(name).suffix[1:]}\n{(ROOT / name).read_text()}````\n"
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, _page_of(name), content=text, inclusion=unlisted))


def on_page_markdown(markdown, page, **_):
    def inward(link):
        return _page_of(link[0][3:]) if link[0].startswith("../") else link[0]

    return markdown if "/" in page.file.src_uri else _LINK.sub(inward, markdown)


def _from_docs(path: str) -> str:
    """Turn a path from the top of the repository into one from this folder."""
    return posixpath.relpath(path, "docs")


def _links_out(page: File) -> list[str]:
    return [link[3:] for link in _LINK.findall(page.content_string) if link.startswith("../")]


def _page_of(name: str) -> str:
    return name if name in _TOP_PAGES else f"source/{name.lstrip('.')}.md"
