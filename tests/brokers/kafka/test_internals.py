"""Fails when aiokafka changes something that kafka/protocol/internals.py depends on."""

import ast
import importlib
import inspect
import pkgutil
from pathlib import Path

import aiokafka
import pytest

import geowatch

SOURCE = Path(geowatch.__file__).parent
INTERNALS = SOURCE / "brokers/kafka/protocol/internals.py"
PUBLIC_MODULES = {"aiokafka", "aiokafka.abc", "aiokafka.errors"}
CHANGED = f"aiokafka {aiokafka.__version__} changed a private name. Adapt {INTERNALS.name}"


def private_imports(path):
    imports = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module:
            imports += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Import):
            imports += [(alias.name, None) for alias in node.names]
    return [
        (module, name)
        for module, name in imports
        if module.startswith("aiokafka") and module not in PUBLIC_MODULES
    ]


def test_only_one_file_imports_private_modules():
    assert [path for path in SOURCE.rglob("*.py") if private_imports(path)] == [INTERNALS]


def test_the_imported_names_exist():
    for module, name in private_imports(INTERNALS):
        assert hasattr(importlib.import_module(module), name), f"{CHANGED}: {module}.{name} is gone."


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("conn:AIOKafkaConnection", "host port"),
        ("conn:AIOKafkaConnection.send", "self request expect_response"),
        ("conn:AIOKafkaConnection.close", "self reason exc"),
        ("protocol.admin:CreateTopicsRequest", "create_topic_requests timeout validate_only"),
        ("protocol.admin:DeleteTopicsRequest", "topics timeout"),
        ("protocol.admin:DescribeConfigsRequest", "resources"),
        ("protocol.api:RequestHeader_v1", "request correlation_id client_id"),
        ("protocol.api:RequestHeader_v2", "request correlation_id client_id"),
    ],
)
def test_positional_parameters_are_unchanged(name, parameters):
    found = list(inspect.signature(pkgutil.resolve_name(f"aiokafka.{name}")).parameters)
    expected = parameters.split()
    assert found[: len(expected)] == expected, f"{CHANGED}: {name} now takes {found}."


async def test_a_connection_has_the_attributes_that_geowatch_reads():
    connection = pkgutil.resolve_name("aiokafka.conn:AIOKafkaConnection")("127.0.0.1", 1)  # Never connects.
    for name in ("_versions", "_sasl_mechanism", "_writer", "connect", "connected"):
        assert hasattr(connection, name), f"{CHANGED}: AIOKafkaConnection.{name} is gone."


@pytest.mark.parametrize(
    "name", ["prepare", "build_request_header", "parse_response_header", "RESPONSE_TYPE"]
)
def test_a_connection_still_uses_the_request_interface(name):
    source = inspect.getsource(pkgutil.resolve_name("aiokafka.conn:AIOKafkaConnection"))
    assert f".{name}" in source, f"{CHANGED}: AIOKafkaConnection no longer uses {name} of a request."
