"""How Griffe, which reads the docstrings for the reference pages, is to present them."""

import itertools
import re

import griffe

_NAME = re.compile(r"(?<![`\[])`(?:slabio\.)?(\w+)((?:\.\w+)?)`(?!`)")


class Presentation(griffe.Extension):
    def on_package(self, *, pkg, **_):
        self._visit(pkg, {name for name, path in pkg.imports.items() if path.startswith("slabio.")})

    def _visit(self, owner, public):
        for member in owner.members.values():
            if not member.is_alias:
                self._visit(member, public)
        if owner.docstring:
            # In slabio.heat, `load` and `save` are Heat's.
            if not owner.path.startswith("slabio.heat"):
                _link(owner, public)
            for section in owner.docstring.parsed:
                if section.kind is griffe.DocstringSectionKind.parameters:
                    section.value = list(_grouped(section.value))


def _link(owner, public):
    """Turn the public names in a docstring into links, unless they name a parameter."""
    parameters = {parameter.name for parameter in getattr(owner, "parameters", ())}
    siblings = set(owner.parent.members) if owner.parent and owner.parent.is_class else set()
    others = public - parameters - siblings - {owner.name}

    def link(found):
        return f"[{found[0]}][slabio.{found[1]}{found[2]}]" if found[1] in others else found[0]

    owner.docstring.value = _NAME.sub(link, owner.docstring.value)


def _grouped(parameters):
    """Put ``concat, stack`` back on one line, and leave out annotations, which name internals."""
    for description, group in itertools.groupby(parameters, lambda entry: entry.description):
        yield griffe.DocstringParameter(", ".join(e.name for e in group), description=description)
