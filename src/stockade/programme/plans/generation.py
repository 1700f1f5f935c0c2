"""A plan's `generation`, as Inspect's own settings."""

import difflib
from typing import cast

from inspect_ai.model import GenerateConfig, GenerateConfigArgs

from stockade.errors import InputError
from stockade.spec.document import parse
from stockade.spec.plan.plan import Evaluation


def generation_settings(evaluation: Evaluation) -> GenerateConfigArgs:
    """Raises unless Inspect knows every key and accepts every value."""
    known = list(GenerateConfig.model_fields)
    for key in evaluation.generation:
        if key not in known:
            nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.6)
            fix = f"Did you mean `{nearest[0]}`?" if nearest else "Put a provider's own settings under `extra_body`."
            raise InputError(f"unknown key `evaluation.generation.{key}`.", fix)
    config = parse(GenerateConfig, evaluation.generation, "`evaluation.generation`")
    return cast(GenerateConfigArgs, {key: getattr(config, key) for key in evaluation.generation})
