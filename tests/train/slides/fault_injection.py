"""A reader task that crashes its process on one slide."""

import os
import signal

from train.slides.reader_tasks import extract_encoded_tiles


def crash_on_s003(slide, *arguments):
    if slide.image_id == "s003":
        os.kill(os.getpid(), signal.SIGKILL)
    return extract_encoded_tiles(slide, *arguments)
