import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from panda_kit import Grader
from panda_kit.bundle import BackboneStep, Manifest, write_bundle
from panda_kit.errors import KitError
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.runtimes import create_runtime
from panda_kit.models.network import Network
from panda_kit.models.spec import BackboneSpec, NetworkSpec
from testing.minimal_bundle import TILING

openvino_runtime = pytest.importorskip("panda_kit.inference.runtimes.openvino_runtime")

# OpenVINO reads numpy's version once, while it holds a lock.
SLOW_FIRST_ARRAY_SCRIPT = """
import sys, time, numpy.lib
from panda_kit import Grader

grader = Grader(sys.argv[1], runtime="openvino")
version = numpy.lib.NumpyVersion
numpy.lib.NumpyVersion = lambda text: time.sleep(0.3) or version(text)
print(grader.grade(sys.argv[2]).score)
"""


@pytest.fixture
def slide(cohort):
    return cohort / "s01.tiff"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {"img_size": 64}),
        ("test_convnext", {}),
        ("test_efficientnet_gn", {}),
        ("resnet18", {"norm_layer": "groupnorm"}),
    ],
)
def test_compiled_backbone_matches_torch(name, options, slide, tmp_path):
    spec = NetworkSpec(backbone=BackboneSpec(name=name, options=options))
    steps = [BackboneStep(name="a", network=spec, tiling="t")]
    manifest = Manifest(name="n", licence="", training_data="", tilings={"t": TILING}, steps=steps)
    bundle = write_bundle(tmp_path / "bundle", manifest, {"a": Network(spec)})
    expected = Grader(bundle, runtime="torch", precision="fp32").grade(slide).score
    score = Grader(bundle, runtime="openvino", precision="fp32").grade(slide).score
    assert score == pytest.approx(expected, abs=1e-4)


def test_bf16_is_used_only_on_request(monkeypatch):
    def mock_capabilities(*capabilities):
        properties = {"FULL_DEVICE_NAME": "a CPU", "OPTIMIZATION_CAPABILITIES": capabilities}
        core_class = openvino_runtime.ov.Core
        monkeypatch.setattr(core_class, "get_property", lambda _, device, name: properties[name])

    mock_capabilities("FP32", "BF16")
    assert create_runtime(GradingOptions(device="cpu")).description == "OpenVINO fp32 on CPU"
    assert create_runtime(GradingOptions(precision="bf16")).description == "OpenVINO bf16 on CPU"
    with pytest.raises(KitError, match="bf16 needs runtime auto or openvino, got torch"):
        create_runtime(GradingOptions(precision="bf16", runtime="torch"))
    mock_capabilities("FP32")
    with pytest.raises(KitError, match="has no bf16"):
        create_runtime(GradingOptions(precision="bf16"))


def test_cache_is_reused_repaired_and_optional(minimal_bundle, slide, empty_cache, monkeypatch):
    def compute_score():
        return Grader(minimal_bundle, runtime="openvino").grade(slide).score

    expected = compute_score()
    with monkeypatch.context() as patch:
        patch.setattr(openvino_runtime, "export_compiled_backbone", None)
        assert compute_score() == expected
    cache_files = list((empty_cache / "panda-kit/compiled").iterdir())
    for path in cache_files:
        path.write_bytes(path.read_bytes()[:-5000] + bytes(5000))
    assert compute_score() == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_files[0]))  # a file, so nothing can be cached
    assert compute_score() == expected


def test_failed_compilation_falls_back_to_torch_with_reason(
    minimal_bundle, slide, empty_cache, monkeypatch, caplog
):
    monkeypatch.setattr(openvino_runtime, "export_compiled_backbone", divmod)  # raises TypeError
    grader = Grader(minimal_bundle, device="cpu")
    expected = Grader(minimal_bundle, device="cpu", runtime="torch").grade(slide).score
    assert grader.grade(slide).score == expected
    assert grader.runtime.description.endswith("on CPU, and torch where that cannot compile")
    assert "TypeError" in grader.runtime.fallback_reasons["rows"]
    assert "Step rows runs in torch" in caplog.text
    with pytest.raises(KitError, match=r"safetensors: OpenVINO cannot compile it .*TypeError"):
        Grader(minimal_bundle, runtime="openvino")


def test_compilation_leaves_other_threads_undisturbed(minimal_bundle, slide, empty_cache):
    grader = Grader(minimal_bundle, runtime="torch")
    scores = {grader.grade(slide).score}
    children_before = psutil.Process().children()
    with ThreadPoolExecutor() as executor:
        compilation = executor.submit(Grader, minimal_bundle, runtime="openvino")
        while not compilation.done():
            scores.add(grader.grade(slide).score)
    assert len(scores) == 1
    assert compilation.result().runtime.description.startswith("OpenVINO")
    assert set(psutil.Process().children()) <= set(children_before)


def test_concurrent_first_images_do_not_deadlock(minimal_bundle, slide):
    expected = Grader(minimal_bundle, runtime="openvino").grade(slide).score  # fills the cache
    command = [sys.executable, "-c", SLOW_FIRST_ARRAY_SCRIPT, minimal_bundle, slide]
    assert float(subprocess.check_output(command, timeout=60)) == pytest.approx(expected)
