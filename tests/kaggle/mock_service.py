"""A mock of the Kaggle API that runs the kernels, with the quirks that make a push fail."""
# ruff: noqa: N802 - each handler has the name of its API request

import base64
import json
import shutil
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from panda_kit.kaggle.kernel.competition import COMPETITION
from tests.kaggle.mock_inputs import get_competition_path, run_kernel

USER = "alice"
KEY = "made-up-key-5ec2e7"
TOKEN = "KGAT_made_up_token_5ec2e7"
WEEKLY_QUOTA_SECONDS = 30 * 3600
MAX_OUTPUT_FILE_COUNT = 500
PAGE_SIZE = 3
DROP_CONNECTION = 0  # HttpError statuses that send no response
NEVER_RESPOND = -1
MOUNT_READ_ONLY = (
    'mount --bind -o ro "$PANDA_KIT_KAGGLE_INPUT" "$PANDA_KIT_KAGGLE_INPUT" && exec "$@"'
)


class HttpError(Exception):
    """An error response. Its arguments are an HTTP status and a message."""


@dataclass
class MockDataset:
    licence: str
    is_private: bool
    description: str = ""
    collaborators: list = field(default_factory=list)
    versions: list = field(default_factory=list)  # of directories
    ready_version: int = 0  # the version that a kernel is given
    pending_statuses: list = field(default_factory=list)  # the statuses on the way to the next
    status: str = "READY"
    reported_version: int = 0  # the version that it reports


@dataclass
class KernelRun:
    request: dict
    root: Path
    status: str = "QUEUED"
    log: str = ""

    @property
    def output(self):
        return self.root / "working"


