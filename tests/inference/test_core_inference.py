import numpy as np
import pytest

from panda_kit.bundle import open_bundle
from panda_kit.inference.aggregation import aggregate_logits
from panda_kit.inference.options import GradingOptions
from panda_kit.inference.predictor import Predictor
from panda_kit.slides import open_array
from panda_kit.tiling import tile_slide
from testing.slide_variants import read_level1_pixels


def test_predict_cores_matches_each_core_alone_and_runs_no_backbone(real_slides):
    predictor = Predictor(open_bundle(), GradingOptions(runtime="torch"))
    manifest = predictor.bundle.manifest
    call_counts = []

    def count_calls(encoder):
        def encode_images(*arguments):
            call_counts[-1] += 1
            return encoder(*arguments)

        return encode_images

    encoders = predictor.ensemble.encoders
    encoders.update({name: count_calls(encoder) for name, encoder in encoders.items()})

    def predict_pixels(pixels):
        call_counts.append(0)
        slide = open_array(pixels, 1.94)
        return predictor.predict(slide.path, tile_slide(slide, manifest.tilings))

    cancer, benign = (read_level1_pixels(path, None) for path in real_slides)
    expected = [
        aggregate_logits(manifest, predict_pixels(pixels).logits) for pixels in (cancer, benign)
    ]
    both = np.full((2000, 2700, 3), 255, np.uint8)
    both[: len(cancer), : cancer.shape[1]] = cancer
    both[-len(benign) :, -benign.shape[1] :] = benign
    scores = [prediction.score for prediction in predict_pixels(both).core_predictions]
    assert scores == pytest.approx([prediction.score for prediction in expected], abs=0.3)
    assert scores[0] > scores[1] + 1
    assert call_counts[-1] == call_counts[0]
