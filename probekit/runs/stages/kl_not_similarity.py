"""[kl_not_similarity]: the arguments of `similarity.kl_not_similarity`. It needs no model."""

from pathlib import Path

from probekit.reporting.result import Result
from probekit.runs.stage import Options, Run, keyword_options
from probekit.similarity.permuted_classes import kl_not_similarity


def resolve(options: Options, base: Path) -> Options:
    return keyword_options(kl_not_similarity, options, "kl_not_similarity")


def execute(run: Run, options: Options) -> Result:
    return run.call(kl_not_similarity, **options)
