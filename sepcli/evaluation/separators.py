"""Choose how a model runs on a data set, whose mixtures may differ in their number of references."""

from collections.abc import Callable, Collection
from contextlib import suppress

from sepcli.errors import UsageError
from sepcli.inference.separator import Separator


def create_separators(
    create_separator: Callable[..., Separator], reference_counts: Collection[int], is_count_specified: bool
) -> dict[int, Separator]:
    """Return a separator for each number of references. `create_separator` has the user's options bound.

    Unless the user specified a count, it is the number of references. If every mixture has one, the task is
    denoising, or for the audio-visual model extracting the first face. A model that cannot run that way runs
    with its own outputs.
    """
    default = create_separator()
    separators = dict.fromkeys(sorted(reference_counts), default)
    needs_video = default.capabilities.needs_video
    is_single_source = set(reference_counts) == {1} and (
        not is_count_specified or default.options.speakers == 1
    )
    if is_single_source and not needs_video:
        with suppress(UsageError):
            return {1: create_separator(denoise=True)}
    for count in separators:
        if count >= (2 if needs_video else 1) and not is_count_specified:
            with suppress(UsageError):
                separators[count] = create_separator(speakers=count)
    return separators
