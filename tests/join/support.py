"""Helpers for the tests of joins."""

from slabio.file_formats.base import finish_alone
from slabio.loading.many import Files
from slabio.loading.request import Request


def catalog_of(source, name=None, *, concat=None, stack=None, **options):
    """The catalog of a join, made in this process alone."""
    request = Request.of(source, name, None, True, concat, stack, None, options)
    return finish_alone(Files(request, request.paths()))
