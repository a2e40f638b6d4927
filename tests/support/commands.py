"""Runs `aotpack` in this process."""

import json

from click.testing import CliRunner

from aotpack.cli.main import main


def aotpack(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]
