"""The example server, built against the installed package and driven on loopback."""

import gzip
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from torch import Tensor, nn

import stillrun
from benchmarks.serving.programs import as_input, run, server_program, serving
from stillrun._compat import torchscript as jit

pytestmark = pytest.mark.skipif(
    not all(Path("/usr/include", header).exists() for header in ("httplib.h", "nlohmann/json.hpp")),
    reason="needs libcpp-httplib-dev and nlohmann-json3-dev",
)

INFER = "/v2/models/ranker/infer"
MAX_BODY = 1 << 20


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items, self.head = nn.Embedding(10, 4), nn.Linear(4, 3)

    def forward(self, dense: Tensor, ids: Tensor, scale: float = 1.0) -> Tensor:
        if scale < 0:
            raise ValueError("the scale is negative")
        return self.head(dense + self.items(ids)) * scale


class Echo(nn.Module):
    def forward(self, x: Tensor, count: int | None = None):
        return x, [x.t(), x.t()], {"rank": x.dim()}, count, "text"


@pytest.fixture(scope="module")
def ranker():
    torch.manual_seed(0)
    return Ranker().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def model_file(ranker, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "ranker.pt"
    stillrun.compile(jit.script(ranker)).save(path)
    return path


@pytest.fixture(scope="module", params=["system", "current"])
def server(request, model_file):
    prefix = os.environ.get("STILLRUN_HTTPLIB") if request.param == "current" else None
    if request.param == "current" and not prefix:
        pytest.skip("STILLRUN_HTTPLIB names no prefix with a current cpp-httplib")
    with serving(model_file, "--max-body", str(MAX_BODY), httplib=prefix and Path(prefix)) as server:
        yield server


@pytest.fixture
def connection(server):
    with connect(server) as connection:
        yield connection


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "file.pt"
    stillrun.compile(jit.script(Echo().eval())).save(path)
    with serving(path, "--name", "echo") as server:

        def post(*inputs, **members):
            with connect(server) as connection:
                return ask(connection, "/v2/models/echo/infer", {"inputs": inputs, **members})

        yield post


def connect(server):
    return closing(HTTPConnection(server.host, server.port, timeout=30))


def ask(connection, route, body=None, headers=None):
    """Gives the status and the body, which must be strict JSON in UTF-8."""
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", route, body, headers or {})
    response = connection.getresponse()
    assert response.getheader("Content-Type") == "application/json"
    return response.status, json.loads(response.read().decode(), parse_constant=pytest.fail)


def check_answer(connection, ranker, rows=2, headers=None):
    dense, ids = torch.randn(rows, 4), torch.randint(10, (rows,))
    status, answer = ask(connection, INFER, {"inputs": [as_input("ids", ids), as_input("dense", dense)]}, headers)
    assert status == 200, answer
    (output,) = answer["outputs"]
    assert (output["name"], output["datatype"]) == ("output", "FP32")
    torch.testing.assert_close(torch.tensor(output["data"]).view(output["shape"]), ranker(dense, ids))


def spell(name, datatype, shape, data):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


DENSE = spell("dense", "FP32", [1, 4], [1, 2, 3, 4.5])
IDS = spell("ids", "INT64", [1], [7])


def with_dense(**changes):
    return {"inputs": [DENSE | changes, IDS]}


def with_ids(**changes):
    return {"inputs": [DENSE, IDS | changes]}


@pytest.mark.parametrize("rows", [0, 1, 33])
def test_answers_match_eager(connection, ranker, rows):
    check_answer(connection, ranker, rows)


def test_nested_data_a_number_argument_and_the_id(connection, ranker):
    inputs = [DENSE | {"data": [DENSE["data"]]}, IDS, spell("scale", "FP64", [1], [0.25])]
    name = 'é\\"' + "[" * 100
    status, answer = ask(connection, INFER, {"id": name, "inputs": inputs})
    assert (status, answer["id"], answer["model_name"]) == (200, name, "ranker")
    expected = ranker(torch.tensor([DENSE["data"]]), torch.tensor(IDS["data"]), 0.25)
    torch.testing.assert_close(torch.tensor([answer["outputs"][0]["data"]]), expected)


def test_a_large_body_with_the_content_type_of_curl(connection, ranker):
    check_answer(connection, ranker, 1000, {"Content-Type": "application/x-www-form-urlencoded"})


def test_concurrent_clients_with_bad_requests_between(server, ranker):
    def client(index):
        with connect(server) as connection:
            for request in range(50):
                check_answer(connection, ranker, 1 + (index + request) % 9)
                if request % 5 == 0:
                    assert ask(connection, INFER, with_ids(data=[10]))[0] == 400

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(16)))


