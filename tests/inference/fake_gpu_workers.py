"""Replacements for the functions that `InferencePool` runs in its workers, with two fake GPUs."""

import os
import threading
from types import SimpleNamespace

_barrier = threading.Barrier(2)


def list_device_names(options):
    return {"cuda:0": "Tesla T4", "cuda:1": "Tesla T4"}


def call_with_predictor(bundle, options, function, arguments):
    if options.device == "cuda:1" and options.expected_slide_count > 1:
        os.abort()  # as if compiling had crashed
    note = f"{options.device} expects {options.expected_slide_count} slides."
    runtime = SimpleNamespace(description="torch fp16 on Tesla T4", notes=[note])
    return function(SimpleNamespace(runtime=runtime, options=options), *arguments)


def wait_for_second_slide(predictor):
    _barrier.wait(timeout=30)
    return predictor.options.device, os.getpid()
