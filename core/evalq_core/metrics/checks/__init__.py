"""The checks that a case carries itself."""

NOT_RUN = "Some cases have `checks`, which are not run. Add `checks` to the metrics."
