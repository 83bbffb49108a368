"""A run's progress bar."""

from collections.abc import Iterable
from typing import Self

from panda_kit.grading.results import SlideResult
from panda_kit.progress import create_progress_bar


class RunProgress:
    """Counts the slides that have a result, and those among them with passes pending."""

    def __init__(self, slide_count: int, known_results: Iterable[SlideResult] = ()) -> None:
        self._finished_ids: set[str] = set()
        self._incomplete_ids: set[str] = set()
        for result in known_results:
            self._record_result(result)
        initial_count = len(self._finished_ids)
        self._bar = create_progress_bar(
            "grading", slide_count, unit="slide", initial=initial_count, miniters=0
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def add_result(self, result: SlideResult) -> None:
        """Count a slide's first result, or a refinement of it."""
        self._record_result(result)
        incomplete_count = len(self._incomplete_ids)
        postfix = f"{incomplete_count} with passes pending" if incomplete_count else ""
        self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update(len(self._finished_ids) - self._bar.n)

    def _record_result(self, result: SlideResult) -> None:
        self._finished_ids.add(result.image_id)
        if result.partial_logits:
            self._incomplete_ids.add(result.image_id)
        else:
            self._incomplete_ids.discard(result.image_id)
