from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from panda_kit.inference import inference_pool
from panda_kit.inference.options import GradingOptions
from tests.inference import fake_gpu_workers


def test_pool_runs_two_slides_per_gpu_and_survives_crash_while_fusing(monkeypatch):
    monkeypatch.setattr(inference_pool, "_list_device_names", fake_gpu_workers.list_device_names)
    monkeypatch.setattr(
        inference_pool, "_call_with_predictor", fake_gpu_workers.call_with_predictor
    )
    options = GradingOptions(expected_slide_count=1000)
    with closing(inference_pool.InferencePool(None, options)) as pool:
        assert pool.load() == "torch fp16 on Tesla T4 + Tesla T4"
        assert sorted(pool.notes) == [
            "Using the eager path on cuda:1, since the inference worker crashed (SIGABRT).",
            "cuda:0 expects 500 slides.",
            "cuda:1 expects 1 slides.",
        ]
        with ThreadPoolExecutor(pool.capacity) as executor:
            calls = executor.map(pool.call, [fake_gpu_workers.wait_for_second_slide] * 4)
            call_counts = Counter(result for result, _ in calls)
    assert list(call_counts.values()) == [2, 2]
    assert {device for device, _ in call_counts} == {"cuda:0", "cuda:1"}
    assert len({pid for _, pid in call_counts}) == 2
