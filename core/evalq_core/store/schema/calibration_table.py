"""The table that tells `calibrate`'s own runs from a benchmark's."""

from evalq_core.store.schema.tables import Stored, run_key, table_of


class CalibrationRun(Stored, table=True):
    """A run that was made only to check a metric against a file's labels."""

    __tablename__ = "evalq_calibration_run"
    run_id: str = run_key(primary_key=True)


CALIBRATION_RUNS = table_of(CalibrationRun)
