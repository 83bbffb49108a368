import numpy as np
import pytest
import torch

from panda_kit import Grader
from panda_kit.bundle import open_bundle
from panda_kit.inference.runtimes.torch_runtime import BackboneReplica, TorchRuntime, upload_views
from panda_kit.models.pooling import AveragePooling
from panda_kit.models.tta import VIEWS, apply_view

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


class FirstPixelEncoder(torch.nn.Module):
    """Returns each image's first pixel, and runs out of memory beyond two images."""

    def forward(self, images):
        assert images.dtype == torch.uint8
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return images[:, :1, 0]


class OverflowingEncoder(torch.nn.Module):
    def forward(self, images):
        return images[:, :1, 0].float() @ torch.full((3, 1), 1e3)


def test_replica_halves_batches_when_out_of_memory():
    replica = BackboneReplica(FirstPixelEncoder(), AveragePooling(), CPU, False, 64**2)
    images = [(np.full((64, 64, 3), value, np.uint8), "identity") for value in range(9)]
    assert replica.embed_images(images)[:, 0, 0].tolist() == list(range(9))
    assert replica.batch_size == 2


def test_replica_repeats_fp16_overflow_in_fp32():
    replica = BackboneReplica(OverflowingEncoder(), AveragePooling(), CPU, True, 64**2)
    assert replica.embed_images([(np.full((64, 64, 3), 200, np.uint8), "flip")]).item() == 6e5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_upload_views_matches_opencv(device):
    images = np.random.default_rng(0).integers(0, 255, (3, 8, 8, 3), np.uint8)
    batch = [(image, view) for view in (*VIEWS, "shuffled") for image in images]
    expected = np.stack([apply_view(image, view) for image, view in batch])
    assert np.array_equal(upload_views(batch, torch.device(device)).cpu(), expected)


def test_runtime_shards_images_in_order_and_reports_progress(minimal_bundle):
    bundle = open_bundle(minimal_bundle)
    image = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    images = [(image, view) for view in VIEWS[:7]]
    arguments = bundle, bundle.manifest.get_step("bag"), AveragePooling()
    progress_calls = []
    embed_whole = TorchRuntime([CPU], use_fp16=False).load_backbone(*arguments)
    sharded_runtime = TorchRuntime([CPU] * 3, False, lambda: progress_calls.append(None))
    embed_sharded = sharded_runtime.load_backbone(*arguments)
    torch.testing.assert_close(embed_sharded(images, 0), embed_whole(images, 0))
    assert len(progress_calls) == 1 + 3
    torch.testing.assert_close(embed_sharded(images[:1], 2), embed_whole(images[:1], 2))


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 0.03), ("fp32", 1e-3)])
def test_gpu_scores_match_cpu(winner_bundle, cohort, precision, tolerance):
    path = cohort / "s04.tiff"
    expected = Grader(winner_bundle, device="cpu", precision="fp32").grade(path).score
    score = Grader(winner_bundle, device="cuda", precision=precision).grade(path).score
    assert score == pytest.approx(expected, abs=tolerance)
    assert torch.cuda.max_memory_reserved() < 15e9
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert torch.backends.cudnn.allow_tf32
