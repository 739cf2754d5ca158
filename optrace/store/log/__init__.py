"""The logs of a run: which calls were made, when, and from where.

There are two formats on disk, and both are read into `LoggedCall`s:

- A call log lies in the `gen_case` folder, and names each call's case. `entries` defines its lines.
- An event log is the file that mode 3 writes to `GEN_CASE_LOG`. It describes each call's tensors itself, since there
  are no cases. `events` defines its lines.
"""
