"""SARIF reports are valid under the OASIS schema that they name."""

import json
import sqlite3
from contextlib import closing
from functools import cache
from importlib.metadata import distribution

import pytest
from jsonschema import Draft7Validator

from tests.files.test_notebooks import notebook
from tests.report.test_formats import MESSAGE, NAME

ON_THE_SHIM = "from apex import amp\namp.initialize(model, optimizer, opt_level='O3')\n"
FILES = {
    NAME: f"bad({MESSAGE!r})\n",
    "broken.py": "bad(\n",
    "cells.ipynb": notebook("x = 1", "bad()", indent=1),
    "train.py": ON_THE_SHIM,
    "../elsewhere.py": "bad()\n",
}


@cache
def validator(url):
    """From the responses that the schemastore package ships. Its own API would go online."""
    path = distribution("schemastore").locate_file("schemastore/cache.sqlite")
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as responses:
        query = "SELECT value FROM responses WHERE instr(value, ?) AND instr(value, ?)"
        [[response]] = responses.execute(query, (url.encode(), b'"definitions"'))
    body = response[response.index(b"{", response.index(b"_content")) :].decode(errors="replace")
    return Draft7Validator(json.JSONDecoder().raw_decode(body)[0])


def faults(log):
    return [error.message for error in validator(log["$schema"]).iter_errors(log)]


@pytest.mark.parametrize(("command", "levels"), [(["check"], {"error"}), ([], {"error", "note"})])
def test_findings_notes_and_errors(folder, command, levels):
    folder.write(FILES)
    log = json.loads(folder.run(*command, "--format", "sarif", ".", "../elsewhere.py").stdout)
    [run] = log["runs"]
    assert {result["level"] for result in run["results"]} == levels
    assert run["invocations"][0]["toolExecutionNotifications"]
    assert faults(log) == []


def test_a_clean_run(folder):
    assert faults(json.loads(folder.run("check", "--format", "sarif").stdout)) == []


def test_the_schema_reaches_into_results(folder):
    folder.write({"a.py": "bad()\n"})
    log = json.loads(folder.run("check", "--format", "sarif").stdout)
    log["runs"][0]["results"][0]["locations"][0]["physicalLocation"]["region"]["startLine"] = 0
    assert faults(log) == ["0 is less than the minimum of 1"]
