"""Child processes for users' code and heavy scoring: new for each run, and killed when stuck.

pebble and loky run one call at a time in each process, so 32 calls that wait would need 32
processes. Here a process takes many calls, each on a thread.
"""