class MockService:
    """A handler for each request. Each of `injected_responses[request]` replaces one response."""

    def __init__(self, directory, competition, python=sys.executable):
        self.directory = directory
        self.competition = competition
        self.python = python
        self.has_accepted_rules = True
        self.submissions_disabled = False
        self.old_layout = False
        self.quota_seconds = WEEKLY_QUOTA_SECONDS
        self.execute = self.execute_kernel
        self.variables = {}
        self.datasets = {}
        self.kernels = defaultdict(list)
        self.blobs = {}
        self.calls = []
        self.runs = []
        self.submissions = []
        self.injected_responses = defaultdict(list)

    def handle_request(self, name, request):
        self.calls.append(name)
        injected = self.injected_responses[name].pop(0) if self.injected_responses[name] else None
        if isinstance(injected, HttpError):
            raise injected
        return getattr(self, name)(request) if injected is None else injected

    def IntrospectToken(self, request):
        return {"active": request["token"] == TOKEN, "username": USER}

    def DownloadDataFile(self, request):
        assert request["competitionName"] == COMPETITION
        if not self.has_accepted_rules:
            raise HttpError(403, "You must accept this competition's rules.")
        return (self.competition / request["fileName"]).read_bytes()

    def GetCompetition(self, request):
        assert request["competitionName"] == COMPETITION
        return {"submissionsDisabled": self.submissions_disabled}

    def GetAcceleratorQuotaStatistics(self, _):
        used = f"{WEEKLY_QUOTA_SECONDS - self.quota_seconds}.0s"
        quota = {"timeUsed": used, "totalTimeAllowed": "108000.0s"}
        return {"gpuQuota": quota, "quotaRefreshTime": "2030-01-05T00:00:00Z"}

    def StartBlobUpload(self, request):
        token = f"blob{len(self.blobs)}"
        self.blobs[token] = [request["name"].replace("+", ""), None]
        return {"token": token, "createUrl": f"http://localhost/{token}?signature={KEY}"}

    def Put(self, request):
        self.blobs[request["token"]][1] = request["data"]
        return {}

    def CreateDataset(self, request):
        reference = f"{request['ownerSlug']}/{request['slug']}"
        assert reference not in self.datasets and request["ownerSlug"] == USER
        self.datasets[reference] = MockDataset(
            request["licenseName"], request.get("isPrivate", False)
        )
        return self._add_version(self.datasets[reference], request, [])

    def CreateDatasetVersion(self, request):
        return self._add_version(self._get_dataset(request), request["body"], ["READY", "READY"])

    def GetDatasetStatus(self, request):
        """For a while after an upload, it still reports the previous version."""
        dataset = self._get_dataset(request)
        if dataset.pending_statuses:
            dataset.status = dataset.pending_statuses.pop(0)
            if dataset.status != "READY":
                dataset.reported_version = len(dataset.versions)
            elif not dataset.pending_statuses:
                dataset.ready_version = dataset.reported_version
        return {"status": dataset.status}

    def GetDataset(self, request):
        return {"currentVersionNumber": self._get_dataset(request).reported_version}

    def GetDatasetMetadata(self, request):
        dataset = self._get_dataset(request)
        info = {"title": request["datasetSlug"], "description": dataset.description}
        info |= {"isPrivate": dataset.is_private, "licenses": [{"name": dataset.licence}]}
        return {"info": info | {"collaborators": dataset.collaborators}}

    def UpdateDatasetMetadata(self, request):
        dataset = self._get_dataset(request)
        settings = request["settings"]
        dataset.licence = settings["licenses"][0]["name"]
        dataset.is_private = settings.get("isPrivate", False)
        dataset.description = settings.get("description", "")
        dataset.collaborators = settings.get("collaborators", [])
        return {}

    def SaveKernel(self, request):
        """Sources that cannot be mounted are left out, and the push succeeds."""
        reference = request["slug"]
        assert reference == f"{USER}/{request['newTitle']}" and 5 <= len(request["newTitle"]) <= 50
        assert len(request["text"]) < 1e6
        run = KernelRun(request, self.directory / f"run{len(self.runs)}")
        invalid = defaultdict(list)
        inputs = run.root / "input"
        inputs.mkdir(parents=True)

        def mount_source(kind, source, directory):
            relative_path = source.partition("/")[2] if self.old_layout else f"{kind}/{source}"
            shutil.copytree(directory, inputs / relative_path, copy_function=shutil.copyfile)

        if self.has_accepted_rules and request["competitionDataSources"] == [COMPETITION]:
            shutil.copytree(self.competition, get_competition_path(inputs, self.old_layout))
        else:
            invalid["invalidCompetitionSources"] = request["competitionDataSources"]
        for source in request["datasetDataSources"]:
            if (dataset := self.datasets.get(source)) and dataset.ready_version:
                mount_source("datasets", source, dataset.versions[dataset.ready_version - 1])
            else:
                invalid["invalidDatasetSources"].append(source)
        for source in request.get("kernelDataSources", []):
            last = self.kernels[source][-1:]
            if source != reference and last and last[0].status == "COMPLETE":
                mount_source("notebooks", source, last[0].output)
            else:
                invalid["invalidKernelSources"].append(source)
        self.runs.append(run)
        self.kernels[reference].append(run)
        return {"versionNumber": len(self.kernels[reference]), "url": reference, **invalid}

    def GetKernel(self, request):
        script = self._get_run(request).request["text"]
        versions = self._get_versions(request)
        return {"metadata": {"currentVersionNumber": len(versions)}, "blob": {"source": script}}

    def GetKernelSessionStatus(self, request):
        """Each request advances the run."""
        run = self._get_run(request)
        status = run.status
        self.advance_run(run)
        return {"status": status}

    def advance_run(self, run):
        if run.status == "QUEUED":
            run.status = "RUNNING"
        elif run.status == "RUNNING":
            run.output.mkdir()
            failed, run.log = self.execute(run)
            files = list(filter(Path.is_file, run.output.rglob("*")))
            run.status = "ERROR" if failed or len(files) > MAX_OUTPUT_FILE_COUNT else "COMPLETE"

    def ListKernelSessionOutput(self, request):
        run = self._get_run(request)
        names = sorted(p.relative_to(run.output) for p in run.output.rglob("*") if p.is_file())
        first = int(request.get("pageToken") or 0)
        base = run.output.relative_to(self.directory)
        files = [{"fileName": str(n), "url": f"http://localhost/{base}/{n}"} for n in names]
        events = [{"stream_name": "stdout", "data": line} for line in run.log.splitlines(True)]
        next_page = {"nextPageToken": str(first + PAGE_SIZE)} if files[first + PAGE_SIZE :] else {}
        return {"files": files[first : first + PAGE_SIZE], "log": json.dumps(events), **next_page}

    def Get(self, request):
        return (self.directory / request["path"]).read_bytes()

    def CreateCodeSubmission(self, request):
        reference = f"{request['kernelOwner']}/{request['kernelSlug']}"
        run = self.kernels[reference][request["kernelVersion"] - 1]
        if run.request.get("enableInternet") or not (run.output / request["fileName"]).exists():
            raise HttpError(400, "This notebook cannot be submitted.")
        self.submissions.append(run)
        return {"ref": len(self.submissions), "message": "Submitted"}

    def execute_kernel(self, run):
        """Run with read-only inputs and, unless it enables the internet, without even loopback."""
        network_options = [] if run.request.get("enableInternet") else ["--net"]
        python = [
            "unshare",
            "--mount",
            *network_options,
            "sh",
            "-c",
            MOUNT_READ_ONLY,
            "sh",
            self.python,
        ]
        variables = {"PYTHONDONTWRITEBYTECODE": ""} | self.variables  # uv compiles nothing
        return run_kernel(run.root, script=run.request["text"], python=python, **variables)

    def _add_version(self, dataset, request, stale_statuses):
        directory = self.directory / f"dataset{len(self.calls)}"
        directory.mkdir()
        for file in request["files"]:
            name, data = self.blobs[file["token"]]
            assert not name.endswith(".zip"), "Kaggle would unpack it"
            (directory / name).write_bytes(data)
        dataset.versions.append(directory)
        dataset.description = request["description"]
        dataset.pending_statuses = [
            *stale_statuses,
            "BLOBS_RECEIVED",
            "BLOBS_DECOMPRESSED",
            "READY",
        ]
        return {"status": "Ok"}

    def _get_dataset(self, request):
        if dataset := self.datasets.get(f"{request['ownerSlug']}/{request['datasetSlug']}"):
            return dataset
        raise HttpError(403, "Permission 'datasets.get' was denied")

    def _get_versions(self, request):
        if versions := self.kernels[f"{request['userName']}/{request['kernelSlug']}"]:
            return versions
        raise HttpError(403, "Permission 'kernels.get' was denied")

    def _get_run(self, request):
        return self._get_versions(request)[int(request.get("versionLabel", "v0")[1:]) - 1]


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        name = self.path.rpartition("/")[2]
        request = json.loads(self._read_body())
        basic = base64.b64encode(f"{USER}:{KEY}".encode())
        valid_headers = [f"Basic {basic.decode()}", f"Bearer {TOKEN}"]
        if name != "IntrospectToken" and self.headers["Authorization"] not in valid_headers:
            return self._send_response(401, {"code": 401, "message": "Unauthenticated"})
        return self._respond(name, request)

    def do_PUT(self):
        self._respond("Put", {"token": self.path[1:].partition("?")[0], "data": self._read_body()})

    def do_GET(self):
        self._respond("Get", {"path": self.path[1:]})

    def log_message(self, *_):
        pass

    def _read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _respond(self, name, request):
        try:
            self._send_response(200, self.server.service.handle_request(name, request))
        except HttpError as error:
            status, message = error.args
            if status == NEVER_RESPOND:
                self.rfile.read()  # returns when the client closes the connection
            elif status != DROP_CONNECTION:
                self._send_response(status, {"error": {"code": status, "message": message}})

    def _send_response(self, status, body):
        is_file = isinstance(body, bytes)
        data = body if is_file else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if is_file else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


@contextmanager
def serve_mock(service):
    """Serve on port 80 of localhost, where KAGGLE_API_ENVIRONMENT=LOCALHOST sends the client."""
    with HTTPServer(("127.0.0.1", 80), RequestHandler) as server:
        server.service = service
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield service
        finally:
            server.shutdown()
            thread.join()
