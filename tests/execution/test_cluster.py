"""Grading and training on a real Dask scheduler, whose workers restart when they die."""

import json
import shutil
import socket
from pathlib import Path

import dask
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster

from panda_kit.bundle import open_bundle
from panda_kit.cli import main
from panda_kit.grading.progress import RunProgress
from panda_kit.grading.run import grade_slides
from panda_kit.inference.options import GradingOptions
from panda_kit.slides import find_slides
from testing.synthetic_cohort import MINIMAL_RECIPE, write_panda_directory
from tests.grading import fault_injection
from train.__main__ import main as train


@pytest.fixture(scope="module")
def cluster():
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        LocalCluster(n_workers=2, threads_per_worker=2, dashboard_address=None) as cluster,
    ):
        yield cluster


def list_subprocesses(cluster):
    """List the readers and inference workers that the Dask workers have started."""
    workers = [psutil.Process(nanny.pid) for nanny in cluster.workers.values()]
    return [child for worker in workers for child in worker.children()]


def grade_on_cluster(cluster, slide_directory, bundle_directory, output_directory, **options):
    return grade_slides(
        find_slides(slide_directory),
        open_bundle(bundle_directory),
        output_directory / "s.csv",
        GradingOptions(),
        scheduler_address=cluster.scheduler_address,
        **options,
    )


def test_cluster_outputs_match_local_run(
    cluster, cohort, minimal_bundle, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)  # the Dask workers have another working directory
    shutil.copytree(cohort, "slides")
    shutil.copytree(minimal_bundle, "bundle")
    Path("slides/empty.tiff").touch()

    def run_grade(name, *options):
        arguments = "--input=slides", "--weights=bundle", f"--report={name}"
        assert main(["grade", *arguments, f"--output={name}/s.csv", *options]) == 1
        return pd.read_csv(f"{name}/s.details.csv").drop(columns="seconds")

    def list_pages(name):
        return {path.name for path in Path(name).glob("pages/[!.]*")}

    remote_details = run_grade("remote", f"--scheduler={cluster.scheduler_address}")
    pd.testing.assert_frame_equal(remote_details, run_grade("local"), atol=1e-5)
    assert Path("remote/s.csv").read_text() == Path("local/s.csv").read_text()
    assert list_pages("remote") == list_pages("local")
    assert len(list_pages("remote")) == 24
    assert not list_subprocesses(cluster)
    capsys.readouterr()
    run_grade("remote")
    assert "12 from the journal" in capsys.readouterr().out


def test_cluster_workers_load_bundle_once(cluster, cohort, minimal_bundle, tmp_path, monkeypatch):
    processes = set()
    monkeypatch.setattr(
        RunProgress, "add_result", lambda *_: processes.update(list_subprocesses(cluster))
    )
    summary = grade_on_cluster(
        cluster, cohort, minimal_bundle, tmp_path, worker_count=1, budget_seconds=1e6
    )
    assert {result.pass_count for result in summary.results} == {16}
    assert len(processes) == 2 * 2  # a reader and an inference worker for each Dask worker


def test_cluster_isolates_slide_that_kills_workers(cluster, cohort, minimal_bundle, tmp_path):
    slide_directory = shutil.copytree(cohort, tmp_path / "slides")
    for name in "crash", "killer", "once":
        shutil.copy(slide_directory / "s00.tiff", slide_directory / f"{name}.tiff")
    with Client(cluster, set_as_default=False) as client:  # other slides are read as usual
        client.register_worker_callbacks(fault_injection.install)
    summary = grade_on_cluster(cluster, slide_directory, minimal_bundle, tmp_path, worker_count=1)
    failures = [result for result in summary.results if not result.prediction]
    assert {result.image_id: result.reason for result in failures} == {
        "crash": "the reader crashed (SIGSEGV)",
        "killer": "it killed every worker that tried it",
    }
    assert (slide_directory / "once.seen").exists()
    journal_lines = (tmp_path / "s.journal.jsonl").read_text().splitlines()
    recorded_ids = [json.loads(line)["result"]["image_id"] for line in journal_lines]
    assert sorted(recorded_ids) == [result.image_id for result in summary.results]


def test_cluster_tile_cache_matches_local_run(cluster, tmp_path):
    data_directory = write_panda_directory(tmp_path / "data", 12)
    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2)

    def build_tile_cache(name, *options):
        output_directory = tmp_path / name
        arguments = str(MINIMAL_RECIPE), f"--data={data_directory}", f"--output={output_directory}"
        assert train([*arguments, *options]) == 0
        paths = output_directory.glob("cache/tiles-*/*")
        return {path.relative_to(output_directory): path.read_bytes() for path in paths}

    task_count_before = cluster.scheduler.n_tasks
    remote_cache = build_tile_cache("remote", f"--scheduler={cluster.scheduler_address}")
    assert remote_cache == build_tile_cache("local")
    assert len(remote_cache) == 24
    assert cluster.scheduler.n_tasks - task_count_before >= 24


def test_lost_scheduler_stops_run_and_keeps_grades(cohort, minimal_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("panda_kit.execution.cluster.CONNECT_TIMEOUT_SECONDS", 1)
    with LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None) as cluster:
        monkeypatch.setattr(RunProgress, "add_result", lambda *_: cluster.close())
        summary = grade_on_cluster(cluster, cohort, minimal_bundle, tmp_path)
    assert "was lost" in str(summary.stopped_by)
    assert 1 <= pd.read_csv(tmp_path / "s.csv").isup_grade.count() < 12


def test_absent_scheduler_is_named_in_error(cohort, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("panda_kit.execution.cluster.CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed_port.getsockname()[1]}"
        arguments = f"--input={cohort}", f"--output={tmp_path}/s.csv", f"--scheduler={address}"
        assert main(["grade", *arguments]) == 2
    assert f"{address}: no Dask scheduler answers" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
