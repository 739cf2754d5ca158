"""The logs of a run: which calls were made, when, and from where.

There are two formats on disk, and both are read into `LoggedCall`s:

- A call log lies in the `gen_case` folder, and names each call's case. `entries` defines its lines.
- An event log is the file `GEN_CASE_LOG`, written in mode 3, which logs calls and saves no cases. So it describes
  each call's tensors itself. `events` defines its lines.
"""
