"""The former home of `read_usage`, until its callers have moved."""

from evalq_core.providers.registry import application_usage

read_usage = application_usage
