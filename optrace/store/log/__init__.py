"""The logs of a recorded program: which calls were made, when, and from where.

There are two formats on disk, and each call in either is read as a `LoggedCall`:

- A *call log* lies in the `gen_case` folder, where each call is also saved as a test case. It names each call's case.
  The module `entries` defines its lines.
- An *event log* is the file that the variable `GEN_CASE_LOG` names. It is written with `GEN_CASE=3`, which logs calls
  and saves no cases. So it describes each call's tensors itself. The module `events` defines its lines.
"""