def test_ready_and_live(connection):
    assert ask(connection, "/v2/health/live") == (200, {"live": True})
    assert ask(connection, "/v2/health/ready") == (200, {"ready": True})
    assert ask(connection, "/v2/models/ranker/ready") == (200, {"name": "ranker", "ready": True})


def test_other_models_and_routes_are_not_found(connection, ranker):
    assert ask(connection, "/v2/models/other/ready") == (404, {"error": "unknown model 'other'"})
    assert ask(connection, "/v2/models/%22%FF/infer", with_ids()) == (404, {"error": "unknown model '\"\ufffd'"})
    assert ask(connection, "/v1") == (404, {"error": "unknown route"})
    check_answer(connection, ranker)


BAD_REQUESTS = {
    "empty body": (b"", "malformed JSON"),
    "cut short": (b'{"inputs": [', "malformed JSON"),
    "not UTF-8": (b'{"id": "\xff\xfe"}', "malformed JSON"),
    "number beyond a double": (b"[1e999]", "malformed JSON"),
    "deep arrays": (b"[" * 400_000 + b"]" * 400_000, "nested more than"),
    "deep objects": (b'{"a":' * 100_000, "nested more than"),
    "not an object": (b"[1]", "the array 'inputs'"),
    "no inputs": ({}, "the array 'inputs'"),
    "input that is no object": ({"inputs": [3]}, "the string 'name'"),
    "id that is no string": (with_ids() | {"id": 3}, "the string 'id'"),
    "unknown datatype": (with_dense(datatype="FP8"), "input 'dense': unknown datatype \"FP8\""),
    "no shape": (with_dense(shape=None), "the array 'shape'"),
    "negative size": (with_dense(shape=[-1, -4]), "-1, which is not a size"),
    "fractional size": (with_dense(shape=[1.5, 4]), "1.5, which is not a size"),
    "size beyond int64": (with_dense(shape=[2**63]), "not a size"),
    "overflowing shape": (with_dense(shape=[2**62 + 1, 4]), "overflows"),
    "overflowing empty shape": (with_dense(shape=[0, 2**62, 2**62], data=[]), "overflows"),
    "huge shape": (with_dense(shape=[2**40, 4]), "but the data has 4"),
    "too many dimensions": (with_dense(shape=[1] * 1000 + [4]), "dimensions"),
    "too little data": (with_dense(data=[1, 2, 3]), "has 4 elements, but the data has 3"),
    "too much data": (with_dense(data=[1] * 5), "has 4 elements, but the data has 5"),
    "ragged data": (with_dense(shape=[2, 2], data=[[1, 2, 3], [4]]), "not nested like the shape"),
    "half nested data": (with_dense(shape=[2, 2], data=[[1, 2], 3]), "not nested like the shape"),
    "data nested too far": (with_dense(data=[[[1], [2], [3], [4]]]), "[1], which does not fit FP32"),
    "text for a float": (with_dense(data=[1, 2, 3, "é" * 99]), "does not fit FP32"),
    "null for a float": (with_dense(data=[1, 2, 3, None]), "does not fit FP32"),
    "float out of range": (with_dense(data=[1, 2, 3, 1e39]), "does not fit FP32"),
    "fraction for an int": (with_ids(data=[1.5]), "1.5, which does not fit INT64"),
    "bool for an int": (with_ids(data=[True]), "does not fit INT64"),
    "int out of range": (with_ids(data=[2**63]), "does not fit INT64"),
    "negative for unsigned": (with_ids(datatype="UINT8", data=[-1]), "does not fit UINT8"),
    "int for a bool": (with_ids(datatype="BOOL", data=[1]), "does not fit BOOL"),
    "unknown input": (with_ids(name='"\\\n'), "unknown input '\"\\\n'"),
    "repeated input": ({"inputs": [DENSE, IDS, IDS]}, "repeated input 'ids'"),
    "missing input": ({"inputs": [DENSE]}, "'ids' is missing"),
    "many numbers for one": ({"inputs": [DENSE, IDS, DENSE | {"name": "scale"}]}, "takes one float"),
    "bool for a number": ({"inputs": [DENSE, IDS, spell("scale", "BOOL", [], [True])]}, "must be float"),
    "unknown output": (with_ids() | {"outputs": [{"name": "y"}]}, "unknown output 'y'"),
    "repeated output": (with_ids() | {"outputs": [{"name": "output"}] * 2}, "repeated output"),
    "shape that the model refuses": (with_dense(shape=[1, 3], data=[1, 2, 3]), "must match the size"),
    "index that the model refuses": (with_ids(data=[10]), "out of range"),
    "raise in the model": ({"inputs": [DENSE, IDS, spell("scale", "FP32", [], [-1])]}, "the scale is negative"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_gets_its_cause_and_spoils_nothing(connection, ranker, case):
    body, cause = BAD_REQUESTS[case]
    status, answer = ask(connection, INFER, body)
    assert status == 400
    assert cause in answer["error"]
    assert "frame #" not in answer["error"]
    check_answer(connection, ranker)


def test_a_multipart_form_is_refused(connection, ranker):
    body = b'--cut\r\nContent-Disposition: form-data; name="a"\r\n\r\n{}\r\n--cut--\r\n'
    status, answer = ask(connection, INFER, body, {"Content-Type": "multipart/form-data; boundary=cut"})
    assert status == 400
    assert "multipart" in answer["error"]
    check_answer(connection, ranker)


@pytest.mark.parametrize("encoding", ["plain", "chunked", "gzip"])
def test_the_limit_on_the_body(connection, ranker, encoding, request):
    def post(size):
        body = json.dumps(with_ids()).encode().ljust(size)
        if encoding == "gzip":
            return ask(connection, INFER, gzip.compress(body), {"Content-Encoding": "gzip"})
        return ask(connection, INFER, iter([body]) if encoding == "chunked" else body)

    assert post(MAX_BODY)[0] == 200
    # A current cpp-httplib hangs up on chunks past the limit, and the client may then fail to send the rest.
    hangs_up = encoding == "chunked" and request.node.callspec.params["server"] == "current"
    for size in [] if hangs_up else [MAX_BODY + 1, 3 * MAX_BODY]:
        assert post(size) == (413, {"error": f"the body is larger than {MAX_BODY} bytes"})
        check_answer(connection, ranker)
    if hangs_up:
        with suppress(ConnectionError):
            assert post(3 * MAX_BODY)[0] == 413
        connection.close()
        check_answer(connection, ranker)


def test_containers_are_flattened(echo):
    _, answer = echo(spell("x", "INT32", [2, 2], [1, 2, 3, 4]), spell("count", "INT8", [1], [5]))
    assert answer["outputs"] == [
        spell("output.0", "INT32", [2, 2], [1, 2, 3, 4]),
        spell("output.1.0", "INT32", [2, 2], [1, 3, 2, 4]),
        spell("output.1.1", "INT32", [2, 2], [1, 3, 2, 4]),
        spell("output.2.rank", "INT64", [], [2]),
        spell("output.3", "INT64", [], [5]),
        spell("output.4", "BYTES", [], ["text"]),
    ]


def test_only_requested_outputs_come_back_in_their_order(echo):
    names = ["output.2.rank", "output.0"]
    _, answer = echo(spell("x", "FP32", [], [1]), outputs=[{"name": name} for name in names])
    assert [output["name"] for output in answer["outputs"]] == names


EXTREMES = {
    "BOOL": [True, False],
    **{f"INT{bits}": [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1] for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": [0, 2**bits - 1] for bits in (8, 16, 32, 64)},
    **{name: [-0.375, "NaN", "Infinity", "-Infinity"] for name in ("FP16", "BF16", "FP32")},
    "FP64": [math.pi, 1e308, "NaN"],
}


@pytest.mark.parametrize("datatype", EXTREMES)
def test_each_datatype_comes_back_unchanged(echo, datatype):
    x = spell("x", datatype, [len(EXTREMES[datatype])], EXTREMES[datatype])
    assert echo(x)[1]["outputs"][0] == x | {"name": "output.0"}


def test_it_listens_on_loopback_and_holds_no_python(server):
    assert server.host == "127.0.0.1"
    maps = Path(f"/proc/{server.pid}/maps").read_text()
    assert "serving/prefix/" in maps
    assert "libpython" not in maps
    assert "libtorch_python" not in maps


def test_what_stops_it_from_starting(server, model_file):
    for arguments, cause in [
        ([], "usage"),
        ([model_file, "--port", "65536"], "usage"),
        ([model_file, "--threads", "0"], "usage"),
        ([model_file.with_name("absent.pt"), "--port", "0"], "cannot open"),
        ([model_file, "--port", str(server.port)], "cannot listen"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            run("timeout", "30", server_program(), *arguments)


def client_of(server):
    return closing(triton.InferenceServerClient(f"{server.host}:{server.port}"))


def triton_input(name, tensor, **options):
    array = tensor.numpy()
    return triton.InferInput(name, array.shape, triton.np_to_triton_dtype(array.dtype)).set_data_from_numpy(
        array, **options
    )


@pytest.mark.parametrize("rows", [0, 33])
@pytest.mark.parametrize(
    "options",
    [{}, {"model_version": "1"}, {"request_compression_algorithm": "gzip"}],
    ids=["defaults", "version", "gzip"],
)
def test_tritonclient_gets_eagers_answer(server, ranker, rows, options):
    dense, ids = torch.randn(rows, 4), torch.randint(10, (rows,))
    with client_of(server) as client:
        result = client.infer("ranker", [triton_input("ids", ids), triton_input("dense", dense)], **options)
    np.testing.assert_allclose(result.as_numpy("output"), ranker(dense, ids), rtol=1e-4, atol=1e-5)


def test_tritonclient_mixes_json_with_binary_and_sends_nan(server, ranker):
    dense, ids = torch.tensor([[1, 2, 3, 4], [math.nan, math.inf, -math.inf, 0]]), torch.tensor([1, 2])
    inputs = [triton_input("dense", dense, binary_data=False), triton_input("ids", ids)]
    with client_of(server) as client:
        for binary in (False, True):
            result = client.infer("ranker", inputs, outputs=[triton.InferRequestedOutput("output", binary)])
            assert ("data" in result.get_output("output")) != binary
            np.testing.assert_allclose(result.as_numpy("output"), ranker(dense, ids), rtol=1e-4, atol=1e-5)


def test_the_metadata_of_the_server_and_of_a_script(server):
    with client_of(server) as client:
        about = {"name": "stillrun", "version": stillrun.__version__, "extensions": ["binary_tensor_data"]}
        assert client.get_server_metadata() == about
        metadata = client.get_model_metadata("ranker", "1")
        assert client.is_model_ready("ranker", "1") and not client.is_model_ready("ranker", "2")
    assert (metadata["name"], metadata["versions"]) == ("ranker", ["1"])
    assert [(one["name"], one["datatype"]) for one in metadata["inputs"]] == [
        ("dense", "FP32"),
        ("ids", "FP32"),
        ("scale", "FP64"),
    ]
    assert [one.get("parameters") for one in metadata["inputs"]] == [{"is_a_guess": True}] * 2 + [None]
    assert [one["name"] for one in metadata["outputs"]] == ["output"]


class Scores(NamedTuple):
    logits: Tensor
    extras: dict[str, Tensor]
    label: str


class Scorer(nn.Module):
    def forward(self, x):
        return Scores(x * 2, {"sums": x.view(-1, 3).sum(1).long()}, "text")


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_result_can_be_asked_for_by_its_field(is_exported, tmp_path):
    x = torch.randn(2, 3)
    shapes = {"dynamic_shapes": [{0: torch.export.Dim("rows")}], "example_inputs": x} if is_exported else {}
    stillrun.compile(Scorer(), **shapes).save(tmp_path / "scorer.pt")
    names = ["logits", "output.logits", "output.0", "extras.sums", "label"]
    with serving(tmp_path / "scorer.pt") as server, client_of(server) as client:
        result = client.infer("scorer", [triton_input("x", x)], outputs=list(map(triton.InferRequestedOutput, names)))
        metadata = client.get_model_metadata("scorer")
    for name in names[:3]:
        np.testing.assert_array_equal(result.as_numpy(name), x * 2)
    np.testing.assert_array_equal(result.as_numpy("extras.sums"), x.sum(1).long())
    assert result.as_numpy("label") == b"text"
    if is_exported:
        assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
        assert metadata["outputs"][1] == {"name": "output.extras.sums", "datatype": "INT64", "shape": [-1]}


class Nested(nn.Module):
    def forward(self, features, pair, absent, mixed):
        total = features["a.b"][0] + features["c"][0] * features["c"][1] + pair[0] * pair[1] + mixed["x"] * mixed["n"]
        return Scores(total, {"sums": total.sum(1)}, "text")


def test_it_takes_and_gives_the_names_in_its_metadata(tmp_path):
    a, b, c, d, e = torch.randn(5, 2, 3)
    example = {"a.b": [a], "c": [b, c]}, (d, 2), None, {"x": e, "n": 3}
    stillrun.compile(Nested(), example).save(tmp_path / "nested.pt")
    with serving(tmp_path / "nested.pt") as server, connect(server) as connection:
        metadata = ask(connection, "/v2/models/nested")[1]
        values = map(torch.as_tensor, [a, b, c, d, 2, e, 3])
        inputs = [as_input(one["name"], x) for one, x in zip(metadata["inputs"], values, strict=True)]
        status, answer = ask(connection, "/v2/models/nested/infer", {"inputs": inputs[::-1]})
        missing = ask(connection, "/v2/models/nested/infer", {"inputs": inputs[1:]})
    assert status == 200, answer
    assert [one["name"] for one in answer["outputs"]] == [one["name"] for one in metadata["outputs"]]
    torch.testing.assert_close(torch.tensor(answer["outputs"][0]["data"]).view(2, 3), Nested()(*example).logits)
    assert missing == (400, {"error": "input 'features.a.b.0' is missing"})


class Huge(nn.Module):
    def forward(self, size: int):
        return torch.ones(size).cumsum(0)[-1]


def test_a_lack_of_memory_is_not_the_clients_fault(tmp_path):
    stillrun.compile(Huge()).save(tmp_path / "huge.pt")
    with serving(tmp_path / "huge.pt") as server, connect(server) as connection:
        for size, status in [(2**46, 503), (3, 200)]:
            inputs = [spell("size", "INT64", [], [size])]
            assert ask(connection, "/v2/models/huge/infer", {"inputs": inputs})[0] == status


@pytest.mark.parametrize(
    ("changes", "data", "length", "cause"),
    [
        ({}, bytes(16), "9999", "must be a number up to"),
        ({}, bytes(16), "-1", "must be a number up to"),
        ({}, bytes(15), None, "15 bytes are left"),
        ({}, bytes(17), None, "1 bytes after the JSON that belong to no input"),
        ({"shape": [2**40, 4]}, bytes(16), None, "but binary_data_size is 16"),
        ({"parameters": {"binary_data_size": -16}}, bytes(16), None, "binary_data_size is -16"),
        ({"parameters": 3}, bytes(16), None, "the object 'parameters'"),
        ({"datatype": "BOOL", "shape": [16]}, b"\2" * 16, None, "does not fit BOOL"),
    ],
)
def test_bad_binary_data_gets_its_cause(connection, ranker, changes, data, length, cause):
    head = json.dumps(with_dense(**{"parameters": {"binary_data_size": 16}} | changes)).encode()
    status, answer = ask(connection, INFER, head + data, {"Inference-Header-Content-Length": length or len(head)})
    assert status == 400
    assert cause in answer["error"]
    check_answer(connection, ranker)
