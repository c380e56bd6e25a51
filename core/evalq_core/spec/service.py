"""What a benchmark says about deploys, schedules and notifications."""

from evalq_core.spec.base import Spec


class EnvironmentSpec(Spec):
    url: str | None = None
