"""Times one workload from C++ beside its peers (calls), and behind the example server under wrk (server)."""

import argparse
import json
from http.client import HTTPConnection
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

import stillrun
from benchmarks import workloads
from benchmarks.serving.programs import as_input, build, run, serving
from stillrun._compat import torchscript as jit

HERE = Path(__file__).resolve().parent
ROUTE = "/v2/models/model/infer"


def load_server(folder: Path, inputs: dict[str, Tensor], expected: Tensor, connections: int, seconds: int) -> str:
    """Checks one answer against eager's. Then wrk checks each of its answers against that one."""
    body = json.dumps({"inputs": [as_input(name, tensor) for name, tensor in inputs.items()]})
    with serving(folder / "model.pt") as server:
        connection = HTTPConnection(server.host, server.port, timeout=60)
        connection.request("POST", ROUTE, body)
        answer = connection.getresponse().read()
        connection.close()
        (output,) = json.loads(answer)["outputs"]
        torch.testing.assert_close(torch.tensor(output["data"]).view(output["shape"]), expected, rtol=1e-4, atol=1e-5)

        (folder / "body.json").write_text(body)
        (folder / "answer.json").write_bytes(answer)
        load = ["--threads=1", f"--connections={connections}", f"--duration={seconds}s", "--latency"]
        url = f"http://{server.host}:{server.port}{ROUTE}"
        return run("wrk", *load, "--script", HERE / "post.lua", url, "--", folder / "body.json", folder / "answer.json")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--only", choices=["calls", "server"])
    parser.add_argument("--workload", choices=workloads.SMALL, default="dlrm_b1")
    parser.add_argument("--rounds", type=int, default=30, help="each gives every runner 0.1 s (30)")
    parser.add_argument("--seconds", type=int, default=10, help="of wrk (10)")
    parser.add_argument("--connections", type=int, default=8, help="of wrk (8)")
    options = parser.parse_args()

    torch.set_num_threads(1)
    model, args = workloads.build(options.workload)
    script, expected = jit.script(model), model(*args)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        stillrun.compile(script).save(folder / "model.pt")
        if options.only != "server":
            jit.save(script, folder / "script.pt")
            torch.save(args, folder / "arguments.pt")
            torch.save(expected, folder / "expected.pt")
            print(run(build(HERE) / "calls", folder, str(options.rounds)), flush=True)
        if options.only != "calls":
            inputs = signature(model.forward).bind(*args).arguments
            print(load_server(folder, inputs, expected, options.connections, options.seconds))


if __name__ == "__main__":
    main()
